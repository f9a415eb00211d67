"""What a dataset draws on first use and keeps is as on stock, and no other dataset gets an extra call."""

import multiprocessing
import pickle
import queue
import random
from functools import cached_property

import numpy as np
import pytest
import pytorch_lightning as pl
from torch.utils.data import ConcatDataset, DataLoader, Subset

from tests.conformance import assert_resumes_anywhere
from tests.kit import Ids, Recorder, Validating, assert_once, seen, trainer
from tests.loaders.indexed.test_held_generators import ORDER, Draws, Jitter, epoch_of


class LazySplit(Ids):
    """A sample of its part of a permutation, plus less than one of noise."""

    def __init__(self, first=0, n=20):
        super().__init__(n)
        self.first, self.rng = first, np.random.default_rng(0)

    @cached_property
    def order(self):
        return self.rng.permutation(20).tolist()

    def __getitem__(self, i):
        return self.order[self.first + i] + self.rng.random() / 2 + abs(np.random.randn()) / 100


class Flagged(LazySplit):
    order, ready = None, False

    def __getitem__(self, i):
        if not self.ready:
            self.order, self.ready = self.rng.permutation(20), True
        return super().__getitem__(i)


class Counting(LazySplit):
    """Ignores the index."""

    def __init__(self):
        super().__init__()
        self.read = []

    def __getitem__(self, i):
        self.read.append(i)
        return super().__getitem__(len(self.read) - 1)


class DrawsAtCountZero(LazySplit):
    def __init__(self):
        super().__init__()
        self.calls, self.order = 0, []

    def __getitem__(self, i):
        if not self.calls:
            self.order = self.rng.permutation(20)
        self.calls += 1
        return super().__getitem__(i)


class WasEmpty(LazySplit):
    def __init__(self, first=0, n=20):
        super().__init__(first, n)
        self.order = []

    def __getitem__(self, i):
        if not self.order:
            self.order = self.rng.permutation(20).tolist()
        return super().__getitem__(i)


class FilledInPlace(WasEmpty):
    def __getitem__(self, i):
        if not self.order:
            self.order.extend(self.rng.permutation(20))
        return super().__getitem__(i)


class NamedSplits(LazySplit):
    def __init__(self):
        super().__init__()
        self.splits = {}

    def __getitem__(self, i):
        if not self.splits:
            self.splits = {"train": self.rng.permutation(20), "val": []}
        return self.splits["train"][i]


class Slotted:
    __slots__ = ("order", "rng")

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 20

    def __getitem__(self, i):
        if not hasattr(self, "order"):
            self.order = self.rng.permutation(20)
        return self.order[i]


class Batched(LazySplit):
    def __getitems__(self, indices):
        return [self[i] for i in indices]


class OwnConcat(Ids):
    def __init__(self):
        super().__init__(20)
        self.halves = LazySplit(0, 10), LazySplit(10, 10)

    def __getitem__(self, i):
        return self.halves[i // 10][i % 10]


def halves():
    return Subset(ConcatDataset([LazySplit(0, 10), LazySplit(10, 10)]), np.arange(-20, 0))


@pytest.mark.parametrize("make", [LazySplit, Flagged, Counting, DrawsAtCountZero, Slotted, Batched, OwnConcat, halves])
def test_what_is_drawn_once_comes_from_the_users_state(make):
    assert list(map(int, epoch_of(make()))) == ORDER


@pytest.mark.parametrize("make", [WasEmpty, FilledInPlace, NamedSplits])
def test_so_does_a_split_in_a_collection_that_was_empty(make):
    assert list(map(int, epoch_of(make(), num_workers=2))) == ORDER


class ShufflesItsFiles(LazySplit):
    def __init__(self, kind):
        super().__init__()
        self.files, self.ready = kind(range(20)), False

    @cached_property
    def order(self):
        self.rng.shuffle(self.files)
        return self.files[:]


class ShufflesOnce(ShufflesItsFiles):
    def __getitem__(self, i):
        if not self.ready:
            self.rng.shuffle(self.files)
            self.ready = True
        return self.files[i]


class PermutesOnce(ShufflesItsFiles):
    def __getitem__(self, i):
        if not self.ready:
            self.files, self.ready = self.rng.permutation(self.files), True
        return self.files[i]


def as_in_a_spawned_worker(values):
    return pickle.loads(pickle.dumps(np.array(values), protocol=5))


@pytest.mark.parametrize("kind", [list, np.array, as_in_a_spawned_worker])
@pytest.mark.parametrize("make", [ShufflesItsFiles, ShufflesOnce, PermutesOnce])
def test_so_does_a_shuffle_of_what_the_dataset_already_held(make, kind):
    assert list(map(int, epoch_of(make(kind), num_workers=2))) == ORDER


@pytest.mark.parametrize("options", [{}, {"threads": 3}])
def test_workers_agree_on_what_is_drawn_once_and_not_on_the_rest(options):
    drawn = epoch_of(halves(), options=options, num_workers=2)
    assert list(map(int, drawn)) == ORDER and len({each % 1 for each in drawn}) == 20


def test_drawing_on_first_use_changes_no_other_draw():
    eager = LazySplit()
    eager.order = ORDER
    assert epoch_of(LazySplit()) == epoch_of(eager) == epoch_of(LazySplit(), num_workers=2)


def test_a_bad_first_sample_leaves_the_split_whole():
    class Broken(LazySplit):
        def __getitem__(self, i):
            return super().__getitem__(i) * i / i

    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        assert list(map(int, epoch_of(Broken(), options={"max_bad_samples": 1})))[1:] == ORDER[1:]


def test_a_lazy_split_keeps_validation_apart_on_ranks_with_workers():
    trainer(max_epochs=2).fit(
        Validating(), DataLoader(LazySplit(0, 16), 2, True, num_workers=2), DataLoader(LazySplit(16, 4), 2)
    )
    assert_once(map(int, seen(stage="train")), 2 * ORDER[:16])
    assert_once(map(int, seen(stage="val")), 2 * ORDER[16:])


def test_an_order_that_is_drawn_anew_in_each_epoch_goes_on_as_on_stock():
    class Reshuffles(Ids):
        def set_epoch(self, epoch):
            self.order = None

        def __getitem__(self, i):
            if self.order is None:
                self.order = self.rng.permutation(20)
            return self.order[i]

    data, stock = Reshuffles(20), np.random.default_rng(0)
    data.rng = np.random.default_rng(0)
    trainer(1, max_epochs=2).fit(Recorder(), DataLoader(data, 4))
    assert seen() == [*stock.permutation(20), *stock.permutation(20)]


def test_a_lazy_split_resumes_exactly():
    assert_resumes_anywhere(lambda: DataLoader(LazySplit(), 10, shuffle=True))


class Pops(Ids):
    def __init__(self):
        super().__init__(8)
        self.queue, self.rng = list(range(8)), random.Random(0)

    def __getitem__(self, i):
        self.latest = self.rng.random()
        return float(self.queue.pop(0))


def test_no_other_dataset_gets_an_extra_call(monkeypatch):
    calls, load = [], Draws.__getitem__
    monkeypatch.setattr(Draws, "__getitem__", lambda self, i: calls.append(i) or load(self, i)[0].item())
    drawn = epoch_of(ConcatDataset([LazySplit(), Pops(), Draws(Jitter(random.Random(0)))]), 36)
    assert list(map(int, drawn[:28])) == [*ORDER, *range(8)] and calls == list(range(8))


class Refills(Ids):
    """Fills an empty buffer from a source that is outside of it."""

    def __init__(self, read):
        super().__init__(8)
        self.read, self.buffer, self.rng = read, [], random.Random(0)

    def __getitem__(self, i):
        if not self.buffer:
            self.buffer = self.rng.sample([self.read() for _ in range(4)], 4)
        return self.buffer.pop()


def test_nor_does_one_that_refills_a_buffer():
    assert sorted(epoch_of(Refills(iter(range(99)).__next__))) == list(range(8))


def test_nor_does_one_that_notes_its_latest_draws():
    class Notes(Refills):
        def __getitem__(self, i):
            self.params = {"angle": self.rng.random(), "shape": (3, 2, 2)}
            self.buffer.append(self.params)
            self.flipped = True
            return self.read()

    data = Notes(iter(range(99)).__next__)
    data.params, data.flipped, data.files = {}, False, list(range(8))
    assert epoch_of(data) == list(range(8))


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue, multiprocessing.Queue])
def test_nor_does_one_that_holds_a_queue(kind):
    class Gets(Pops):
        def __getitem__(self, i):
            self.latest = self.rng.random()
            return self.queue.get()

    data = Gets()
    data.queue = kind()
    for i in range(12):
        data.queue.put(i)
    assert epoch_of(data) == list(range(8))


class SplitsOnFirstUse(Ids):
    """Training and validation take their parts of one such dataset. Each sample also draws."""

    def __init__(self):
        super().__init__(12)
        self.rng = np.random.default_rng(0)

    @cached_property
    def order(self):
        return self.rng.permutation(12)

    def __getitem__(self, i):
        return int(self.order[i]) + self.rng.random() / 2


@pytest.mark.parametrize(("workers", "step"), [(0, 3), (0, 4), (1, 2), (1, 5)])
def test_a_split_that_validation_drew_is_the_same_after_a_resume(workers, step):
    def fit(tag, ckpt_path=None, **settings):
        data = SplitsOnFirstUse()
        loaders = DataLoader(Subset(data, range(8)), 2, num_workers=workers), DataLoader(Subset(data, range(8, 12)), 2)
        run = trainer(1, max_epochs=3, num_sanity_val_steps=1, val_check_interval=2, **settings)
        run.fit(Validating(tag), *loaders, ckpt_path=ckpt_path)

    fit("whole", callbacks=[pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)])
    fit("rest", f"step={step}.ckpt")
    order = np.random.default_rng(0).permutation(12).tolist()
    assert {int(each) for each in seen("rest", stage="val")} == set(order[8:])
    assert {int(each) for each in seen("rest", stage="train")} == set(order[:8])
    assert seen("rest", stage="train") == seen("whole", stage="train")[2 * step :]
