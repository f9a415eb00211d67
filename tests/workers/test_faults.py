"""A fault costs no data, says where it happened, and leaves nothing behind."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
import weakref
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import pytorch_lightning as pl
from torch.utils.data import DataLoader, Subset

from lightning_data import DataConnector, shard
from lightning_data.ranks.polling import poll
from tests.kit import Augmented, Ids, Recorder, Reusable, Shuffled, Stream, notes, seen, trainer, warned


def die_once(how=signal.SIGKILL):
    if Path("fatal").exists():
        Path("fatal").unlink()
        os.kill(os.getpid(), how)


class KillsOnce(Augmented):
    def __getitem__(self, i):
        if i == 13:
            die_once()
        return super().__getitem__(i)


class KillingStream(Shuffled):
    def __iter__(self):
        for number, i in enumerate(super().__iter__()):
            if number == 24:
                die_once()
            yield i


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: DataLoader(KillsOnce(32), 2, shuffle=True, num_workers=2), {}),
        (lambda: DataLoader(KillsOnce(32), 2, num_workers=2, persistent_workers=True), {"fast_paths": False}),
        (lambda: lambda: Reusable(KillsOnce(32), batch_size=2, num_workers=1), {}),
        (lambda: DataLoader(shard(KillingStream(32)), 2, num_workers=1), {}),
    ],
    ids=["plain", "persistent", "reusable", "stream"],
)
def test_a_killed_worker_is_replaced_and_its_batches_are_the_same(make, options):
    for tag in ("calm", "run"):
        pl.seed_everything(0)
        run = trainer(1, max_epochs=2, options=options)
        run.fit(Recorder(tag), make())
        Path("fatal").touch()
    assert seen() == seen("calm")
    assert len(warned("SIGKILL")) == run.data_report()[0]["workers_replaced"] == 1


def test_a_worker_killed_during_a_step_or_between_epochs_does_not_raise_there():
    class Kills(Recorder):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx in (1, 7):
                for child in set(psutil.Process().children()) - others:
                    child.kill()
                time.sleep(0.1)

    others = set(psutil.Process().children())
    trainer(1, max_epochs=2).fit(Kills(), DataLoader(Ids(8), num_workers=1, persistent_workers=True))
    assert seen() == [*range(8)] * 2


def test_a_sample_that_always_kills_ends_the_run_naming_the_batch():
    class Poison(Ids):
        def __getitem__(self, i):
            if i == 13:
                os.kill(os.getpid(), signal.SIGKILL)
            return i

    with pytest.raises(RuntimeError, match=r"batch 6 \(indices 12, 13\), 3 times"):
        trainer(1).fit(Recorder(), DataLoader(Poison(32), 2, num_workers=2))


class DecodeError(Exception):
    def __init__(self, path, reason):
        super().__init__(f"{path}: {reason}")
        self.path = path


class Corrupt(Ids):
    def __getitem__(self, i):
        if i == 4711:
            raise DecodeError("a.jpg", "truncated")
        return i


@pytest.mark.parametrize(("workers", "threads"), [(0, 0), (1, 0), (1, 2)])
def test_a_datasets_error_keeps_its_type_and_traceback_and_gains_its_place(workers, threads):
    with pytest.raises(DecodeError, match="index 4711 of train_dataloader on rank 0") as caught:
        trainer(1, options={"threads": threads}).fit(
            Recorder(), DataLoader(Subset(Corrupt(5000), range(5000)), 1000, num_workers=workers)
        )
    assert caught.value.path == "a.jpg"
    assert 'raise DecodeError("a.jpg"' in "".join(traceback.format_exception(caught.value))


def test_a_streams_error_gains_its_place():
    class Breaks(Stream):
        def __iter__(self):
            yield from self.ids
            raise OSError("reset")

    with pytest.raises(OSError, match="after 4 items in one worker of train_dataloader"):
        trainer(1).fit(Recorder(), DataLoader(Breaks(4), 2, num_workers=1))


def test_a_long_wait_is_told_before_the_collective_times_out():
    class Stalls(Ids):
        def __getitem__(self, i):
            time.sleep(3 * (i == 3))
            return i

    strategy = pl.strategies.DDPStrategy(start_method="fork", timeout=timedelta(seconds=6))
    trainer(2, strategy).fit(Recorder(), DataLoader(Stalls(4)))
    (warning,) = warned("has waited")
    assert warning.startswith("Rank 1") and "(index 3) of train_dataloader" in warning


SCRIPT = """
import multiprocessing, os, pathlib, time, torch
from torch.utils.data import DataLoader
from lightning_data import share

if __name__ == "__main__":
    from tests.kit import Recorder, trainer

    class Waits(Recorder):
        def on_train_batch_end(self, *_):
            while not pathlib.Path("fail").exists():
                time.sleep(0.05)
            raise KeyError

    multiprocessing.set_start_method("spawn")
    data = share(lambda: torch.zeros(64, 40_000))
    trainer(1).fit(Waits(), DataLoader(data, num_workers=2, persistent_workers=True))
"""


@pytest.mark.parametrize(
    "ending",
    [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL, pytest.param(None, marks=pytest.mark.slow)],
    ids=["Ctrl-C", "SIGKILL", "exception"],
)
def test_no_worker_fork_server_or_shared_memory_is_left(ending):
    Path("script.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, "script.py"], stderr=subprocess.DEVNULL) as main:
        try:
            assert poll(lambda: bool(notes("run")), 100)
            family = psutil.Process(main.pid).children(recursive=True)
            assert len(family) >= 3
            mapped = {each.path for process in [psutil.Process(main.pid), *family] for each in process.memory_maps()}
            main.send_signal(ending) if ending else Path("fail").touch()
            assert main.wait(30) != 0
        finally:
            main.kill()
    assert poll(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family), 15)
    assert not [path for path in mapped if path.startswith("/dev/shm/") and os.path.exists(path)]


class Raises(Ids):
    def __getitem__(self, i):
        raise ValueError("This sample is bad.")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_plain_loops_loader_that_raised_is_freed_with_its_workers(workers):
    loader = DataConnector().prepare_dataloader(DataLoader(Raises(4), num_workers=workers, persistent_workers=workers))
    before, dataset = set(multiprocessing.active_children()), weakref.ref(loader.dataset)
    with pytest.raises(ValueError, match="is bad"):
        list(loader)
    del loader
    gc.collect()
    gc.collect()  # the first has run the loader's finalizer
    assert dataset() is None and set(multiprocessing.active_children()) <= before
