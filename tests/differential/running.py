"""Runs a program, and returns its trace: a list of events from every rank."""

import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning import callbacks
from pytorch_lightning.utilities import rank_zero_only

from lightning_data import Trainer
from tests.differential.arguments import build, is_time
from tests.differential.data import Data, EpochSamples, members
from tests.differential.model import Model, ModelWithLoaders
from tests.kit import note, notes, trainer


class Peeks(pl.Callback):
    def on_fit_start(self, trainer, model):
        next(iter(model.own_loader()))


class SetsDatasetEpochs(pl.Callback):
    """Does on stock what our Trainer does by itself."""

    def on_train_epoch_start(self, trainer, model):
        for loader in members(trainer.train_dataloader):
            if isinstance(loader.dataset, EpochSamples):
                loader.dataset.set_epoch(trainer.current_epoch)


class Hooks(pl.Callback):
    """Records hooks and counters. Overriding `on_fit_start` would change when loaders are built."""

    def __init__(self, record):
        def counters(trainer, hook):
            names = ["num_training_batches", "num_val_batches", "is_last_batch", "accumulate_grad_batches"]
            names += ["num_sanity_val_batches", "num_test_batches", "num_predict_batches"]
            record("hook", name=hook, **{name: getattr(trainer, name) for name in names})

        stages = "on_train", "on_validation", "on_sanity", "on_test", "on_predict"
        for hook in vars(pl.Callback):
            if hook.startswith((*stages, "on_before", "on_after", "on_fit_end")):
                setattr(self, hook, lambda trainer, *_, hook=hook, **__: counters(trainer, hook))


class Logger(pl.loggers.Logger):
    name, version = "trace", 0

    def __init__(self, record):
        super().__init__()
        self.record = record

    @rank_zero_only
    def log_metrics(self, metrics, step=None):
        for name in sorted(metrics.keys() - {"epoch", "data_wait_share"}):
            self.record("log", name=name, at=step, value=float(metrics[name]))

    def log_hyperparams(self, params):
        pass


class Saves(pl.plugins.TorchCheckpointIO):
    def __init__(self, record):
        super().__init__()
        self.record = record

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        if Path(path).name != ".temp.ckpt":  # in which ranks hand their weights to the launching process
            self.record("save", file=Path(path).name)
        super().save_checkpoint(checkpoint, path, storage_options)


def callback(name, folder, program):
    # Stock's `EarlyStopping` crashes on a `val_check_interval` that is a time, unless it is told when to check.
    checks = {"check_on_train_epoch_end": False} if is_time(program.flags.get("val_check_interval")) else {}

    def saver(**when):
        return callbacks.ModelCheckpoint(folder, name.split()[1] + "-{epoch}-{step}", save_top_k=-1, **when)

    return {
        "save steps": lambda: saver(every_n_train_steps=1),
        "save epochs": lambda: saver(save_on_train_epoch_end=True, monitor="step"),  # savers need distinct keys
        "save validations": lambda: saver(save_on_train_epoch_end=False),
        "stop early": lambda: callbacks.EarlyStopping("val_score", patience=2, strict=False, **checks),
        "average weights": lambda: callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, device=None),
        "schedule accumulation": lambda: callbacks.GradientAccumulationScheduler({0: 2, 1: 1, 2: 3}),
        "monitor lr": callbacks.LearningRateMonitor,
    }[name]()


@contextmanager
def clock_of_steps(run):
    """Shows the loops and `max_time` one minute for each optimizer step. Time-outs keep the real clock."""
    clock = SimpleNamespace(**{**vars(time), "monotonic": lambda: 60.0 * run.global_step})
    readers = "pytorch_lightning.loops.", "pytorch_lightning.callbacks.timer", "lightning_data.trainer.loops."
    with pytest.MonkeyPatch.context() as patch:
        for name, module in sys.modules.copy().items():
            if name.startswith(readers) and vars(module).get("time") is time:
                patch.setattr(module, "time", clock)
        yield


def make_trainer(program, tag, ranks, kind, record):
    used = [Hooks(record), *(callback(name, tag, program) for name in program.callbacks)]
    if "peeks when fit starts" in program.habits:
        used.append(Peeks())
    if kind is pl.Trainer:
        used.append(SetsDatasetEpochs())
    flags = {"logger": Logger(record)} | {name: build(value) for name, value in program.flags.items()}
    return trainer(ranks, kind=kind, callbacks=used, plugins=[Saves(record)], **flags)


def run_program(program, tag, ranks, kind, ckpt_path):
    def record(event, **more):
        if event != "hook" or program.comparison == "stock":
            note(tag, event=event, rank=run.global_rank, epoch=run.current_epoch, step=run.global_step, **more)

    run = make_trainer(program, tag, ranks, kind, record)
    data = Data(program, ranks, record)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = (ModelWithLoaders if program.source == "hooks" else Model)(program, data, record)
    if program.comparison == "resume" and program.flags.get("precision") in (64, "64-true"):
        model.double()  # Lightning loads a checkpoint before it converts the model, which would round the weights
    with clock_of_steps(run):
        run.fit(model, **data.arguments_of("fit"), ckpt_path=ckpt_path)
    for call in program.calls:
        if program.comparison == "ranks":  # a Trainer that forks its ranks does not learn their counters
            run = make_trainer(program, tag, ranks, kind, record)
        # A resumed run began with another seed. That of the first `fit` could repeat its draws in a second, by chance.
        pl.seed_everything(program.seed + 2, verbose=False)
        returned = getattr(run, call)(model, **data.arguments_of(call))
        if program.comparison == "stock":
            record("returned", call=call, returned=returned)


def trace(program, tag, ranks=1, kind=Trainer, ckpt_path=None):
    """Checkpoints go to the folder `tag`. A resumed run has another seed: the checkpoint must hold all it needs."""
    pl.seed_everything(program.seed + bool(ckpt_path), verbose=False)
    try:
        for _ in range(2 if "fits again" in program.habits else 1):
            run_program(program, tag, ranks, kind, ckpt_path)
    finally:
        torch.use_deterministic_algorithms(False)  # the Trainer sets this for the whole process
    return notes(tag)
