"""A run resumes on other ranks, workers or batch sizes, and misses and repeats nothing."""

import itertools
import random

import pytest
import pytorch_lightning as pl
import torchmetrics
from torch.utils.data import DataLoader, IterableDataset

from lightning_data import shard
from tests.conformance import assert_resumes_anywhere
from tests.kit import (
    Ids,
    Recorder,
    Shuffled,
    SizedStream,
    Stream,
    Validating,
    assert_once,
    note,
    notes,
    raises,
    save_every,
    seen,
    trainer,
    warned,
)
from tests.sources import ShuffleBuffer, UnseededGenerator


class Endless(IterableDataset):
    def __iter__(self):
        for start in itertools.count(0, 12):
            yield from random.sample(range(start, start + 12), 12)


class Cursor(IterableDataset):
    at = 0

    def __iter__(self):
        while True:
            self.at += 1
            yield self.at - 1

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Running(IterableDataset):
    def __init__(self):
        self.items = itertools.count()

    def __iter__(self):
        return self.items


def run_legs(make, legs, **settings):
    """Each leg has its ranks, workers, batch size and steps, and resumes the one before it."""
    done = 0
    for number, (ranks, workers, size, steps) in enumerate(legs):
        pl.seed_everything(number)
        run = trainer(
            ranks, max_steps=done + steps if steps else -1, callbacks=[save_every(1, f"leg{number}")], **settings
        )
        path = f"leg{number - 1}/{done}.ckpt" if number else None
        run.fit(Recorder(), DataLoader(shard(make()), size, num_workers=workers), ckpt_path=path)
        done += steps or 0


@pytest.mark.parametrize(
    ("make", "legs"),
    [
        (Endless, [(2, 2, 2, 2), (1, 0, 5, 2), (3, 1, 1, 2)]),
        (Cursor, [(1, 0, 2, 1), (2, 2, 4, 2), (2, 2, 4, 1), (1, 0, 5, 2)]),
        (Running, [(1, 0, 2, 1), (2, 0, 4, 2), (1, 0, 5, 2)]),
    ],
)
def test_an_endless_stream_changes_shape_twice(make, legs):
    run_legs(make, legs)
    assert_once(seen(), range(sum(ranks * size * steps for ranks, _, size, steps in legs)))
    assert not warned("train_dataloader ")


@pytest.mark.parametrize(
    ("make", "legs"),
    [
        (SizedStream, [(1, 0, 2, 1), (2, 0, 6, None)]),
        (SizedStream, [(2, 1, 6, 3), (1, 0, 5, None)]),
        (Shuffled, [(1, 0, 23, 2), (2, 0, 12, None)]),
        (ShuffleBuffer, [(1, 0, 2, 1), (1, 2, 12, None)]),
        (UnseededGenerator, [(2, 0, 6, 4), (1, 0, 5, None)]),
    ],
)
def test_a_finite_stream_finishes_its_epoch(make, legs):
    run_legs(lambda: make(48), legs, max_epochs=2)
    for epoch in (0, 1):
        assert_once(seen(epoch=epoch), range(48))
    assert not warned("train_dataloader ")


@pytest.mark.parametrize(
    ("make", "legs"),
    [(Cursor, [(2, 0, 2, 4), (1, 0, 3, 3), (2, 0, 1, 3)]), (Running, [(2, 0, 2, 4), (1, 0, 4, 4), (2, 0, 2, 3)])],
)
def test_a_stream_that_goes_on_over_limited_epochs_keeps_its_place(make, legs):
    run_legs(make, legs, max_epochs=9, limit_train_batches=3)
    assert_once(seen(), range(len(seen())))
    assert not warned("train_dataloader ")


def test_a_place_that_cannot_be_carried_over_is_reported():
    run_legs(Running, [(2, 0, 2, 3), (1, 0, 5, 1)], max_epochs=9, limit_train_batches=3)
    assert warned("starts again from its first item")


def test_a_stream_that_splits_itself_is_refused_with_true_advice():
    class Own(Stream):
        def shard(self, num_shards, index):
            return Stream(index, 48, num_shards)

    with raises(RuntimeError, "ranks was 2 and is now 1.*endless one would repeat"):
        run_legs(lambda: Own(48), [(2, 0, 2, 2), (1, 0, 4, 2)])


class Measures(Recorder):
    def __init__(self, tag):
        super().__init__(tag)
        self.mean, self.cat = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        self.group = torchmetrics.MetricCollection(
            {
                "acc": torchmetrics.Accuracy("binary"),
                "f1": torchmetrics.F1Score("binary"),
                "auc": torchmetrics.AUROC("binary"),
            }
        )

    def training_step(self, batch, batch_idx):
        values, settings = (
            batch.float(),
            {"on_step": False, "on_epoch": True, "sync_dist": True, "batch_size": len(batch)},
        )
        self.mean.update(values)
        self.cat.update(values)
        self.group.update(values / 36, batch % 3 == 0)
        self.log("object", self.mean, on_step=False, on_epoch=True)
        self.log_dict(self.group, on_step=False, on_epoch=True)
        for reduce in ("mean", "sum", "min", "max"):
            self.log(reduce, getattr(values, reduce)(), reduce_fx=reduce, **settings)
        if 1 in batch:
            self.log("rare", 7.0, **settings)
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        logged = {name: round(float(value), 4) for name, value in self.trainer.callback_metrics.items()}
        note(f"{self.tag}-totals", ids=sorted(self.cat.compute().tolist()), **logged)


@pytest.mark.parametrize(("legs", "last"), [((3, 1, 2), 4), ((1, 2, 1), 6)])
def test_metrics_and_logged_values_count_each_sample_once(legs, last):
    trainer(1).fit(Measures("whole"), DataLoader(Ids(36), 6))
    for number, ranks in enumerate(legs):
        path = f"leg{number - 1}/{(2, last)[number - 1]}.ckpt" if number else None
        trainer(ranks, callbacks=[save_every(2, f"leg{number}")]).fit(
            Measures(f"leg{number}"), DataLoader(Ids(36), 6 // ranks), ckpt_path=path
        )
        assert notes(f"leg{number}-totals") == notes("whole-totals") * ranks, number


@pytest.mark.parametrize(
    ("stream", "across_epochs", "shapes"),
    [(False, False, ((2, 2, 1), (1, 1, 4))), (True, True, ((1, 2, 2), (2, 2, 1)))],
)
def test_accumulation_that_holds_the_global_batch_keeps_steps_and_validations(stream, across_epochs, shapes):
    def fit(tag, ranks, size, window, path=None):
        pl.seed_everything(0)
        validation = {"val_check_interval": 3 * window, "check_val_every_n_epoch": None if across_epochs else 1}
        run = trainer(ranks, max_epochs=2, accumulate_grad_batches=window, callbacks=[save_every(2, tag)], **validation)
        loader = DataLoader(shard(Shuffled(32)), size) if stream else DataLoader(Ids(32), size, shuffle=True)
        run.fit(Validating(tag), loader, DataLoader(Ids(2), 2), ckpt_path=path)

    fit("whole", *shapes[0])
    for at in (2, 10):
        fit(tag := f"from{at}", *shapes[1], f"whole/{at}.ckpt")
        for step in range(at, 16):
            assert_once(seen(tag, stage="train", step=step), seen("whole", stage="train", step=step))
        whole, resumed = ({record["step"] for record in notes(each, stage="val")} for each in ("whole", tag))
        assert resumed == {step for step in whole if step > at}


class Shards(pl.LightningDataModule):
    """Has no state before its first build."""

    def __init__(self, stream):
        super().__init__()
        self.stream = stream

    def train_dataloader(self):
        self.left = getattr(self, "left", [30, 20, 10, 0, 50])
        start = self.left.pop()
        return (
            DataLoader(shard(Shuffled(start, start + 4)), 2)
            if self.stream
            else DataLoader(range(start, start + 4), 2, shuffle=True)
        )

    def state_dict(self):
        return {"left": list(self.left)}

    def load_state_dict(self, state):
        self.left = list(state["left"])


class DrawnShards(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.rng = random.Random(1)

    def train_dataloader(self):
        start = self.rng.randrange(1000)
        return DataLoader(range(start, start + 4), 2)

    def state_dict(self):
        return {"rng": self.rng.getstate()}

    def load_state_dict(self, state):
        self.rng.setstate(state["rng"])


@pytest.mark.parametrize(("make", "every"), [(lambda: Shards(False), 1), (lambda: Shards(True), 2), (DrawnShards, 1)])
def test_a_datamodule_that_moves_on_with_each_reload_resumes_in_its_shard(make, every):
    hooks = ("on_train_batch_end", "on_train_epoch_end")
    assert_resumes_anywhere(make, max_epochs=3, reload_dataloaders_every_n_epochs=every, hooks=hooks)
    assert not warned("train_dataloader ")
