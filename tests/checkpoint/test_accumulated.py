"""What training has accumulated for the epoch's end is whole after a resume, however it was logged."""

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics as tm
from torch.utils.data import DataLoader

from tests.kit import Ids, Recorder, Validating, note, notes, save_every, seen, trainer, warned


class Logs(Recorder):
    def training_step(self, batch, batch_idx):
        self.accumulate(batch.float(), batch_idx)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch):
        pass

    def on_train_end(self):
        if self.global_rank == 0:
            values = self.trainer.callback_metrics.items()
            note(f"{self.tag}-end", **{name: value.item() for name, value in values if not name.endswith("_step")})


class Tensors(Logs):
    def accumulate(self, ids, batch_idx):
        settings = {"on_step": False, "on_epoch": True, "sync_dist": True, "batch_size": len(ids)}
        self.log("max", -ids.min(), reduce_fx="max", **settings)
        self.log("min", ids.min(), reduce_fx=torch.min, **settings)
        self.log_dict({"a.b/c": ids.mean(), "python": float(ids.mean()), "double": ids.double().mean()}, **settings)
        self.log("forked", ids.mean(), **{**settings, "on_step": True})
        if ids.max() < 4:
            self.log("early", ids.mean(), **settings)
        if ids.min() >= 12:
            self.log("late", ids.mean(), **settings)

    def on_before_optimizer_step(self, optimizer):
        self.log("step number", float(self.global_step), on_step=False, on_epoch=True)


class Sum(Logs):
    def accumulate(self, ids, batch_idx):
        self.log("sum", ids.sum(), reduce_fx="sum", on_step=False, on_epoch=True, sync_dist=True)


class RankZero(Logs):
    def accumulate(self, ids, batch_idx):
        if self.global_rank == 0:
            self.log("index", float(batch_idx), on_step=False, on_epoch=True, rank_zero_only=True, batch_size=1)


class Group(Logs):
    def accumulate(self, ids, batch_idx):
        group = torch.distributed.group.WORLD if self.trainer.world_size > 1 else None
        self.log("mean", ids.mean(), on_step=False, on_epoch=True, sync_dist=True, sync_dist_group=group)


class Metrics(Logs):
    def __init__(self, tag):
        super().__init__(tag)
        scores = {"precision": tm.Precision("binary"), "recall": tm.Recall("binary"), "auroc": tm.AUROC("binary")}
        self.scores = tm.MetricCollection(scores)
        self.r2, self.top = tm.R2Score(), tm.MaxMetric()

    def accumulate(self, ids, batch_idx):
        self.scores.update(ids.sin().abs(), ids.long() % 3 == 0)
        self.r2.update(ids.sqrt(), ids)
        self.top.update(-ids)
        self.log_dict({**self.scores, "r2": self.r2, "top": self.top}, on_step=False, on_epoch=True)


class Pearson(Logs):
    def __init__(self, tag):
        super().__init__(tag)
        self.metric = tm.PearsonCorrCoef()

    def accumulate(self, ids, batch_idx):
        self.metric.update(ids.sqrt(), ids)
        self.log("metric", self.metric, on_step=False, on_epoch=True)


class Persistent(Logs):
    def __init__(self, tag):
        super().__init__(tag)
        self.metric = tm.SumMetric()
        self.metric.persistent(True)

    def accumulate(self, ids, batch_idx):
        self.metric.update(ids)
        self.log("metric", self.metric, on_step=False, on_epoch=True)


class ByHand(Logs):
    def __init__(self, tag):
        super().__init__(tag)
        self.classes = tm.ClasswiseWrapper(tm.Accuracy("multiclass", num_classes=3, average=None))
        self.held = {"ids": tm.CatMetric()}

    def accumulate(self, ids, batch_idx):
        self.classes.update(ids.long() // 5 % 3, ids.long() % 3)
        self.held["ids"].update(ids)

    def on_train_epoch_end(self):
        self.log_dict({**self.classes.compute(), "total": self.held["ids"].compute().sum()})


class Validated(Logs):
    def __init__(self, tag):
        super().__init__(tag)
        self.train_mean, self.val_mean = tm.MeanMetric(), tm.MeanMetric()

    def accumulate(self, ids, batch_idx):
        self.train_mean.update(ids)
        self.log("train", self.train_mean, on_step=False, on_epoch=True)

    def validation_step(self, batch):
        self.val_mean.update(batch + self.global_step)
        self.log("val", self.val_mean)


def fit(model, ranks, path=None, callbacks=(), **settings):
    callbacks = [*callbacks, *([] if path else [save_every(1)])]
    run = trainer(ranks, callbacks=callbacks, **settings)
    run.fit(model, DataLoader(Ids(16), 4 // ranks), DataLoader(Ids(4), 2), ckpt_path=path and f"ckpt/{path}.ckpt")
    (values,) = notes(f"{model.tag}-end")
    return values


@pytest.mark.parametrize(
    ("model", "before", "after"),
    [
        (Tensors, 2, 1),
        (Sum, 1, 2),
        (RankZero, 2, 1),
        (Group, 2, 2),
        (Persistent, 1, 2),
        (Metrics, 2, 1),
        (ByHand, 2, 1),
        (Validated, 1, 1),
    ],
)
def test_the_epochs_values_are_those_of_the_unbroken_run(model, before, after):
    whole = fit(model("whole"), before, val_check_interval=0.5)
    for step in (2, 4):
        assert fit(model(f"from{step}"), after, step, val_check_interval=0.5) == pytest.approx(whole)


class Totals(pl.Callback):
    def __init__(self, power):
        self.power, self.total = power, tm.SumMetric()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.total.update(batch.float() ** self.power)
        module.log(f"mean{self.power}", batch.float().mean(), on_step=False, on_epoch=True)

    def on_train_epoch_end(self, trainer, module):
        module.log(f"total{self.power}", self.total.compute())


def test_the_metrics_of_callbacks_of_one_class_are_whole():
    whole = fit(Sum("whole"), 1, callbacks=map(Totals, [1, 2]))
    assert fit(Sum("resumed"), 1, 2, callbacks=map(Totals, [1, 2])) == whole


def test_a_metric_that_is_never_reset_keeps_earlier_epochs():
    class Tokens(Persistent):
        def __init__(self, tag):
            super().__init__(tag)
            self.metric.persistent(False)

        def accumulate(self, ids, batch_idx):
            self.metric.update(ids)

        def on_train_epoch_end(self):
            self.log("total", self.metric.compute())

    whole = fit(Tokens("whole"), 1, max_epochs=3)
    assert fit(Tokens("a"), 1, 6, max_epochs=3) == whole


def test_values_that_are_not_plain_floats_are_carried_over():
    class Odd(Logs):
        def accumulate(self, ids, batch_idx):
            self.log("nan", float("nan"), on_epoch=True)
            self.log("inf", float("inf"), on_epoch=True)
            self.log("half", ids.mean().bfloat16(), on_epoch=True)
            self.log("graph", self.weight.sum() * 2, on_epoch=True, enable_graph=True)
            self.log("one", ids[:1], on_epoch=True)

    whole = fit(Odd("whole"), 1)
    assert fit(Odd("a"), 1, 2) == pytest.approx(whole, nan_ok=True)


def test_states_that_cannot_be_merged_over_ranks_warn():
    fit(Pearson("whole"), 2)
    fit(Pearson("resumed"), 1, 2)
    assert len(warned("cover only the batches since the resume")) == 1


def test_early_stopping_counts_a_validation_that_runs_again_once():
    class Stalls(Validating):
        def on_validation_epoch_end(self):
            self.log("score", 1.0)

    for tag, path in (("whole", None), ("run", "whole/step=1.ckpt")):
        saver = pl.callbacks.ModelCheckpoint(tag, "{step}", save_top_k=-1, save_on_train_epoch_end=False)
        callbacks = [saver, pl.callbacks.EarlyStopping("score", patience=3)]
        run = trainer(1, accumulate_grad_batches=3, val_check_interval=2, callbacks=callbacks)
        run.fit(Stalls(tag), DataLoader(Ids(12)), DataLoader(Ids(1)), ckpt_path=path)
    assert seen(stage="train") == seen("whole", stage="train")[3:] == [3, 4, 5, 6, 7]
