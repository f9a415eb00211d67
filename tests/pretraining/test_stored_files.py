"""A position in files that a user has stored must mean the same in every later release."""

import json
import random
from pathlib import Path

from torch.utils.data import DataLoader

from lightning_data import FileStream, mix, pack
from tests.kit import Recorder, batches, trainer, warned
from tests.pretraining.corpus import tokens_of
from tests.versions import weights_only

FIXTURES = Path(__file__).parent.parent / "fixtures"


def read(file):
    return [{"text": f"{file}-{item}", "ids": [100 * file + item] * (1 + item % 4)} for item in range(9)]


def tokenize(item):
    return [10 * each + random.randrange(10) for each in item["ids"]]


def fixture_loader(workers=0):
    """That of the run that saved `fixtures/files.ckpt`, on 2 ranks after 6 steps.

    It had itself resumed after 3 steps from a run on one rank with 3 workers.
    """
    web = FileStream(range(1, 6), read, transform=tokenize, shuffle=True, buffer_size=6, repeat=True)
    code = FileStream([7], read, transform=tokenize, repeat=True)
    sources = {"web": pack(web, 5), "code": pack(code, 4, split=False)}
    return DataLoader(mix(sources, [2, 1]), 3, num_workers=workers, collate_fn=tokens_of)


def test_a_checkpoint_resumes_as_it_did_when_it_was_saved():
    trainer(max_steps=20).fit(Recorder(), fixture_loader(), **weights_only(FIXTURES / "files.ckpt"))
    assert [batches(rank=rank) for rank in (0, 1)] == json.loads((FIXTURES / "files.json").read_text())
    assert not warned("gives other items")
