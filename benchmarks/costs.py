"""Our bookkeeping on large models and datasets, and what two pieces of plumbing are worth."""

import time
from unittest import mock

import psutil
import pytorch_lightning as pl
import torch
import torchmetrics
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

import lightning_data
from benchmarks.contenders import QUIET, timed_fit
from benchmarks.workloads import Idle, Trivial


class Numbers(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


def with_buffers():
    model = Idle()
    for number in range(2200):
        model.register_buffer(f"buffer{number}", torch.ones(2**16 if number < 200 else 64))
    return model


def with_metrics():
    model = Idle()
    model.metrics = torch.nn.ModuleList(torchmetrics.MeanMetric() for _ in range(100))
    return model


JOBS = {  # the model, and the loader given what splits a stream
    "2,200 buffers": (with_buffers, lambda _: DataLoader(Trivial(300))),
    "100 metrics": (with_metrics, lambda _: DataLoader(Trivial(500))),
    "a Subset of 10^7": (Idle, lambda _: DataLoader(Subset(Trivial(10**9), range(10**7)), 32)),
    "10^5 parts": (Idle, lambda _: DataLoader(ConcatDataset(Subset(range(9), [1, 2]) for _ in range(10**5)), 32)),
    "shard on integers": (Idle, lambda split: DataLoader(split(Numbers(10**5)), 256)),
}


def costs():
    def cpu_time(kind, model, loader):
        trainer, started = kind(**QUIET, max_steps=500), time.process_time()
        trainer.fit(model, loader)
        return time.process_time() - started

    return {
        f"costs: CPU time, ours / stock, {name}": cpu_time(
            lightning_data.Trainer, model(), loader(lightning_data.shard)
        )
        / cpu_time(pl.Trainer, model(), loader(lambda stream: stream))
        for name, (model, loader) in JOBS.items()
    }


class KeepsLabels(pl.LightningModule):
    def on_validation_start(self):
        self.labels, self.before = [], psutil.virtual_memory().shared

    def validation_step(self, batch):
        self.labels.append(batch[1])

    def on_validation_end(self):
        self.held = (psutil.virtual_memory().shared - self.before) / sum(each.nbytes for each in self.labels)


def kept():
    loader = DataLoader(Trivial(100), num_workers=1, collate_fn=lambda _: (torch.ones(2**21), torch.ones(2**15)))
    lightning_data.Trainer(**QUIET).validate(model := KeepsLabels(), loader, verbose=False)
    return {"kept: shared memory / size of the labels that are kept of 8 MiB batches": model.held}


def plumbing():
    def slowdown(name, replacement, loader, **settings):
        with mock.patch(name, replacement):
            without = timed_fit(lightning_data.Trainer, Idle(), loader, **settings)
        return without / timed_fit(lightning_data.Trainer, Idle(), loader, **settings)

    stream = DataLoader(lightning_data.shard(Numbers(4000)))
    return {
        "plumbing: time without local sockets / with": slowdown(
            "lightning_data.ranks.topology.connect_locally", lambda *_: None, stream, devices=2, strategy="ddp_fork"
        ),
        "plumbing: time without direct queues / with": slowdown(
            "lightning_data.workers.processes.starting.direct_queue",
            lambda context, _: context.Queue(),
            DataLoader(Trivial(4000), num_workers=2),
        ),
    }
