"""A resume applies nothing twice: not hooks, not batches, and not a position that the user restores as well."""

import contextlib
import os
import random
from collections import defaultdict

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from torch.utils.data import DataLoader, IterableDataset

from tests.conformance import Noisy, SavesIn, assert_resumes_anywhere
from tests.kit import Ids, Recorder, Stream, batches, note, notes, save_every, trainer, warned
from tests.sources import shuffled


def test_what_the_modules_hooks_do_to_its_state_happens_once_and_epoch_sums_are_whole():
    class Averages(Noisy):
        def __init__(self, tag):
            super().__init__(tag)
            self.register_buffer("average", torch.zeros(8))
            self.register_buffer("temperature", torch.ones(()))

        def on_train_epoch_start(self):
            self.temperature *= 0.5

        def training_step(self, batch, batch_idx):
            self.log("ids", batch.float().mean(), on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, *_):
            self.average.lerp_(self.weight.detach(), 0.5)

        def on_train_epoch_end(self):
            note(f"{self.tag} end", mean=self.trainer.callback_metrics["ids"].item())

    whole = Averages("whole")
    trainer(1, callbacks=[save_every(1)]).fit(whole, shuffled(6))
    for step in (1, 2, 3):
        rest = Averages(f"from {step}")
        trainer(1).fit(rest, shuffled(6), ckpt_path=f"ckpt/{step}.ckpt")
        torch.testing.assert_close(rest.state_dict(), whole.state_dict(), rtol=0, atol=0)
        assert notes(f"from {step} end") == notes("whole end")


@pytest.mark.parametrize(("ranks", "accumulate"), [(1, 1), (1, 3), (2, 2)])
def test_batches_that_run_again_count_once_in_buffers_and_logged_sums(ranks, accumulate):
    class Normalises(Noisy):
        def __init__(self, tag):
            super().__init__(tag)
            self.norm = torch.nn.BatchNorm1d(1, affine=False)
            self.register_buffer("total", torch.zeros(2, 2, dtype=torch.bfloat16))
            self.register_buffer("constant", torch.ones(3))
            self.register_buffer("unset", None)

        def training_step(self, batch, batch_idx):
            self.norm(batch.float()[:, None])
            self.total = (self.total + 1).T
            self.log("ids", batch.float().sum(), on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)
            return super().training_step(batch, batch_idx)

        def on_train_epoch_end(self):
            note(f"{self.tag} end", total=self.trainer.callback_metrics["ids"].item())

    whole, saves = Normalises("whole"), SavesIn(["on_before_backward", "on_train_batch_end"])
    trainer(ranks, accumulate_grad_batches=accumulate, callbacks=[saves]).fit(whole, shuffled(8 * ranks))
    for path in sorted(os.listdir("ckpt")):
        rest = Normalises(path)
        trainer(ranks, accumulate_grad_batches=accumulate).fit(rest, shuffled(8 * ranks), ckpt_path=f"ckpt/{path}")
        torch.testing.assert_close(rest.state_dict(), whole.state_dict(), rtol=0, atol=0)
        assert notes(f"{path} end") == notes("whole end")
        assert "constant" not in torch.load(f"ckpt/{path}")["loops"]["lightning_data"]["buffers"]


def test_a_hook_that_resets_weights_or_the_optimizer_does_not_undo_the_checkpoint():
    class Resets(Noisy):
        def __init__(self, tag):
            super().__init__(tag)
            self.weight = torch.nn.Parameter(torch.ones(10_000))

        def on_train_epoch_start(self):
            self.weight.data.mul_(0.5)
            self.trainer.optimizers[0].state.clear()

    assert_resumes_anywhere(lambda: shuffled(6), model=Resets)


@pytest.mark.parametrize(("metric", "ranks"), [(torchmetrics.MeanMetric, 2), (torchmetrics.MaxMetric, 1)])
def test_a_logged_training_metric_covers_the_whole_epoch(metric, ranks):
    class Measures(Noisy):
        def __init__(self, tag):
            super().__init__(tag)
            self.metric = metric()

        def training_step(self, batch, batch_idx):
            self.metric(batch.float())
            self.log("ids", self.metric, on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

        def on_train_epoch_end(self):
            note("ends", epoch=self.current_epoch, value=self.trainer.callback_metrics["ids"].item())

    assert_resumes_anywhere(lambda: shuffled(6 * ranks), ranks, model=Measures, accumulate_grad_batches=2)
    assert [len({record["value"] for record in notes("ends", epoch=epoch)}) for epoch in (0, 1)] == [1, 1]


def test_a_plateau_scheduler_on_a_metric_with_a_list_survives_a_last_batch_checkpoint():
    class Listing(torchmetrics.CatMetric):
        def compute(self):
            return super().compute().mean()

    class Plateau(Recorder):
        def setup(self, stage):
            self.metric = Listing()

        def training_step(self, batch, batch_idx):
            self.metric.update(batch.float())
            self.log("ids", self.metric, on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "ids"}

    trainer(1, callbacks=[save_every(2)]).fit(Plateau("first"), shuffled(4))
    trainer(1, max_epochs=2).fit(Plateau(), shuffled(4), ckpt_path="ckpt/2.ckpt")
    assert len(batches()) == 2 and not warned("resum") and not warned("skipped")


class From(IterableDataset):
    """A stream, or a sampler, whose first pass starts late."""

    def __init__(self, start):
        self.start = start

    def __len__(self):
        return 8

    def __iter__(self):
        start, self.start = self.start, 0
        yield from range(start, 8)


@pytest.mark.parametrize(
    "make",
    [lambda part: DataLoader(part, 2), lambda part: DataLoader(Ids(8), 2, sampler=part)],
    ids=["stream", "sampler"],
)
def test_a_position_that_a_datamodule_restores_is_not_skipped_to_again(make):
    class Remembers(pl.LightningDataModule):
        start = 0

        def train_dataloader(self):
            return make(From(self.start))

        def state_dict(self):
            return {"start": 2 * self.trainer.global_step}

        def load_state_dict(self, state):
            self.start = state["start"]

    trainer(1, max_epochs=2, callbacks=[save_every(1)]).fit(Recorder("whole"), Remembers())
    trainer(1, max_epochs=2).fit(Recorder(), Remembers(), ckpt_path="ckpt/1.ckpt")
    assert batches() == batches("whole")[1:] and not warned("samples")


def test_a_run_whose_epoch_the_user_sets_back_starts_over():
    class StartsOver(Recorder):
        def on_load_checkpoint(self, checkpoint):
            for tracker in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
                tracker.update(dict.fromkeys(tracker, 0))

    first = trainer(1, max_epochs=2)
    first.fit(Recorder("first"), shuffled(4))
    first.save_checkpoint("end.ckpt")
    trainer(1, max_epochs=2).fit(StartsOver(), shuffled(4), ckpt_path="end.ckpt")
    assert [record["epoch"] for record in notes("run")] == [0, 0, 1, 1]


@pytest.mark.parametrize("in_place", [True, False])
def test_a_stream_that_changes_as_it_is_read_is_reported(in_place):
    class Shuffles(Stream):
        def __init__(self):
            self.ids = list(range(8))

        def __iter__(self):
            ids = self.ids if in_place else list(self.ids)
            random.shuffle(ids)
            return iter(ids)

    first = trainer(1)
    first.fit(Recorder("first"), DataLoader(Shuffles(), 2))
    first.save_checkpoint("end.ckpt")
    trainer(1, max_epochs=2).fit(Recorder(), DataLoader(Shuffles(), 2), ckpt_path="end.ckpt")
    assert len(warned("changes its own attributes")) == in_place


@pytest.mark.parametrize("change", ["state", "optimizers"])
def test_a_hook_that_replaces_the_optimizer_or_its_state_does_not_undo_the_checkpoint(change):
    class Replaces(Noisy):
        def on_train_epoch_start(self):
            if change == "state":
                self.trainer.optimizers[0].state = defaultdict(dict)
            else:
                self.trainer.strategy.setup_optimizers(self.trainer)

    assert_resumes_anywhere(lambda: DataLoader(Ids(6), 2), model=Replaces)


def test_metrics_that_are_wrapped_or_read_only_at_the_epochs_end_count_each_batch_once():
    class Measures(Noisy):
        def __init__(self, tag):
            super().__init__(tag)
            self.total = torchmetrics.SumMetric()
            self.running = torchmetrics.wrappers.Running(torchmetrics.MeanMetric(), 3)
            self.root = torchmetrics.SumMetric() ** 0.5

        def training_step(self, batch, batch_idx):
            for metric in (self.total, self.running, self.root):
                metric.update(batch.float())
            self.log_dict({"running": self.running, "root": self.root}, on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

        def on_train_epoch_end(self):
            logged = [self.trainer.callback_metrics[name] for name in ("running", "root")]
            note("ends", values=[float(each) for each in (self.total.compute(), *logged)])

    hooks = "on_train_batch_start", "on_train_batch_end", "on_validation_batch_end", "on_validation_end"
    assert_resumes_anywhere(lambda: (DataLoader(Ids(9), 2), DataLoader(Ids(4), 2)), 1, hooks, Measures, max_epochs=1)
    ends = [record["values"] for record in notes("ends")]
    assert len(ends) == 14 and all(values == pytest.approx([36, 6, 6]) for values in ends)


@pytest.mark.parametrize("where", ["dataset", "sampler"])
def test_code_of_the_users_that_skips_data_in_a_way_that_cannot_be_followed_is_named(where):
    class Skips(pl.LightningDataModule):
        done = 0

        def train_dataloader(self):
            dataset = Ids(8)
            dataset.start = self.done if where == "dataset" else 0
            return DataLoader(dataset, 2, sampler=list(range(self.done - dataset.start, 8)))

        def state_dict(self):
            return {"done": 2 * self.trainer.global_step}

        def load_state_dict(self, state):
            self.done = state["done"]

    trainer(1, callbacks=[save_every(2)]).fit(Recorder(), Skips())
    cure = "If code of your own skips the data"
    with pytest.raises(RuntimeError, match=cure) if where == "sampler" else contextlib.nullcontext():
        trainer(1).fit(Recorder(), Skips(), ckpt_path="ckpt/2.ckpt")
    assert len(warned(cure)) == (where == "dataset")
