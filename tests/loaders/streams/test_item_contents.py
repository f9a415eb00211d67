"""The checks of a split and of a resume read items of any class, or say that they could not."""

import io
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from lightning_data import DataConnector, shard
from lightning_data.loaders.streams import batch_digests, item_notes, reader
from lightning_data.objects import fingerprint
from tests.kit import Recorder, assert_once, seen, trainer, warned

N = 40


class Slotted:
    __slots__ = ("ids",)

    def __init__(self, ids):
        self.ids = ids

    def getvalue(self):
        return self.ids


def opaque(ids):
    return io.BytesIO(bytes(ids))


def ids_of(*items):
    return [i for item in items for i in item.getvalue()]


def tensor_of(items):
    return torch.tensor(ids_of(*items))


class Unpacks(Recorder):
    def ids(self, batch):
        return tensor_of([batch])


class Items(IterableDataset):
    def __init__(self, wrap, by_rank=False):
        self.wrap, self.by_rank = wrap, by_rank

    def __iter__(self):
        ids = range(dist.get_rank(), N, 2) if self.by_rank else range(N)
        return (self.wrap([i]) for i in ids)


class Buffered(IterableDataset):
    """Its state leaves out the shuffle buffer."""

    position = reads = 0

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        buffer, rng = [], random.Random(0)
        while self.position < N or buffer:
            while len(buffer) < self.size and self.position < N:
                buffer.append(self.position)
                self.position += 1
                Buffered.reads += 1
            yield buffer.pop(rng.randrange(len(buffer)))
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def prepared(loader):
    return DataConnector().prepare_dataloader(loader)


def stopped(loader, steps=3):
    loader = prepared(loader)
    batches = iter(loader)
    return [next(batches) for _ in range(steps)], loader.state_dict()


def resumed(loader, state):
    loader = prepared(loader)
    loader.load_state_dict(state)
    return list(loader), " ".join(loader.data_report()[0]["notes"])


@pytest.fixture
def format_2(monkeypatch):
    """Calls a function with the digests of that format."""

    def call(function):
        with monkeypatch.context() as patch:
            for module in (batch_digests, reader):
                patch.setattr(module, "fingerprint", partial(fingerprint.fingerprint, version=2))
            patch.setattr(item_notes, "leaves", partial(fingerprint.leaves, version=2))
            return function()

    return call


@pytest.mark.parametrize("workers", [0, 1])
def test_an_incomplete_state_is_found_out_in_slotted_batches(workers):
    before, state = stopped(DataLoader(Buffered(8), 4, collate_fn=Slotted, num_workers=workers))
    after, notes = resumed(DataLoader(Buffered(8), 4, collate_fn=Slotted, num_workers=workers), state)
    assert_once(ids_of(*before, *after), range(N))
    assert not notes


@pytest.mark.filterwarnings("error", "ignore:You are using `torch.load`")  # torch 2.4, on unpickling a tensor
@pytest.mark.parametrize(("collate", "reason"), [(opaque, "cannot be read"), (Slotted, "checkpoint's format")])
def test_a_state_that_cannot_be_checked_is_used_and_the_report_says_so(collate, reason, format_2):
    before, state = format_2(lambda: stopped(DataLoader(Buffered(1), 4, collate_fn=collate)))
    Buffered.reads = 0
    after, notes = resumed(DataLoader(Buffered(1), 4, collate_fn=collate), state)
    assert ids_of(*before, *after) == list(range(N)) and Buffered.reads < N + 12
    assert "resume was not checked" in notes and reason in notes


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [4, 2])
def test_an_older_digest_of_the_beginning_holds_over_two_resumes(size, format_2):
    def loader(size):
        return DataLoader(shard(Items(Slotted)), size, collate_fn=lambda items: Slotted(ids_of(*items)))

    before, state = format_2(lambda: stopped(loader(4)))
    again = prepared(loader(size))
    again.load_state_dict(state)
    batches = iter(again)
    before.append(next(batches))
    after, notes = resumed(loader(size), again.state_dict())
    assert ids_of(*before, *after) == list(range(N))
    assert "checkpoint's format" in notes


def test_a_stream_of_slotted_batches_that_begins_otherwise_is_warned_of():
    _, state = stopped(DataLoader(Items(sum), 4, collate_fn=Slotted))
    with pytest.warns(UserWarning, match="does not begin with the batch"):
        resumed(DataLoader(Items(lambda ids: ids[0] + 1), 4, collate_fn=Slotted), state)


@pytest.mark.parametrize(("wrap", "by_rank"), [(Slotted, True), (opaque, False)])
def test_shard_splits_once_or_says_that_it_could_not_check(wrap, by_rank):
    run = trainer()
    run.fit(Recorder(), DataLoader(shard(Items(wrap, by_rank)), 4, collate_fn=tensor_of, num_workers=1))
    assert_once(seen(), range(N))
    assert bool(warned("already gives each rank other items")) == by_rank
    assert ("split was not checked" in str(run.data_report())) == (wrap is opaque)
    assert ("Every rank reads the whole stream" in str(run.data_report())) == (not by_rank)


def test_batches_that_cannot_be_read_are_not_called_equal():
    run = trainer()
    run.fit(Unpacks(), DataLoader(Items(sum, by_rank=True), 4, collate_fn=opaque))
    (row,) = run.data_report()
    assert not warned("same first batch") and row["repeated"] is None and "not checked" in row["notes"][0]
