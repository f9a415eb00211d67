"""`skip_steps`: from its step on, a run has the batches that an unbroken one has so many steps later."""

import os
import signal

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint
from pytorch_lightning.tuner import Tuner
from torch.utils.data import ConcatDataset, DataLoader

from lightning_data import CombinedLoader, DataConnector, DataOptions, LengthBatchSampler, MixSampler, shard
from tests.kit import (
    Augmented,
    Buckets,
    Ids,
    Reusable,
    SizedStream,
    Stream,
    Validating,
    assert_once,
    note,
    notes,
    save_every,
    seen,
    trainer,
    warned,
)
from tests.versions import weights_only


class Numbered(Validating):
    def ids(self, batch):
        parts = batch if isinstance(batch, list) else [batch]
        return torch.cat([part.double() for part in parts if part is not None])

    def training_step(self, batch, batch_idx):
        return self.record("train", batch, batch_idx=batch_idx)


def fit(tag, data, skips=None, ranks=1, resume=None, val=None, model=Numbered, options=None, callbacks=(), **settings):
    torch.manual_seed(0)
    options = {"skip_steps": skips or {}, **(options or {})}
    settings = {"max_epochs": 3, "limit_val_batches": 0 if val is None else 1.0, **settings}
    run = trainer(ranks, options=options, callbacks=[save_every(1, tag), *callbacks], **settings)
    run.fit(model(tag), data, val, **(weights_only(resume) if resume else {}))
    return run


def trained(tag, skips=None, since=0):
    """Rank 0's batches, as a run with these skips would number and keep them."""
    events, kept = notes(tag, stage="train", rank=0), []
    for step in range(since, events[-1]["step"] + 1):
        source = step + sum(steps for at, steps in (skips or {}).items() if at <= step)
        kept += [{**event, "step": step} for event in events if event["step"] == source]
    return kept


def shuffled(size=20, **settings):
    return DataLoader(Augmented(size), 2, shuffle=True, **settings)


def mixed():
    data = ConcatDataset([Augmented(14), Augmented(9)])
    return DataLoader(data, 2, sampler=MixSampler(data, [2, 1]))


class EndsUnannounced:
    """Has a length that it does not reach, so that nothing is read ahead."""

    def __len__(self):
        return 9

    def __iter__(self):
        return iter(torch.arange(12).view(6, 2))


CASES = {
    "shuffled": (shuffled, {}),
    "short last window": (shuffled, {"accumulate_grad_batches": 3}),
    "scheduled windows": (shuffled, {"callbacks": [GradientAccumulationScheduler({0: 4, 1: 1, 2: 3})]}),
    "limit": (shuffled, {"limit_train_batches": 3, "max_epochs": 6}),
    "workers": (lambda: shuffled(num_workers=1), {}),
    "static": (lambda: shuffled(num_workers=1), {"options": {"static_datasets": True}, "limit_train_batches": 8}),
    "mix": (mixed, {"limit_train_batches": 7}),
    "lengths": (lambda: DataLoader(Ids(30), batch_sampler=LengthBatchSampler(range(1, 31), max_tokens=60)), {}),
    "own sampler": (lambda: DataLoader(Augmented(13), batch_sampler=Buckets()), {}),
    "subclass": (lambda: Reusable(Ids(14), 2, shuffle=True), {}),
    "stream": (lambda: DataLoader(Stream(15), 2), {"accumulate_grad_batches": 2}),
    "unannounced end": (EndsUnannounced, {}),
    "cycled": (lambda: [shuffled(), shuffled(6), DataLoader(SizedStream(8), 2)], {}),
    "longest": (lambda: CombinedLoader([shuffled(), shuffled(6)], "max_size"), {}),
}


def quick(cases, *names):
    return [name if name in names else pytest.param(name, marks=pytest.mark.slow) for name in cases]


@pytest.mark.parametrize("case", quick(CASES, "scheduled windows", "stream", "unannounced end"))
def test_the_run_goes_on_with_later_batches_also_after_a_resume(case):
    (data, settings), skips = CASES[case], {1: 1, 2: 6}
    fit("whole", data(), **settings)
    fit("skips", data(), skips, **settings)
    assert trained("skips") == trained("whole", skips) and trained("skips")[-1]["step"] > 2
    fit("resumed", data(), skips, resume="skips/2.ckpt", **settings)
    assert trained("resumed") == trained("skips", since=2)
    assert not warned("skip_steps")


class Loads(Ids):
    def __getitem__(self, i):
        note("loads", ids=[i])
        return i


def test_indexable_data_is_not_loaded_and_counts_as_dropped():
    run = fit("run", [DataLoader(Loads(20), 2), DataLoader(Stream(20), 2)], {3: 4}, max_epochs=1)
    assert seen("loads") == [*range(6), *range(14, 20)]
    assert [(row["samples"], row["dropped"]) for row in run.data_report()] == [(12, 8)] * 2


def test_it_happens_once_from_any_checkpoint():
    saves = ModelCheckpoint("ends", "{epoch}", save_top_k=-1, auto_insert_metric_name=False)
    fit("skips", shuffled(), {8: 15}, callbacks=[saves], max_epochs=4)
    assert (trained("skips")[8]["epoch"], trained("skips")[8]["batch_idx"]) == (2, 3)
    for since in (7, 9):
        fit(f"from{since}", shuffled(), {8: 15}, resume=f"skips/{since}.ckpt", max_epochs=4)
        assert trained(f"from{since}") == trained("skips", since=since)
    fit("ended", shuffled(), {8: 15}, resume="ends/0.ckpt", max_epochs=4)
    assert trained("ended") == trained("skips", since=8) and not warned("skip_steps")


def test_a_checkpoint_of_that_step_is_from_before_the_skip_and_a_later_one_is_too_late():
    fit("whole", shuffled())
    fit("skips", shuffled(), {4: 3}, resume="whole/4.ckpt")
    assert trained("skips") == trained("whole", {4: 3}, since=4) and not warned("skip_steps")
    fit("late", shuffled(), {4: 3}, resume="whole/5.ckpt")
    assert trained("late") == trained("whole", since=5) and warned("`skip_steps={4: 3}` comes too late")
    fit("first", shuffled(), {4: 3})
    fit("without", shuffled(), resume="first/4.ckpt")
    assert trained("without") == trained("whole", since=4)


@pytest.mark.slow
def test_a_resume_on_other_ranks_skips_the_same_samples():
    fit("run", DataLoader(Ids(48), 2), {2: 3}, ranks=2, max_steps=4)
    for start in (2, 3):
        fit(f"from{start}", DataLoader(Ids(48), 4), {2: 3}, resume=f"run/{start}.ckpt", max_epochs=1)
        assert seen(f"from{start}") == list(range(4 * (start + 3), 48))
    assert_once(seen("run"), [*range(8), *range(20, 28)])


class Signals(SizedStream):
    def __iter__(self):
        for i in self.ids:
            if i == 20 and not os.path.exists("sent"):
                open("sent", "w").close()
                os.kill(os.getpid(), signal.SIGTERM)
            yield i


class SavesOnException(pl.Callback):
    def on_exception(self, trainer, *_):
        trainer.save_checkpoint("stopped.ckpt")


def test_a_job_that_is_stopped_inside_a_skip_goes_on_with_the_rest_of_it():
    settings = {"max_epochs": 1, "accumulate_grad_batches": 2}
    with pytest.raises(SystemExit):
        fit("run", DataLoader(Signals(80), 2), {2: 15}, callbacks=[SavesOnException()], **settings)
    (done,) = torch.load("stopped.ckpt", weights_only=False)["loops"]["lightning_data"]["steps"]["skips"]
    fit("run", DataLoader(Signals(80), 2), {2: 15}, resume="stopped.ckpt", **settings)
    assert 0 < done[1] < 15 and seen("run") == [*range(8), *range(68, 80)]


def validations(tag):
    return [event["step"] for event in notes(tag, stage="val")]


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"val_check_interval": 3, "max_epochs": 1}, [3]),
        ({"val_check_interval": 4, "check_val_every_n_epoch": None, "max_epochs": 2}, [3, 5, 9, 13]),
        ({"val_check_interval": 1.0, "accumulate_grad_batches": 2}, [3, 3 + 5]),
        ({"check_val_every_n_epoch": 2, "accumulate_grad_batches": 5, "max_epochs": 6}, [3, 5]),
    ],
)
def test_the_validations_that_fell_due_run_once_after_the_next_step(settings, steps):
    fit("run", shuffled(), {2: 7}, val=DataLoader(Ids(1)), **settings)
    assert validations("run") == steps
    fit("resumed", shuffled(), {2: 7}, val=DataLoader(Ids(1)), resume="run/3.ckpt", **settings)
    assert validations("resumed") == [step for step in steps if step >= 3]


class Scheduled(Numbered):
    def configure_optimizers(self):
        optimizer, kinds = super().configure_optimizers(), torch.optim.lr_scheduler
        by = [{"scheduler": kinds.StepLR(optimizer, 9), "interval": each} for each in ("step", "epoch")]
        return [optimizer], [*by, {"scheduler": kinds.ReduceLROnPlateau(optimizer), "monitor": "score"}]

    def validation_step(self, batch, batch_idx):
        self.log("score", 1.0)

    def on_train_epoch_end(self):
        note("ends", ids=[self.current_epoch])


def test_schedulers_and_monitors_see_only_what_ran():
    watchers = [EarlyStopping("score", patience=9), ModelCheckpoint("best", monitor="score")]
    run = fit("run", shuffled(), {4: 18}, val=DataLoader(Ids(1)), model=Scheduled, callbacks=watchers)
    assert run.global_step == 12 and seen("ends") == [0, 2]
    assert [config.scheduler.last_epoch for config in run.lr_scheduler_configs] == [12, 2, 1]


def test_a_second_fit_finishes_a_skip_and_the_tuner_uses_up_none():
    model, run = Numbered(), trainer(1, options={"skip_steps": {0: 1, 7: 4}}, limit_val_batches=0)
    model.lr = 0.1
    Tuner(run).lr_find(model, DataLoader(Ids(20), 2), num_training=8, early_stop_threshold=None)
    model.tag = "real"
    for run.fit_loop.max_epochs in (1, 2):
        run.fit(model, DataLoader(Ids(20), 2))
    assert seen("real") == [*range(2, 16), *range(4, 20)]


@pytest.mark.slow
@pytest.mark.parametrize("data", [lambda: DataLoader(shard(Stream(42)), 2, num_workers=2), lambda: shuffled(41)])
def test_several_ranks_skip_together(data):
    settings = {"ranks": 2, "accumulate_grad_batches": 2, "val": DataLoader(Ids(2))}
    fit("whole", data(), **settings)
    fit("skips", data(), {2: 10}, **settings)
    fit("resumed", data(), {2: 10}, resume="skips/2.ckpt", **settings)
    assert trained("skips") == trained("whole", {2: 10}) and trained("resumed") == trained("skips", since=2)


def test_it_is_refused_where_the_steps_are_not_ours_to_count():
    model = Numbered()
    model.automatic_optimization = False
    with pytest.raises(ValueError, match="manual optimization"):
        trainer(1, options={"skip_steps": {1: 1}}).fit(model, shuffled())
    with pytest.raises(ValueError, match="with `continue`"):
        DataConnector(DataOptions(skip_steps={1: 1})).prepare_dataloader(shuffled())


@pytest.mark.parametrize("skips", [[1200], {1: -1}, {-1: 1}, {1: 2.5}, {"a": 1}, {1: True}, None])
def test_it_takes_whole_numbers(skips):
    with pytest.raises(ValueError, match="1200: 300"):
        DataOptions(skip_steps=skips)
    assert {DataOptions(skip_steps={"12": 3})} == {DataOptions(skip_steps={12: 3})}
