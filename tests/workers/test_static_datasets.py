"""`static_datasets` keeps workers and loads ahead, and changes no batch."""

import os
import random
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from lightning_fabric.utilities import seed as seeding
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler, get_worker_info

from lightning_data import shard
from lightning_data.ranks.polling import poll
from lightning_data.workers.static.renewal import only_seeds
from tests.conformance import Noisy, assert_resumes_anywhere
from tests.kit import Augmented, Buckets, Ids, Shuffled, Validating, note, notes, seen, trainer, warned
from tests.sources import HoldsGenerator, InPlace, UnseededGenerator

STATIC = {"static_datasets": True}


class Varied(Augmented):
    """Draws from the global generators and its own, and depends on its worker."""

    def __init__(self, n):
        super().__init__(n)
        self.rng, self.offset = np.random.default_rng(1), 0

    def __getitem__(self, i):
        info = get_worker_info()
        return super().__getitem__(i) + self.rng.random() + self.offset + info.id + info.seed % 7


class Staged(Varied):
    def set_epoch(self, epoch):
        self.offset = 100 * epoch + self.rng.random()


def seeds_its_generator(worker):
    get_worker_info().dataset.rng = np.random.default_rng(get_worker_info().seed)


def drawn_loader(draw):
    workers = {"num_workers": draw.choice([1, 2, 3]), "prefetch_factor": draw.choice([1, 2])}
    workers["persistent_workers"] = draw.random() < 0.15
    if draw.random() < 0.2:
        stream = draw.choice([Shuffled, UnseededGenerator])(draw.randrange(8, 16))
        stream.rng = np.random.default_rng(2)
        return DataLoader(shard(stream), 2, **workers)
    data = draw.choice([Varied, Varied, Staged])(24)
    orders = [
        {"shuffle": True},
        {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
        {"drop_last": True},
        {"sampler": WeightedRandomSampler(range(1, 25), draw.randrange(4, 12))},
        {"sampler": DistributedSampler(data, 2, 0)},
        {"sampler": draw.choice([HoldsGenerator, InPlace])()},
    ]
    order = {"batch_size": draw.choice([3, 5]), **draw.choice(orders)}
    order = {"batch_sampler": Buckets()} if draw.random() < 0.1 else order
    init = seeds_its_generator if draw.random() < 0.25 else None
    return DataLoader(data, **order, **workers, worker_init_fn=init)


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("STATIC_SEEDS", "0:16").split(":"))))
def test_batches_and_draws_are_as_without_it(seed):
    for tag in ("plain", "static"):
        draw = random.Random(seed)
        pl.seed_everything(seed, workers=draw.random() < 0.3)
        settings = {
            "num_sanity_val_steps": draw.choice([0, 2]),
            "limit_train_batches": draw.choice([None, None, 2]),
            "limit_val_batches": draw.choice([None, None, 1, 3]),
            "val_check_interval": draw.choice([None, None, 1]),
        }
        train = [drawn_loader(draw) for _ in range(draw.choice([1, 1, 2]))]
        run = trainer(draw.choice([1, 1, 2]), max_epochs=3, options={"static_datasets": tag == "static"}, **settings)
        run.fit(Noisy(tag), train, drawn_loader(draw))
    assert seen("plain")
    for rank in range(run.world_size):
        assert notes("static", rank=rank) == notes("plain", rank=rank)


def test_it_resumes_anywhere():
    def loaders():
        return DataLoader(Augmented(6), 2, True, num_workers=1), DataLoader(Augmented(3), 2, num_workers=1)

    assert_resumes_anywhere(loaders, hooks=("on_train_batch_end", "on_validation_start"), options=STATIC)


class Noted(Ids):
    def __init__(self, n, name):
        super().__init__(n)
        self.name = name

    def __getitem__(self, i):
        note("loaded", name=self.name, pid=os.getpid())
        return i


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("order", ["shuffle", "generator", "weighted"])
def test_workers_live_for_the_run_and_load_each_sample_once_and_ahead(order, limit):
    class Waits(Validating):
        def on_train_epoch_end(self):
            done = (self.current_epoch + 1) * (limit or 6)
            for name in ("train", "val"):
                assert poll(lambda name=name: len(notes("loaded", name=name)) == done + (limit or 4), 20)

    sampler = WeightedRandomSampler([1] * 6, 6) if order == "weighted" else None
    generator = torch.Generator() if order == "generator" else None
    train = DataLoader(Noted(6, "train"), 1, sampler is None, sampler, generator=generator, num_workers=2)
    run = trainer(1, max_epochs=3, options=STATIC, limit_train_batches=limit, limit_val_batches=limit)
    run.fit(Waits(), train, DataLoader(Noted(6, "val"), num_workers=2))
    pids = {record["pid"] for record in notes("loaded")}
    assert len(pids) == 4 and not any(os.path.exists(f"/proc/{pid}") for pid in pids)


def test_a_wrong_guess_and_a_changed_loader_are_noticed():
    def reseed(trainer, _):
        loader.generator.manual_seed(trainer.current_epoch // 2)
        if trainer.current_epoch == 3:
            loader.collate_fn = lambda ids: -torch.tensor(ids)

    for tag in ("plain", "static"):
        loader = DataLoader(Ids(12), 2, True, generator=torch.Generator(), num_workers=2)
        callbacks = [pl.callbacks.LambdaCallback(on_train_epoch_start=reseed)]
        run = trainer(1, max_epochs=4, options={"static_datasets": tag == "static"}, callbacks=callbacks)
        run.fit(Noisy(tag), loader)
    assert seen("static") == seen("plain") and min(seen("static", epoch=3)) == -11


@pytest.mark.parametrize(
    "value", [lambda: np.random.rand(), lambda: get_worker_info().seed % 99], ids=["a draw", "its seed"]
)
def test_a_worker_init_fn_runs_for_each_epoch_on_the_dataset_as_it_was(value):
    def draws(worker):
        get_worker_info().dataset.offset += value()

    for tag in ("plain", "static"):
        pl.seed_everything(0)
        loader = DataLoader(Varied(8), 2, num_workers=2, worker_init_fn=draws)
        trainer(1, max_epochs=3, options={"static_datasets": tag == "static"}).fit(Noisy(tag), loader)
    assert notes("static") == notes("plain")


class Reshuffled(Ids):
    def __init__(self, n):
        super().__init__(n)
        self.ids = list(range(n))

    def set_epoch(self, epoch):
        random.shuffle(self.ids)

    def __getitem__(self, i):
        return self.ids[i]


class Shift:
    by = 0

    def set_epoch(self, epoch):
        self.by = 100 * epoch

    def __call__(self, ids):
        return torch.tensor(ids) + self.by


class Shifted(Ids):
    def __init__(self, n):
        super().__init__(n)
        self.shift = Shift()

    def __getitem__(self, i):
        return self.shift(i)


class Scheduled(Ids):
    by = 0

    def set_epoch(self, epoch, epochs):
        self.by = epoch / epochs

    def __getitem__(self, i):
        return i + self.by


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (Reshuffled, lambda loader, epoch: loader.dataset.set_epoch(epoch)),
        (Reshuffled, lambda loader, epoch: None),
        (Scheduled, lambda loader, epoch: loader.dataset.set_epoch(epoch, 3)),
        (Shifted, lambda loader, epoch: loader.dataset.shift.set_epoch(epoch)),
        (Ids, lambda loader, epoch: loader.collate_fn.set_epoch(epoch)),
    ],
    ids=["the user's", "another loader's", "two arguments", "on a transform", "on a collate function"],
)
def test_a_call_of_set_epoch_that_workers_cannot_repeat_brings_new_ones(kind, call, request):
    shared = "another" in request.node.name
    for tag in ("plain", "static"):
        pl.seed_everything(0)
        loader = DataLoader(kind(8), 2, num_workers=1, collate_fn=Shift() if kind is Ids else None)
        hook = pl.callbacks.LambdaCallback(on_train_epoch_start=lambda run, _, on=loader: call(on, run.current_epoch))
        run = trainer(1, max_epochs=3, options={"static_datasets": tag == "static"}, callbacks=[hook])
        run.fit(Noisy(tag), loader, DataLoader(loader.dataset if shared else Ids(1), 2, num_workers=1))
    assert notes("static") == notes("plain")


class NotedStream(Shuffled):
    def set_epoch(self, epoch):
        pass

    def __iter__(self):
        note("loaded", pid=os.getpid())
        return super().__iter__()


@pytest.mark.parametrize("stream", [False, True])
def test_workers_are_kept_if_the_trainer_sets_the_epoch(stream):
    class Follows(Noted):
        def set_epoch(self, epoch):
            pass

    data = shard(NotedStream(4)) if stream else Follows(4, "train")
    trainer(1, max_epochs=3, options=STATIC).fit(Validating(), DataLoader(data, 2, num_workers=1))
    assert len({record["pid"] for record in notes("loaded")} - {os.getpid()}) == 1


@pytest.mark.parametrize("fatal", [3, 11, 13], ids=["inside", "at the end", "loading ahead"])
def test_a_killed_worker_changes_nothing(fatal):
    class Dies(Augmented):
        def __getitem__(self, i):
            note("loaded")
            if Path("armed").exists() and len(notes("loaded")) >= fatal:
                Path("armed").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__getitem__(i)

    for tag in ("static", "plain"):
        torch.manual_seed(0)
        Path("armed").touch() if tag == "static" else None
        run = trainer(1, max_epochs=3, options={"static_datasets": tag == "static"})
        run.fit(Noisy(tag), DataLoader(Dies(12), 2, True, num_workers=1))
    assert seen("static") == seen("plain") and len(warned("SIGKILL")) == 1


def test_nothing_is_loaded_ahead_outside_fit():
    trainer(1, options=STATIC).validate(Validating(), DataLoader(Noted(6, "val"), num_workers=2), verbose=False)
    assert len(notes("loaded")) == 6


def test_lightnings_seeding_function_is_known_by_identity_and_not_by_name():
    def pl_worker_init_function(worker):
        pass

    assert only_seeds(None) and only_seeds(partial(seeding.pl_worker_init_function, rank=0))
    assert not only_seeds(pl_worker_init_function) and not only_seeds(partial(pl_worker_init_function))
