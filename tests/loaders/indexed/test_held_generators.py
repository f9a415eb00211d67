"""Generators that datasets, transforms and samplers hold neither repeat nor stand in the way of a resume."""

import multiprocessing
import queue
import random
from functools import cached_property, partial
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from lightning_data import DataConnector, DataOptions, shard
from tests.conformance import assert_resumes_anywhere
from tests.kit import Ids, Recorder, Stream, Validating, assert_once, seen, trainer, warned
from tests.loops.front_ends import train


def draw(rng):
    if isinstance(rng, torch.Generator):
        return float(torch.rand((), generator=rng, dtype=torch.float64))
    return rng.random()


class Jitter(torch.nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.rng = rng

    def forward(self, _=None):
        return draw(self.rng)


class Draws(Ids):
    def __init__(self, *transforms):
        super().__init__(8)
        self.transforms = {"train": list(transforms)}

    def __getitem__(self, i):
        return torch.tensor([each(i) for each in self.transforms["train"]], dtype=torch.float64)


def nested(seed=1):
    held = random.Random(seed)
    return Subset(
        ConcatDataset(
            [
                Draws(
                    torch.nn.Sequential(Jitter(torch.Generator().manual_seed(seed))),
                    lambda _: held.random(),
                    partial(lambda rng, _: rng.random(), np.random.RandomState(seed)),
                    Jitter(np.random.Generator(np.random.Philox(seed))).forward,
                    Jitter(np.random.RandomState(np.random.PCG64(seed))),
                )
            ]
        ),
        range(8),
    )


def values(tag="run", **match):
    return [value for row in seen(tag, **match) for value in row]


def test_draws_differ_by_rank_batch_and_epoch_but_not_by_the_number_of_workers():
    for workers in (0, 2):
        loader = DataLoader(nested(), 2, num_workers=workers, persistent_workers=bool(workers))
        trainer(max_epochs=2).fit(Recorder(f"with{workers}"), loader)
    assert len(set(values("with2"))) == 2 * 8 * 5
    assert values("with0", rank=1) == values("with2", rank=1)


def test_the_users_seed_decides_the_draws():
    for tag, seed in (("first", 1), ("again", 1), ("other", 2)):
        trainer(1).fit(Recorder(tag), DataLoader(nested(seed), 2))
    assert values("first") == values("again") and not set(values("first")) & set(values("other"))


def test_generators_that_began_equal_stay_equal():
    twins = Draws(Jitter(np.random.default_rng(3)), Jitter(np.random.default_rng(3)))
    trainer(max_epochs=2).fit(Recorder(), DataLoader(twins, 2, num_workers=1))
    assert all(image == mask for image, mask in seen()) and len(set(values())) == 16


class Helped:
    def __init__(self, rng):
        self.helper = SimpleNamespace(parts=[Jitter(rng)])

    def __len__(self):
        return 8

    def __iter__(self):
        return iter(sorted(range(8), key=self.helper.parts[0]))


def shared(workers=0):
    rng = np.random.default_rng(5)
    return DataLoader(Draws(Jitter(rng)), 2, sampler=Helped(rng), num_workers=workers)


def test_one_that_the_sampler_shares_does_not_echo_it():
    trainer(1, max_epochs=2).fit(Recorder(), shared())
    assert len(set(values())) == 16 and not set(values()) & set(np.random.default_rng(5).random(64))


class Redraws(Ids):
    """Picks its samples for each epoch."""

    def __init__(self, rng):
        super().__init__(4)
        self.rng = rng

    def set_epoch(self, epoch):
        self.rows = [self.rng.random() for _ in range(4)]

    def __getitem__(self, i):
        return self.rows[i]


def test_ranks_agree_on_what_set_epoch_draws():
    trainer(max_epochs=2).fit(
        Recorder(), DataLoader(Redraws(np.random.default_rng(1)), 2, num_workers=1, persistent_workers=True)
    )
    assert len(set(seen())) == 8


def with_val():
    data = Draws(Jitter(np.random.default_rng()))
    return DataLoader(data, 4), DataLoader(data, 8)


RESUMED = {
    "transforms": lambda: DataLoader(Draws(Jitter(np.random.default_rng())), 4, num_workers=1),
    "shared with the sampler": shared,
    "shared with validation": with_val,
    "a sampler's helper": lambda: DataLoader(Ids(8), 4, sampler=Helped(random.Random())),
    "global draws in set_epoch": lambda: DataLoader(Redraws(np.random), 2),
    "own draws in set_epoch": lambda: DataLoader(Redraws(random.Random()), 2, num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize("make", RESUMED.values(), ids=RESUMED)
def test_draws_resume_exactly(make):
    assert_resumes_anywhere(make, hooks=("on_train_batch_end", "on_train_epoch_end"))
    assert not warned("train_dataloader ")


@pytest.mark.parametrize("shared", [True, False])
def test_two_loaders_draw_alike_only_from_separate_generators(shared):
    class Joined(Recorder):
        def ids(self, batch):
            return torch.cat(batch, 1)

    first, second = (Draws(Jitter(np.random.default_rng(3))) for _ in range(2))
    trainer(1).fit(Joined(), [DataLoader(first, 2), DataLoader(first if shared else second, 2)])
    assert len(set(values())) == (16 if shared else 8)


def epoch_of(dataset, size=4, options=None, **settings):
    loader = DataConnector(DataOptions(**options or {})).prepare_dataloader(DataLoader(dataset, size, **settings))
    return torch.cat(list(loader)).tolist()


# What is drawn once and kept.

ORDER = np.random.default_rng(0).permutation(20).tolist()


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


@pytest.mark.parametrize("kind", [list, np.array])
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


# A second fit.


@pytest.mark.parametrize("reloads", [0, 1])
def test_a_second_fit_without_workers_goes_on_to_new_draws(reloads):
    data = nested()
    for _ in range(3):
        trainer(1, max_epochs=2, reload_dataloaders_every_n_epochs=reloads).fit(Recorder(), DataLoader(data, 4))
    assert len(set(values())) == 3 * 2 * 8 * 5


def test_a_fit_moves_only_what_it_has_drawn_from_in_this_process():
    data = Draws(Jitter(random.Random(0)))
    data.unused, used = random.Random(0), data.transforms["train"][0].rng
    trainer(1).fit(Recorder(), DataLoader(data, 4, num_workers=1))
    assert used.getstate() == random.Random(0).getstate()
    trainer(1).fit(Recorder(), DataLoader(data, 4))
    assert used.getstate() != random.Random(0).getstate() == data.unused.getstate()


def test_the_tuners_trials_move_nothing():
    data = nested()
    pl.tuner.Tuner(trainer(1)).lr_find(Recorder("trial"), DataLoader(data, 4), num_training=3, update_attr=False)
    trainer(1).fit(Recorder("tuned"), DataLoader(data, 4))
    trainer(1).fit(Recorder("fresh"), DataLoader(nested(), 4))
    assert values("trial") and values("tuned") == values("fresh")


# The cost, and the search.


def test_a_batch_seeds_only_the_parts_that_it_reads():
    seeded = []

    class Noted(random.Random):
        def seed(self, *args):
            seeded.append(self)
            super().seed(*args)

    parts = [Draws(Jitter(Noted(number))) for number in range(50)]
    seeded.clear()
    epoch_of(Subset(ConcatDataset(parts), [0, 1, 399, 398]))
    assert seeded == [part.transforms["train"][0].rng for part in (parts[0], parts[-1])]


class Configured(Ids):
    def __init__(self, config, get):
        super().__init__(8)
        self.config, self.get = config, get

    def __getitem__(self, i):
        return self.get(self.config)()


def closure(rng):
    return lambda: rng.random()


@pytest.mark.parametrize("size", [31, 32, 5000])
@pytest.mark.parametrize("hold", [partial(partial, draw), Jitter, closure])
def test_a_generator_is_found_behind_any_number_of_keys(size, hold):
    held = hold(np.random.default_rng(0))
    data = Configured({**dict.fromkeys(range(size), "x"), "last": held}, lambda config: config["last"])
    loader = DataConnector().prepare_dataloader(DataLoader(data, 4))
    assert not set(torch.cat(list(loader)).tolist()) & set(np.random.default_rng(0).random(8))
    assert not loader.data_report()[0]["notes"]


@pytest.mark.parametrize(("row", "noted"), [(SimpleNamespace(label=1), True), (("a.jpg", 1), False)])
def test_the_report_says_where_the_search_stopped_short(row, noted):
    run = trainer(1)
    run.fit(Recorder(), DataLoader(Configured([row] * 50_000, lambda _: float), 4))
    assert ["`dataset.config`" in each for each in run.data_report()[0]["notes"]] == [True] * noted
    assert not warned("generator")


# Leaving them alone.


@pytest.mark.parametrize("front_end", ["trainer", "fabric", "plain"])
@pytest.mark.parametrize(
    "settings", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}], ids=["0", "2", "kept"]
)
def test_they_can_be_left_as_on_stock(front_end, settings):
    def make():
        return DataLoader(Draws(Jitter(random.Random(0))), 2, **settings)

    static = {"static_datasets": True} if front_end == "trainer" else {}
    train(front_end, 1, make, seed_dataset_generators=False, **static)
    stock = make()
    assert seen() == [row for _ in range(2) for batch in stock for row in batch.tolist()]


def test_a_sharded_streams_can_be_left_too():
    class Shuffles(Stream):
        def __iter__(self):
            return iter(self.rng.permutation(20))

    stream = Shuffles(20)
    stream.rng = np.random.default_rng(0)
    assert epoch_of(shard(stream), options={"seed_dataset_generators": False}, num_workers=2) == ORDER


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
