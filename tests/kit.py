"""Tiny datasets, a model that records what it saw, and notes that cross processes."""

import json
import multiprocessing
import os
import random
import re
import socket
import subprocess
import sys
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.multiprocessing import ProcessRaisedException
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_data import DataOptions, Trainer

QUIET = {
    "accelerator": "cpu",
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def trainer(ranks=2, strategy="ddp_fork", options=None, kind=Trainer, **settings):
    os.environ.pop("MASTER_PORT", None)
    if "TESTS_MASTER_PORT" in os.environ:
        os.environ["MASTER_PORT"] = os.environ["TESTS_MASTER_PORT"]
    saves = any(isinstance(each, pl.callbacks.Checkpoint) for each in settings.get("callbacks", ()))
    settings = {**QUIET, "enable_checkpointing": saves, **settings}
    if options is not None:
        settings["data"] = DataOptions(**options)
    return kind(devices=ranks, strategy="auto" if ranks == 1 and strategy == "ddp_fork" else strategy, **settings)


def note(tag, /, **record):
    with open(f"{tag}.jsonl", "a") as file:
        file.write(json.dumps(record) + "\n")


def notes(tag, /, **match):
    path = Path(f"{tag}.jsonl")
    records = map(json.loads, path.read_text().splitlines()) if path.exists() else []
    return [record for record in records if all(record[key] == value for key, value in match.items())]


def batches(tag="run", **match):
    return [record["ids"] for record in notes(tag, **match)]


def seen(tag="run", **match):
    """Sample ids, in order within each rank."""
    return [i for batch in batches(tag, **match) for i in batch]


def assert_once(ids, wanted):
    assert Counter(ids) == Counter(wanted)


def warned(text=""):
    """Warnings of any rank of a `Recorder` that contain the text."""
    return [record["text"] for record in notes("warnings") if text in record["text"]]


def note_warnings():
    warnings.simplefilter("always")
    warnings.showwarning = lambda message, *_, **__: note("warnings", text=str(message))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def python(*arguments, timeout=100, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def start_ranks(function, ranks=2):
    """As a scheduler does: each process is one rank of `strategy="ddp"`, and none has started another."""

    def rank(number, port):
        os.environ.update(LOCAL_RANK=str(number), TESTS_MASTER_PORT=port)
        function()

    context, port = multiprocessing.get_context("fork"), free_port()
    processes = [context.Process(target=rank, args=(number, port)) for number in range(ranks)]
    for process in processes:
        process.start()
    return processes


def wait_for(processes, seconds=40):
    """Their exit codes, with None for one that hangs."""
    for process in processes:
        process.join(seconds)
    return [process.exitcode for process in processes]


def unsupervised(ranks, module, **settings):
    """Each rank catches its error and lives on, so no closed process ends the others' collectives."""

    def rank():
        try:
            trainer(ranks, "ddp", **settings).fit(Recorder(), module)
        except Exception as error:
            note("errors", rank=int(os.environ["LOCAL_RANK"]), kind=type(error).__name__, text=str(error))
        ended.wait(20)

    ended = multiprocessing.get_context("fork").Barrier(ranks)
    assert wait_for(start_ranks(rank, ranks), 25) == [0] * ranks


@contextmanager
def raises(kind, match):
    """Also where a rank raises it, which the launcher passes on as text."""
    with pytest.raises((kind, ProcessRaisedException), match=match) as caught:
        yield
    assert isinstance(caught.value, kind) or re.search(rf"\b{kind.__name__}(: |\n)", str(caught.value))


class Ids(Dataset):
    def __init__(self, n):
        self.n = n

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        return i


class Augmented(Ids):
    """The id, plus less than one drawn from all three global generators."""

    def __getitem__(self, i):
        return i + (float(torch.rand(())) + np.random.rand() + random.random()) / 3


class Stream(IterableDataset):
    """Knows nothing of ranks or workers."""

    def __init__(self, *bounds):
        self.ids = range(*bounds)

    def __iter__(self):
        return iter(self.ids)


class SizedStream(Stream):
    def __len__(self):
        return len(self.ids)


class Shuffled(Stream):
    def __iter__(self):
        return iter(random.sample(self.ids, len(self.ids)))


class Buckets:
    """A batch sampler with batches of unequal size in random order."""

    groups = [[0, 1, 2], [3], [4, 5], [6, 7, 8, 9], [10], [11, 12]]

    def __iter__(self):
        return iter(random.sample(self.groups, len(self.groups)))

    def __len__(self):
        return len(self.groups)


class Endless:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        while True:
            yield from self.batches


class Reusable(DataLoader):
    """Starts one iterator in `__init__` and draws every epoch from it."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        vars(self)["batch_sampler"] = Endless(self.batch_sampler)
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.batches)

    def __iter__(self):
        return (next(self.iterator) for _ in range(len(self)))


class Recorder(pl.LightningModule):
    """Trains one weight on sample ids, and notes every batch and warning."""

    def __init__(self, tag="run"):
        super().__init__()
        self.tag = tag
        self.weight = torch.nn.Parameter(torch.ones(1))

    def configure_callbacks(self):
        note_warnings()
        return []

    def ids(self, batch):
        return batch

    def record(self, stage, batch, **more):
        ids = self.ids(batch)
        where = {"stage": stage, "rank": self.global_rank, "epoch": self.current_epoch, "step": self.global_step}
        note(self.tag, **where, ids=ids.tolist(), **more)
        return (self.weight - ids.float().mean()).square().sum()

    def training_step(self, batch, batch_idx):
        return self.record("train", batch)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.record("test", batch, loader=dataloader_idx)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        self.record("predict", batch)
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Validating(Recorder):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.record("val", batch, loader=dataloader_idx)


def save_every(steps, folder="ckpt"):
    """Keeps `<global step>.ckpt`."""
    return pl.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=steps, save_top_k=-1, auto_insert_metric_name=False
    )
