"""Generators that datasets, transforms and samplers hold neither repeat nor stand in the way of a resume."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from lightning_data import DataConnector, DataOptions, shard
from tests.conformance import assert_resumes_anywhere
from tests.kit import Ids, Recorder, Stream, save_every, seen, trainer, warned
from tests.loops.front_ends import train

ORDER = np.random.default_rng(0).permutation(20).tolist()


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


def test_a_checkpoint_has_the_users_state_while_a_loaders_own_thread_is_loading():
    loading, saved = threading.Event(), threading.Event()

    class Waits(Ids):
        def __init__(self):
            self.n, self.rng = 2, random.Random(0)

        def __getitem__(self, i):
            if i:
                loading.set()
                assert saved.wait(20)
            return i + self.rng.random()

    class OnAThread(DataLoader):
        def __iter__(self):
            batches = super().__iter__()
            with ThreadPoolExecutor(1) as thread:
                first, second = (thread.submit(next, batches) for _ in range(2))
                assert loading.wait(20)
                yield first.result()
                saved.set()
                yield second.result()

    trainer(1, max_epochs=2, callbacks=[save_every(1)]).fit(Recorder("whole"), OnAThread(Waits()))
    trainer(1, max_epochs=2).fit(Recorder("rest"), OnAThread(Waits()), ckpt_path="ckpt/1.ckpt")
    assert seen("rest") == seen("whole")[1:]
