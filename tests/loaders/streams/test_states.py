"""A stream resumes from its own state where that is shown to be right, and is read again where it is not."""

import os
import random

import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_data import shard
from tests.conformance import assert_resumes_anywhere
from tests.kit import Recorder, note, notes, save_every, seen, trainer, warned


class Cursor(IterableDataset):
    def __init__(self, size=12):
        self.size, self.at = size, 0

    def __iter__(self):
        while self.at < self.size:
            self.at += 1
            note("read", item=self.at - 1)
            yield self.at - 1
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class OnlyTheEpoch(Cursor):
    def __iter__(self):
        self.at += 1
        return iter(random.Random(self.at).sample(range(self.size), self.size))


class NeedsArguments(Cursor):
    def state_dict(self, consumed, workers):
        return {"at": consumed}


class LosesBuffer(Cursor):
    def __iter__(self):
        buffer = []
        for i in super().__iter__():
            buffer.append(i)
            if len(buffer) > 3:
                yield buffer.pop(random.randrange(4))
        yield from buffer


class OnlyWhileRunning(IterableDataset):
    start = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for self.at in range(start, 12):
            yield self.at

    def state_dict(self):
        return {"start": self.at + 1}

    def load_state_dict(self, state):
        self.start = state["start"]


class CannotLoad(Cursor):
    def load_state_dict(self, state):
        raise NotImplementedError


class Opaque(Cursor):
    def state_dict(self):
        return {"at": self.at, "rng": random.Random(0)}


class OverWorkers(Cursor):
    def __iter__(self):
        info = get_worker_info()
        return (i for i in super().__iter__() if info is None or i % info.num_workers == info.id)


class Forwards(IterableDataset):
    def __init__(self):
        self.inner = Cursor()

    def __iter__(self):
        return iter(self.inner)

    def __getattr__(self, name):
        return getattr(vars(self).get("inner"), name)


class StartsAtItsState(Cursor):
    """Never forgets where it was told to start."""

    start = 0

    def __iter__(self):
        for self.at in range(self.start + 1, self.size + 1):  # noqa: B020
            yield self.at - 1

    def load_state_dict(self, state):
        self.start = self.at = state["at"]


class ToldTheEpoch(Cursor):
    def set_epoch(self, epoch):
        self.at = epoch

    def __iter__(self):
        return iter(random.Random(self.at).sample(range(self.size), self.size))


KINDS = [
    Cursor,
    OnlyTheEpoch,
    ToldTheEpoch,
    NeedsArguments,
    LosesBuffer,
    OnlyWhileRunning,
    CannotLoad,
    Opaque,
    Forwards,
    StartsAtItsState,
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_resumes_exactly_whatever_its_state_is_worth(kind):
    assert_resumes_anywhere(lambda: DataLoader(kind(), 3), max_epochs=3)
    assert not warned("train_dataloader ")


CASES = {
    "workers that it splits itself over": (lambda: DataLoader(OverWorkers(), 3, num_workers=2), {}),
    "a buffer in workers": (lambda: DataLoader(shard(LosesBuffer()), 4, num_workers=2), {}),
    "ranks": (lambda: DataLoader(shard(StartsAtItsState()), 2), {"ranks": 2}),
    "epochs that end early": (lambda: DataLoader(shard(Cursor()), 3), {"limit_train_batches": 3}),
}


@pytest.mark.parametrize(("make", "settings"), CASES.values(), ids=CASES)
def test_a_state_is_used_rightly_with(make, settings):
    assert_resumes_anywhere(make, **settings)
    assert not warned("train_dataloader ")


@pytest.mark.parametrize("kind", [Cursor, OnlyTheEpoch, StartsAtItsState, CannotLoad])
@pytest.mark.slow
def test_persistent_workers_begin_the_next_epoch_as_they_would_have(kind):
    assert_resumes_anywhere(lambda: DataLoader(shard(kind(11)), 3, num_workers=2, persistent_workers=True))
    assert not warned("train_dataloader ")


@pytest.mark.parametrize("workers", [0, 2])
def test_the_beginning_is_not_read_again(workers):
    def fit(tag, path=None, **settings):
        loader = DataLoader(shard(Cursor(200)), 2, num_workers=workers)
        trainer(1, **settings).fit(Recorder(tag), loader, ckpt_path=path)

    fit("whole", callbacks=[save_every(90)])
    os.remove("read.jsonl")
    fit("resumed", "ckpt/90.ckpt")
    assert seen("resumed") == list(range(180, 200))
    assert min(read["item"] for read in notes("read")) > 170


def test_persistent_workers_that_go_on_from_different_places_are_reported():
    loader = DataLoader(shard(Cursor(4000)), 3, num_workers=2, persistent_workers=True)
    trainer(1, max_epochs=2, limit_train_batches=3).fit(Recorder(), loader)
    assert warned("persistent workers go on")
