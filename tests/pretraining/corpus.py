"""Small files and documents whose items say where they come from, and ways to run over them."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_data import FileStream
from tests.kit import Recorder, notes, trainer, warned

SIZES = (9, 4, 12, 0, 7, 10, 5)


def read(file):
    return range(100 * file, 100 * file + SIZES[file % len(SIZES)])


def items(files=range(7)):
    return [item for file in files for item in read(file)]


def stream(files=range(7), read=read, **settings):
    return FileStream(files, read, **{"shuffle": True, "buffer_size": 5, **settings})


def loader(workers=0, batch_size=2, **settings):
    return DataLoader(stream(**settings), batch_size, num_workers=workers)


def jitter(item):
    return item + (float(torch.rand(())) + np.random.rand() + random.random()) / 4


def document(item):
    """One to seven tokens that no other item has."""
    return list(range(10 * item + 1, 10 * item + 2 + item * 5 % 7))


def all_tokens(ids):
    return [token for item in ids for token in document(item)]


def tokens_of(rows):
    return torch.cat([row["input_ids"][row["document_ids"] > 0] for row in rows])


class Passes(IterableDataset):
    """A user's own dataset around a stream."""

    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner


class PassesState(Passes):
    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def fit(tag, data, ranks=1, resume=None, **settings):
    trainer(ranks, **settings).fit(Recorder(tag), data, ckpt_path=resume and f"ckpt/{resume}.ckpt")


def steps(tag, start=0):
    """Each rank's batches from a step on."""
    found = [(each["step"], each["rank"], each["epoch"], each["ids"]) for each in notes(tag)]
    return sorted(each for each in found if each[0] >= start)


def cases(name, quick, *slow):
    """Parametrises a test with one value for `make test`, and others that are marked slow."""
    return pytest.mark.parametrize(name, [quick, *(pytest.param(value, marks=pytest.mark.slow) for value in slow)])


def our_warnings():
    """But for that of a plain loop whose ranks run out at different steps."""
    others = ("does not have many workers", "to end the epoch with the other ranks")
    return [text for text in warned("loader") if not any(each in text for each in others)]


def before(tag, step):
    return [each for record in notes(tag) if record["step"] < step for each in record["ids"]]
