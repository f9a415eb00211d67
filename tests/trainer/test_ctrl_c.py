"""Ctrl+C, sent to real jobs: as a terminal does to every process, or as a notebook does to the first alone."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import pytorch_lightning as pl
import torch

from lightning_data.ranks.polling import poll
from tests.kit import free_port, note, notes, seen, trainer
from tests.trainer.test_preemption import Signalled, assert_resumes, fit, indexable, streamed

NOTICE = "Got Ctrl+C"


@pytest.fixture(autouse=True)
def default_handler():
    """A shell makes a job in the background ignore the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


class Pauses(Signalled):
    """Waits for the file `go` in the third step of a stage. In training, it has then updated its weights."""

    def __init__(self, pause_in="train"):
        super().__init__("first")
        self.pause_in = pause_in

    def pause(self, stage):
        if stage == self.pause_in and len(notes("first", stage=stage, rank=self.global_rank)) == 3:
            note("paused", pid=os.getpid())
            assert poll(Path("go").exists, 60)

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.pause("train")

    def on_validation_batch_end(self, *_):
        self.pause("val")


class Job:
    """Runs a function in a process group of its own."""

    def __init__(self, function):
        def main():
            os.setsid()
            with open("said", "a", buffering=1) as sys.stderr:
                function()

        self.process = multiprocessing.get_context("fork").Process(target=main)
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def press(self, everywhere=True, once_paused=0):
        assert poll(lambda: len(notes("paused")) >= once_paused, 100)
        (os.killpg if everywhere else os.kill)(self.process.pid, signal.SIGINT)

    def end(self):
        self.process.join(30)
        return self.process.exitcode


def says_so():
    return poll(lambda: NOTICE in Path("said").read_text(), 10)


@pytest.mark.parametrize(
    ("loaders", "stage", "everywhere", "settings"),
    [
        (indexable, "train", True, {"ranks": 1}),
        (lambda: streamed(2), "train", True, {}),
        (indexable, "train", False, {}),
        (indexable, "val", True, {}),
        pytest.param(indexable, "val", False, {"ranks": 1}, marks=pytest.mark.slow),
        pytest.param(indexable, "train", True, {"accumulate_grad_batches": 3}, marks=pytest.mark.slow),
        pytest.param(lambda: streamed(1), "train", True, {"strategy": "ddp_spawn"}, marks=pytest.mark.slow),
    ],
)
def test_the_step_is_finished_and_saved(loaders, stage, everywhere, settings):
    with Job(lambda: fit(Pauses(stage), loaders(), **settings)) as job:
        job.press(everywhere, settings.get("ranks", 2))
        assert says_so()
        Path("go").touch()
        assert job.end() == 1
    assert Path("said").read_text().count(NOTICE) == 1 and "Traceback" not in Path("said").read_text()
    assert len(seen("first", stage="val")) < 41
    assert_resumes(loaders, **{**settings, "strategy": "ddp_fork"})


SCRIPT = """
from tests.trainer.test_ctrl_c import Pauses, fit, streamed

if __name__ == "__main__":
    fit(Pauses(), streamed(1), strategy="ddp")
"""


@pytest.mark.slow
@pytest.mark.parametrize("everywhere", [True, False])
def test_so_it_is_under_ddp(everywhere):
    def script():
        os.dup2(sys.stderr.fileno(), 2)
        os.environ["TESTS_MASTER_PORT"] = free_port()
        os.execv(sys.executable, [sys.executable, "script.py"])

    Path("script.py").write_text(SCRIPT)
    with Job(script) as job:
        job.press(everywhere, 2)
        assert says_so()
        Path("go").touch()
        assert job.end() == 1
    assert_resumes(lambda: streamed(1))


def ranks_have_ended():
    return poll(lambda: not any(psutil.pid_exists(each["pid"]) for each in notes("paused")), 10)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_second_interrupts_at_once(ranks):
    with Job(lambda: fit(Pauses(), indexable(), ranks=ranks)) as job:
        job.press(once_paused=ranks)
        assert says_so()
        job.press(everywhere=False)
        assert job.end() == 1 and ranks_have_ended()
    assert Path("stopped/at.ckpt").exists() == (ranks == 1), "a launching process has only an untrained model to save"


class SavesSlowly(pl.Callback):
    def on_exception(self, trainer, module, exception):
        note("saving", kind=type(exception).__name__, sigterm=trainer.received_sigterm)
        assert poll(Path("save").exists, 60)
        trainer.save_checkpoint("own.ckpt")


class BringsItsSaver(Pauses):
    def configure_callbacks(self):
        return [SavesSlowly()]


def test_a_notebook_gets_the_trained_model_and_cannot_cut_the_save_short():
    def cell():
        run, model = trainer(), BringsItsSaver()
        try:
            run.fit(model, indexable()[0])
        finally:
            restored = signal.getsignal(signal.SIGINT) is signal.default_int_handler
            note("after", interrupted=run.interrupted, restored=restored, weight=model.weight.tolist())

    with Job(cell) as job:
        job.press(False, 2)
        assert says_so()
        Path("go").touch()
        assert poll(lambda: len(notes("saving")) == 2, 30)
        job.press(False)
        time.sleep(0.1)
        Path("save").touch()
        assert job.end() == 1
    weight = torch.load("own.ckpt")["state_dict"]["weight"].tolist()
    assert notes("after") == [{"interrupted": True, "restored": True, "weight": weight}]
    assert notes("saving") == [{"kind": "KeyboardInterrupt", "sigterm": False}] * 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_without_a_callback_that_saves_the_first_interrupts(ranks):
    periodic = pl.callbacks.ModelCheckpoint("periodic")
    with Job(lambda: trainer(ranks, callbacks=[periodic]).fit(Pauses(), indexable()[0])) as job:
        job.press(once_paused=ranks)
        assert job.end() == 1
    assert NOTICE not in Path("said").read_text()


def test_a_handler_of_the_users_stays():
    signal.signal(signal.SIGINT, lambda *_: note("handler"))
    run = fit(Signalled("first", "train", 3, "self", 0, signal.SIGINT), indexable()[:1], ranks=1)
    assert notes("handler") and not run.interrupted


class PressedLate(Signalled):
    def __init__(self, hook):
        super().__init__("first")
        setattr(self, hook, self.press)

    def press(self):
        os.kill(os.getpid(), signal.SIGINT)
        if self.trainer.world_size > 1 and self.global_rank == 0:
            os.kill(os.getppid(), signal.SIGINT)


@pytest.mark.parametrize(("ranks", "hook"), [(1, "on_train_end"), (2, "on_fit_end")])
def test_one_that_comes_after_the_last_step_still_ends_the_script(ranks, hook):
    with Job(lambda: fit(PressedLate(hook), indexable()[:1], ranks=ranks)) as job:
        assert job.end() == 1
    assert "Traceback" not in Path("said").read_text()
