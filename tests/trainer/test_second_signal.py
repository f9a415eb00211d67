"""Passing SIGTERM on to other ranks, and when another one ends a rank at once."""

import ctypes
import os
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies.launchers import _SubprocessScriptLauncher
from torch.utils.data import DataLoader

from lightning_data.ranks.polling import poll
from lightning_data.trainer import second_signal
from tests.kit import Ids, Recorder, note, notes, start_ranks, trainer, wait_for
from tests.trainer.test_preemption import Signalled, indexable


class Stuck(Recorder):
    def training_step(self, batch, batch_idx):
        note("stuck")
        if self.global_rank:
            time.sleep(100)
        torch.distributed.barrier()


def test_a_second_sigterm_ends_a_rank_that_is_stuck_in_a_collective(monkeypatch):
    monkeypatch.setattr(second_signal, "_GAP", 0.5)

    def rank():
        run = trainer(2, "ddp")
        if os.environ["LOCAL_RANK"] == "0":  # stands for a rank that it has started, and that is stuck too
            deaf = partial(signal.signal, signal.SIGTERM, signal.SIG_IGN)
            run.strategy._launcher = _SubprocessScriptLauncher(run.strategy.cluster_environment, 2, 1)
            run.strategy.launcher.procs = [child := subprocess.Popen(["sleep", "60"], preexec_fn=deaf)]
            note("child", pid=child.pid)
        run.fit(Stuck(), DataLoader(Ids(8)))

    ranks = start_ranks(rank)
    while len(notes("stuck")) < 2:
        time.sleep(0.05)
    ranks[0].terminate()
    ranks[0].join(0.7)
    assert ranks[0].is_alive()
    child = psutil.Process(notes("child")[0]["pid"])
    ranks[0].terminate()
    assert wait_for(ranks[:1]) == [128 + signal.SIGTERM]
    assert psutil.wait_procs([child], 5)[0] or child.status() == psutil.STATUS_ZOMBIE


class Busy(Signalled):
    """Rank 0 stays in one call of C, where no handler runs, until the file `go` exists."""

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2 and self.global_rank == 0:
            ctypes.CDLL(None).system(b"touch busy; timeout 30 sh -c 'until [ -e go ]; do sleep 0.02; done'")


def test_rank_0_passes_sigterm_on_while_it_is_busy():
    """Later, a rank that got the scheduler's signal too would take it for a second."""

    def rank():
        run = trainer(2, "ddp")
        if os.environ["LOCAL_RANK"] == "0":
            script = "trap 'echo got >> passed' TERM; touch ready; for i in $(seq 200); do sleep 0.02; done"
            run.strategy._launcher = _SubprocessScriptLauncher(run.strategy.cluster_environment, 2, 1)
            run.strategy.launcher.procs = [subprocess.Popen(["sh", "-c", script])]
        run.fit(Busy("first"), indexable()[0])

    ranks = start_ranks(rank)
    assert poll(lambda: Path("busy").exists() and Path("ready").exists(), 30)
    ranks[0].terminate()
    passed = poll(Path("passed").exists, 10)
    Path("go").touch()
    assert passed and wait_for(ranks) == [0, 0] and Path("passed").read_text() == "got\n"


class GetsItLate(Signalled):
    """Rank 0 gets SIGTERM while it holds the GIL, as in a long compiled step."""

    def __init__(self, after_another):
        super().__init__("first")
        self.after_another = after_another

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2 and self.global_rank == 0:
            if self.after_another:
                signal.raise_signal(signal.SIGTERM)
                assert poll(lambda: notes("passed"), 10)
            ctypes.PyDLL(None).system(f"kill {os.getpid()}; sleep 1.5".encode())
            time.sleep(0.2)


@pytest.mark.parametrize("after_another", [False, True])
def test_a_sigterm_that_is_read_late_counts_as_a_second_on_no_rank(after_another, monkeypatch):
    monkeypatch.setattr(second_signal, "_GAP", 1.4)
    monkeypatch.setattr(second_signal, "_LATE", 1.4)
    monkeypatch.setattr(_SubprocessScriptLauncher, "kill", lambda *_: note("passed"))

    def rank():
        run = trainer(2, "ddp", callbacks=[pl.callbacks.OnExceptionCheckpoint("stopped", "at")])
        if os.environ["LOCAL_RANK"] == "0":
            run.strategy._launcher = _SubprocessScriptLauncher(run.strategy.cluster_environment, 2, 1)
        run.fit(GetsItLate(after_another), indexable()[0])

    assert wait_for(start_ranks(rank)) == [0, 0] and Path("stopped/at.ckpt").exists()
    assert len(notes("passed")) == after_another


class TakesOver(Recorder):
    def on_train_start(self):
        signal.signal(signal.SIGTERM, lambda *_: note("handler"))
        for _ in range(2):
            signal.raise_signal(signal.SIGTERM)
            time.sleep(0.3)


def test_a_second_sigterm_ends_no_rank_whose_user_has_replaced_the_handler(monkeypatch):
    monkeypatch.setattr(second_signal, "_GAP", 0.1)
    assert wait_for(start_ranks(lambda: trainer(2, "ddp").fit(TakesOver(), DataLoader(Ids(8))))) == [0, 0]
    assert len(notes("handler")) == 4
