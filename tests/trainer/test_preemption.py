"""SIGTERM and SLURM's requeue signal, sent to real ranks."""

import ctypes
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import SLURMEnvironment
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

from lightning_data import shard
from lightning_data.ranks import requests
from lightning_data.ranks.distributed import DistributedRanks
from lightning_data.ranks.polling import poll
from tests.conformance import Noisy
from tests.kit import Augmented, Ids, Recorder, Stream, note, notes, seen, start_ranks, trainer, wait_for, warned


class Signalled(Noisy):
    """`targets` get the signal in the `count`-th step of a stage on rank `sender`."""

    def __init__(self, tag, stage=None, count=0, targets="self", sender=1, number=signal.SIGTERM):
        super().__init__(tag)
        self.plan, self.targets, self.number, self.steps = (stage, count, sender), targets, number, 0

    def on_fit_start(self):
        note("pids", tag=self.tag, pid=os.getpid(), parent=os.getppid())

    def record(self, stage, batch, **more):
        self.steps += stage == self.plan[0]
        if (stage, self.steps, self.global_rank) == self.plan:
            for process in self.processes():
                process.send_signal(self.number)
        if stage == "val" and self.tag == "first":
            time.sleep(0.03)  # or the other rank has finished
        return super().record(stage, batch, **more)

    def processes(self):
        ranks = [psutil.Process(each["pid"]) for each in notes("pids", tag=self.tag)]
        workers = [worker for rank in ranks for worker in rank.children(recursive=True)]
        launcher = [psutil.Process().parent()]
        choices = {"self": [psutil.Process()], "all": ranks, "tree": ranks + workers, "launcher": launcher}
        return choices[self.targets]

    def on_train_end(self):
        note("weights", tag=self.tag, values=self.weight.tolist())


def indexable(workers=0):
    return DataLoader(Augmented(48), 2, shuffle=True, num_workers=workers), DataLoader(Ids(41), 1)


def streamed(workers=0):
    return DataLoader(shard(Stream(48)), 2, num_workers=workers), DataLoader(shard(Stream(41)), 1)


def fit(module, loaders, ckpt_path=None, ranks=2, callbacks=(), **settings):
    pl.seed_everything(0, verbose=False)
    saver = pl.callbacks.OnExceptionCheckpoint("stopped", "at") if module.tag == "first" else pl.Callback()
    run = trainer(ranks, max_epochs=2, callbacks=[saver, *callbacks], **settings)
    run.fit(module, *loaders, ckpt_path=ckpt_path)
    return run


def assert_resumes(loaders, ckpt_path="stopped/at.ckpt", **settings):
    fit(Signalled("whole"), loaders(), **settings)
    fit(Signalled("rest"), loaders(), ckpt_path, **settings)
    for rank in range(settings.get("ranks", 2)):
        first, rest, whole = (seen(tag, stage="train", rank=rank) for tag in ("first", "rest", "whole"))
        assert first and rest and first + rest == whole
    assert notes("weights", tag="rest")[0]["values"] == notes("weights", tag="whole")[0]["values"]
    assert not warned("This checkpoint")


@pytest.mark.parametrize(
    ("loaders", "plan", "settings"),
    [
        (indexable, ("train", 3), {}),
        (indexable, ("train", 3, "self", 0), {"ranks": 1}),
        (indexable, ("train", 5, "all", 0), {"accumulate_grad_batches": 4}),
        (indexable, ("train", 12), {}),  # the epoch's last
        (indexable, ("train", 12), {"limit_val_batches": 0}),
        (indexable, ("val", 2), {}),
        (indexable, ("val", 2, "all"), {"val_check_interval": 5, "options": {"exact_evaluation": False}}),
        (lambda: indexable(2), ("train", 2, "tree"), {}),
        (lambda: streamed(2), ("train", 2, "tree"), {}),
        (streamed, ("val", 2), {}),
    ],
)
def test_sigterm_ends_all_ranks_and_the_launcher_with_an_exact_checkpoint(loaders, plan, settings):
    with pytest.raises(SIGTERMException):
        fit(Signalled("first", *plan), loaders(), **settings)
    assert len(seen("first", stage="val")) < 41 or plan[0] == "train", "the validation was not cut short"
    assert_resumes(loaders, **settings)


@pytest.mark.parametrize("strategy", ["ddp_fork", pytest.param("ddp_spawn", marks=pytest.mark.slow)])
def test_sigterm_to_the_launcher_reaches_its_ranks(strategy):
    with pytest.raises(SIGTERMException):
        fit(Signalled("first", "train", 2, "launcher"), indexable(), strategy=strategy)
    assert_resumes(indexable)


def test_ranks_that_run_in_a_thread_as_on_xla_do_not_inherit_the_launchers_handler(monkeypatch):
    class Looks(Recorder):
        def on_train_start(self):
            note("handler", same=signal.getsignal(signal.SIGTERM) == before)

    def start_in_threads(rank, **options):
        return start(lambda *args: ThreadPoolExecutor().submit(rank, *args).result(), **options)

    before, start = signal.getsignal(signal.SIGTERM), torch.multiprocessing.start_processes
    monkeypatch.setattr(torch.multiprocessing, "start_processes", start_in_threads)
    trainer().fit(Looks(), DataLoader(Ids(4)))
    assert notes("handler") == [{"same": True}] * 2 and sorted(seen()) == [0, 1, 2, 3]


class SignalsLate(Recorder):
    def on_train_end(self):
        os.kill(os.getppid(), signal.SIGTERM)


def test_a_launcher_that_is_signalled_after_the_last_step_does_not_go_on():
    with pytest.raises(SIGTERMException):
        trainer().fit(SignalsLate(), DataLoader(Ids(4)))


@pytest.mark.skipif(pl.__version__ < "2.5.3", reason="`save_on_exception` came with Lightning 2.5.3")
def test_model_checkpoint_saves_on_sigterm_in_ranks_that_a_scheduler_started():
    def rank():
        saver = pl.callbacks.ModelCheckpoint("saved", "at", save_on_exception=True)
        fit(Signalled("first", "train", 3), indexable(), strategy="ddp", callbacks=[saver])

    assert wait_for(start_ranks(rank)) == [0, 0]
    assert_resumes(indexable, "saved/at.ckpt")


class Averaged(Signalled):
    def on_validation_start(self):
        self.weight.data += 100

    def on_validation_end(self):
        self.weight.data -= 100


def test_a_validation_that_has_swapped_the_weights_is_finished_first():
    with pytest.raises(SIGTERMException):
        fit(Averaged("first", "val", 2), indexable())
    assert len(seen("first", stage="val")) == 41
    assert torch.load("stopped/at.ckpt")["state_dict"]["weight"].max() < 50


class Merges(Signalled):
    """As an adapter that is merged into frozen weights for validation."""

    def __init__(self, part, *plan):
        super().__init__(*plan)
        self.layers = torch.nn.Sequential(*(torch.nn.BatchNorm1d(50_000) for _ in range(10))).requires_grad_(False)
        self.part = part

    def on_validation_start(self):
        getattr(self.layers[3], self.part).data[4321] += 100

    def on_validation_end(self):
        getattr(self.layers[3], self.part).data[4321] -= 100


@pytest.mark.parametrize("part", ["bias", "running_mean"])
def test_so_is_one_that_has_changed_any_frozen_weight_or_buffer(part):
    with pytest.raises(SIGTERMException):
        fit(Merges(part, "first", "val", 2, "self", 0), indexable(), ranks=1)
    assert not torch.load("stopped/at.ckpt")["state_dict"][f"layers.3.{part}"].any()


class EndsInSetup(Signalled):
    def setup(self, stage):
        if self.global_rank:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("strategy", ["ddp_fork", pytest.param("ddp", marks=pytest.mark.slow)])
def test_a_resume_that_ends_before_it_has_begun_keeps_its_checkpoint(strategy):
    with pytest.raises(SIGTERMException):
        fit(Signalled("first", "train", 3), indexable())
    saved = Path("stopped/at.ckpt").read_bytes()

    def resume():
        fit(EndsInSetup("first"), indexable(), "stopped/at.ckpt", strategy=strategy)

    if strategy == "ddp":
        assert wait_for(start_ranks(resume)) == [1, -signal.SIGTERM]
    else:
        with pytest.raises(torch.multiprocessing.ProcessExitedException):
            resume()
    assert Path("stopped/at.ckpt").read_bytes() == saved


class SavesByItself(Signalled):
    def on_train_batch_end(self, *_):
        if self.trainer.received_sigterm:
            self.trainer.save_checkpoint("own.ckpt")


def test_hooks_see_the_signal_on_all_ranks_at_once_and_the_users_handler_runs_inside_the_step():
    def rank():
        signal.signal(signal.SIGTERM, lambda *_: note("handler", steps=len(notes("first", rank=1))))
        fit(SavesByItself("first", "train", 3), indexable(), strategy="ddp")

    assert wait_for(start_ranks(rank)) == [0, 0]
    assert notes("handler") == [{"steps": 2}]
    assert_resumes(indexable, "own.ckpt")


@pytest.mark.parametrize(("loaders", "plan"), [(streamed, ("train", 3, "all")), (indexable, ("val", 2, "self"))])
def test_a_slurm_requeue_saves_once_with_every_ranks_state(loaders, plan, tmp_path):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> requeued\n')
    Path("scontrol").chmod(0o755)

    def task():
        job = {"NTASKS": "2", "NTASKS_PER_NODE": "2", "JOB_NAME": "x", "JOB_ID": "7", "NODEID": "0"}
        job.update(PROCID=os.environ["LOCAL_RANK"], LOCALID=os.environ["LOCAL_RANK"])
        os.environ.update({f"SLURM_{name}": value for name, value in job.items()})
        os.environ["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
        fit(Signalled("whole", *plan, number=signal.SIGUSR1), loaders(), strategy="ddp")

    assert wait_for(start_ranks(task)) == [0, 0]
    assert Path("requeued").read_text() == "requeue 7\n"
    fit(Signalled("rest"), loaders(), "hpc_ckpt_1.ckpt")
    for rank in (0, 1):
        rest, whole = (seen(tag, stage="train", rank=rank) for tag in ("rest", "whole"))
        assert 0 < len(rest) < len(whole) and rest == whole[-len(rest) :]
    assert notes("weights", tag="rest")[0]["values"] == notes("weights", tag="whole")[0]["values"]
    assert not warned("This checkpoint")


class Scheduled(Signalled):
    def on_train_batch_end(self, *_):
        self.weight.data *= 0.9

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


@pytest.mark.parametrize(("step", "validation"), [(3, 1), (24, 1), (24, 0)])
def test_a_requeue_saves_after_the_steps_hooks_and_schedulers(step, validation, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr("pytorch_lightning.trainer.connectors.signal_connector.call", lambda command: 0)
    settings = {"ranks": 1, "limit_val_batches": validation}
    module = Scheduled("whole", "train", step, sender=0, number=signal.SIGUSR1)
    fit(module, indexable(), plugins=SLURMEnvironment(), **settings)
    fit(Scheduled("rest"), indexable(), "hpc_ckpt_1.ckpt", **settings)
    assert len(notes("rest", stage="train")) == 48 - step
    assert notes("weights", tag="rest")[0]["values"] == notes("weights", tag="whole")[0]["values"]


class HoldsTheGil(Signalled):
    """As a compiled step whose launch queue is full, rank 0 holds the GIL until rank 1 has begun a later step."""

    def training_step(self, batch, batch_idx):
        if self.tag == "first" and self.global_rank == 1:
            Path(f"began{batch_idx}").touch()
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.tag != "first" or batch_idx != 2:
            return
        if self.global_rank == 0:
            wait = b"touch holding; timeout 20 sh -c 'until [ -e began3 ]; do sleep 0.02; done'"
            note("released", status=ctypes.PyDLL(None).system(wait))
        else:
            assert poll(Path("holding").exists, 20)
            signal.raise_signal(signal.SIGTERM)


def test_a_signalled_rank_goes_on_while_another_cannot_answer(monkeypatch):
    monkeypatch.setattr(requests, "_PATIENCE", 0.1)
    with pytest.raises(SIGTERMException):
        fit(HoldsTheGil("first"), indexable())
    assert notes("released") == [{"status": 0}]
    assert_resumes(indexable)


class Fails(Signalled):
    def on_train_batch_end(self, *_):
        if self.global_rank and self.global_step == 2:
            raise KeyError("its own fault")
        if self.global_step == 2:
            time.sleep(1)
            signal.raise_signal(signal.SIGTERM)  # as torchrun does to the other ranks


def test_a_signalled_rank_does_not_wait_for_one_that_has_failed():
    assert wait_for(start_ranks(lambda: trainer(2, "ddp").fit(Fails("first"), indexable()[0]))) == [1, 1]


def test_steps_of_indexable_data_take_no_collective_but_ddps_own(monkeypatch):
    def counted(name, function):
        return lambda *args, **kwargs: (note("calls", name=name), function(*args, **kwargs))[1]

    for name in ("gather", "broadcast", "all_reduce_max"):
        monkeypatch.setattr(DistributedRanks, name, counted(name, getattr(DistributedRanks, name)))
    monkeypatch.setattr(torch.distributed, "broadcast", counted("torch", torch.distributed.broadcast))
    counts = []
    for size in (8, 80):
        trainer().fit(Recorder(), DataLoader(Ids(size)))
        counts.append(len(notes("calls")) - sum(counts))
    assert counts[0] == counts[1] > 0
