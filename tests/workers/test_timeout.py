"""A worker that passes the loader's `timeout` is replaced."""

import multiprocessing
import os
import signal
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from tests.kit import Augmented, Recorder, raises, seen, trainer, warned


class Stalls(Augmented):
    """At one sample, so deeply that only SIGKILL ends it."""

    def __init__(self, always=False):
        super().__init__(8)
        self.always = always

    def __getitem__(self, i):
        if i == 5 and (self.always or not Path("stalled").exists()):
            Path("stalled").touch()
            os.kill(os.getpid(), signal.SIGSTOP)
        return super().__getitem__(i)


def test_the_run_goes_on_with_the_same_batches():
    for tag in ("stalled", "smooth"):
        torch.manual_seed(0)
        loader = DataLoader(Stalls(), 2, num_workers=2, timeout=1.5, persistent_workers=True)
        trainer(max_epochs=2).fit(Recorder(tag), loader)
    assert all(seen("stalled", rank=rank) == seen("smooth", rank=rank) for rank in (0, 1))
    assert warned("fetching the lost batches again")


def test_a_sample_that_always_stalls_is_named_and_leaves_no_worker_behind():
    with raises(RuntimeError, r"train_dataloader on rank 0.*indices 4, 5.*in a row"):
        trainer(1).fit(Recorder(), DataLoader(Stalls(always=True), 2, num_workers=1, timeout=1))
    assert not multiprocessing.active_children()
