"""Costs that must not grow: with the dataset, the position, the epoch, or the number of readers."""

import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path
from statistics import mean, median

import psutil
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset

import lightning_data
from benchmarks.contenders import QUIET, timed_fit
from benchmarks.costs import Numbers
from benchmarks.epochs import TimesEpochs
from benchmarks.workloads import Idle, Trivial
from lightning_data.checkpoint import envelope


class Reports(Idle):
    """Leaves one number from rank 0 in a file."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.mkdtemp()

    def report(self, value):
        if self.trainer.is_global_zero:
            Path(self.folder, "value").write_text(json.dumps(value))

    def measure(self, kind, loader=None, **settings):
        timed_fit(kind, self, loader, **settings)
        path = Path(self.folder, "value")
        value = json.loads(path.read_text())
        path.unlink()
        path.parent.rmdir()
        return value


class ReportsEpochs(Reports, TimesEpochs):
    def on_train_end(self):
        self.report(self.epoch_time())


def restart():
    settings = {"devices": 2, "strategy": "ddp_spawn", "max_epochs": 3}
    stock, ours = (
        ReportsEpochs().measure(kind, DataLoader(Trivial(8), 2, num_workers=1), **settings)
        for kind in (pl.Trainer, lightning_data.Trainer)
    )
    return {"restart: stock / ours, epochs after the first": stock / ours}


def shuffled(size):
    return DataLoader(Trivial(size), 32, shuffle=True)


def _steps(size):
    seconds = timed_fit(lightning_data.Trainer, Idle(), shuffled(size), max_steps=200)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def growth():
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        small, large = pool.map(_steps, (10**5, 10**9), chunksize=1)
    return {"growth: time at 10^9 / at 10^5": large[0] / small[0], "growth: more peak memory, MB": large[1] - small[1]}


def move_checkpoint(path, steps):
    """Moves a checkpoint forward by batches of 32, instead of training for millions of steps."""
    checkpoint = torch.load(path)
    stored = envelope.unseal(checkpoint["loops"][envelope.KEY], "")
    stored.update(batch=steps, total_batches=steps)
    stored["ranks"][0]["loaders"][0]["position"].update(batches=steps, entries=32 * steps)
    checkpoint["loops"][envelope.KEY] = envelope.seal(stored)
    torch.save(checkpoint, path)


def seek():
    def resume_at(share, path):
        move_checkpoint(path, steps := int(10**9 * share) // 32)
        started = time.perf_counter()
        trainer = lightning_data.Trainer(**QUIET, max_steps=201)
        trainer.fit(Idle(), shuffled(10**9), ckpt_path=path)
        assert trainer.fit_loop.batch_idx == steps + 199
        return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as folder:
        trainer, path = lightning_data.Trainer(**QUIET, max_steps=1), Path(folder, "one.ckpt")
        trainer.fit(Idle(), shuffled(10**9))
        trainer.save_checkpoint(path)
        return {"seek: resume at 90% / at 1% of 10^9": resume_at(0.9, path) / resume_at(0.01, path)}


class TimesAgreement(Reports):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 1:
            ranks, self.times = self.trainer.data_connector._run.ranks, []
            self.agree = ranks.all_reduce_max
            ranks.all_reduce_max = self.timed

    def timed(self, values):
        started = time.perf_counter()
        result = self.agree(values)
        self.times.append(time.perf_counter() - started)
        return result

    def on_train_batch_end(self, *_):
        if self.trainer.is_last_batch:
            self.report([len(self.times), mean(self.times or [0]), median(self.times or [0])])


def agreement():
    stream, dealt = (
        TimesAgreement().measure(lightning_data.Trainer, DataLoader(data), devices=2, strategy="ddp_fork")
        for data in (lightning_data.shard(Numbers(2000)), Trivial(2000))
    )
    return {
        "agreement: ms per step, stream on 2 ranks": 1000 * stream[1],
        "agreement: calls in 1,000 dealt steps": dealt[0],
    }


class Rows(Dataset):
    def __init__(self, kind, rows):
        self.rows = (
            torch.ones(rows, 256) if kind == "tensor" else [{"id": i, "text": str(i).ljust(1000)} for i in range(rows)]
        )

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return row["id"] if isinstance(row, dict) else row


class Weighs(Reports):
    def __init__(self, kind, rows):
        super().__init__()
        self.arguments = kind, rows

    def train_dataloader(self):
        return DataLoader(
            lightning_data.share(Rows, *self.arguments), 512, True, num_workers=2, persistent_workers=True
        )

    def on_train_end(self):
        self.trainer.strategy.barrier()
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        self.report(self.all_gather(torch.tensor(sum(each.memory_full_info().pss for each in family))).sum().item())


def memory():
    def weigh(kind, rows):
        return Weighs(kind, rows).measure(lightning_data.Trainer, devices=4, strategy="ddp_fork")

    return {
        f"memory: copies of a 1 GiB {kind}": (weigh(kind, 2**20) - weigh(kind, 8)) / 2**30
        for kind in ("tensor", "list of dicts")
    }
