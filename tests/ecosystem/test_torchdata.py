import os
from functools import partial

import pytest
from datasets import Dataset
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_data import shard
from tests import kit
from tests.ecosystem import promises
from tests.ecosystem.promises import BATCH, N


class Cursor(IterableDataset):
    """Keeps its place, and notes each item that it reads."""

    def __init__(self):
        self.next = 0

    def __iter__(self):
        while self.next < N:
            self.next += 1
            kit.note("reads", item=self.next - 1)
            yield {"id": self.next - 1}
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def indexable(**settings):
    return StatefulDataLoader(promises.Rows(), BATCH, shuffle=True, **settings)


def stream(**settings):
    return StatefulDataLoader(shard(Cursor()), BATCH, **settings)


def hugging_face_stream(**settings):
    return StatefulDataLoader(shard(Dataset.from_dict({"id": range(N)}).to_iterable_dataset(4)), BATCH, **settings)


WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent workers": {"num_workers": 2, "persistent_workers": True},
}


@pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)
class TestTrainAndResume:
    def test_indexable_data(self, workers):
        promises.assert_trains_and_resumes(partial(indexable, **workers), padding=1)

    @pytest.mark.parametrize("build", [stream, hugging_face_stream])
    def test_streams(self, build, workers):
        promises.assert_trains_and_resumes(partial(build, **workers), shuffles=False)


@pytest.mark.parametrize("build", [indexable, stream])
def test_evaluates(build):
    promises.assert_evaluates(partial(build, num_workers=2))


def test_a_stream_resumes_without_reading_its_beginning_again():
    promises.fit(stream, max_epochs=1, callbacks=[kit.save_every(1)])
    os.remove("reads.jsonl")
    promises.fit(stream, "resumed", "ckpt/3.ckpt", max_epochs=1)
    passed = 2 * BATCH * promises.RANKS  # the third step's batch is read again, to check the state
    assert min(read["item"] for read in kit.notes("reads")) == passed


@pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)
def test_a_shuffle_buffer_that_the_state_leaves_out_is_not_lost(workers):
    def build():
        source = Dataset.from_dict({"id": range(N)}).to_iterable_dataset(4).shuffle(seed=1, buffer_size=8)
        return StatefulDataLoader(shard(source), BATCH, **workers)

    promises.assert_trains_and_resumes(build)
    assert not kit.warned("train_dataloader ")


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdata_itself_finds_the_state_behind_shard(workers):
    first, second = stream(num_workers=workers), stream(num_workers=workers)
    batches = iter(first)
    for _ in range(6):
        next(batches)
    second.load_state_dict(first.state_dict())
    rest = [batch["id"].tolist() for batch in batches]
    os.remove("reads.jsonl")
    assert [batch["id"].tolist() for batch in second] == rest
    assert min(read["item"] for read in kit.notes("reads")) >= 5 * BATCH
