"""`auto_workers` against the best count that is found by hand, and what each piece of the report's advice is worth.

Times are those of an epoch after the first. `scale` shortens the epochs, to try the code.
"""

import time

import pytorch_lightning as pl
from torch.utils.data import DataLoader

import lightning_data
from benchmarks.contenders import QUIET
from benchmarks.epochs import TimesEpochs
from benchmarks.workloads import Trivial
from lightning_data.report.cores import share_of_cores

COUNTS = (0, 2, 8, 16)
JOBS = {  # the seconds that each sample waits, and those of a step
    "storage": ([0.03] * 200, 0.005),
    "uneven": ([0.2 if i % 20 == 0 else 0.02 for i in range(200)], 0.005),
    "cheap": ([0] * 500, 0.002),
}


class Steps(TimesEpochs):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def training_step(self, batch):
        time.sleep(self.seconds)
        return super().training_step(batch)


class Loads(Trivial):
    def __init__(self, arguments, load):
        super().__init__(len(arguments))
        self.arguments, self.load = arguments, load

    def __getitem__(self, index):
        self.load(self.arguments[index])
        return index


def wait(seconds):
    if seconds:
        time.sleep(seconds)


def compute(index):
    return index + sum(range(300_000))


class Connects(Trivial):
    """Takes a while over its first sample in each worker."""

    connected = False

    def __getitem__(self, index):
        wait(0 if self.connected else 0.3)
        self.connected = True
        return index


def fit(kind, loader, step, **settings):
    """Returns the seconds of an epoch, and the Trainer."""
    trainer = kind(**{**QUIET, "max_epochs": 3, **settings})
    trainer.fit(model := Steps(step), loader)
    return model.epoch_time(), trainer


def tuning(scale=1.0):
    figures = {}
    for name, (delays, step) in JOBS.items():
        data = Loads(delays[: int(scale * len(delays))], wait)
        by_hand = [fit(pl.Trainer, DataLoader(data, shuffle=True, num_workers=count), step)[0] for count in COUNTS]
        ours, _ = fit(lightning_data.Trainer, DataLoader(data, shuffle=True), step, data={"auto_workers": True})
        figures[f"tuning: stock without workers / auto_workers, {name}"] = by_hand[0] / ours
        figures[f"tuning: stock at its best count / auto_workers, {name}"] = min(by_hand) / ours
    return figures


def advice(scale=1.0):
    """Runs a job, checks what the report advises, and runs it again with that change."""

    def gain(word, loader, changed=None, **options):
        before, trainer = fit(lightning_data.Trainer, loader, 0.005)
        if word not in (told := trainer.data_report()[0]["advice"] or "nothing"):
            raise RuntimeError(f"The report should have advised {word}, and has advised: {told}")
        return before / fit(lightning_data.Trainer, changed or loader, 0.005, data=options)[0]

    cores, size = share_of_cores(1), int(scale * 240)
    waiting = DataLoader(Loads([0.005] * size, wait), 8)
    busy, cached = (
        DataLoader(Loads(range(cores * size), load), 4 * cores, num_workers=cores)
        for load in (compute, lightning_data.cache(compute))
    )
    starting = DataLoader(Connects(size // 4), num_workers=1)
    gains = {
        "samples wait, auto_workers": gain("auto_workers", waiting, auto_workers=True),
        "samples wait, threads": gain("threads", waiting, threads=16),
        "samples compute on all cores, cache": gain("cache", busy, cached),
        "workers start slowly, static_datasets": gain("static_datasets", starting, static_datasets=True),
    }
    if cores > 1:
        alone = DataLoader(Loads(range(size), compute), 4)
        gains["samples compute beside free cores, auto_workers"] = gain("auto_workers", alone, auto_workers=True)
    return {f"advice: time before / after, {name}": ratio for name, ratio in gains.items()}
