"""`install` reaches the Trainers that libraries build and subclass."""

import copy
import inspect
import logging
import multiprocessing
import pickle
import signal
import sys
import time
from functools import wraps
from pathlib import Path

import lightning
import pytest
import pytorch_lightning as pl
import torch
from lightning_utilities.core import rank_zero
from pytorch_lightning import Trainer as ImportedEarlier
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loops import _TrainingEpochLoop
from torch.utils.data import DataLoader

import lightning_data.lightning
from lightning_data import DataOptions, Trainer, install
from tests.kit import QUIET, Ids, Recorder, assert_once, notes, python, seen, trainer, wait_for
from tests.trainer.test_preemption import Signalled, indexable
from tests.trainer.test_trainer import Unified


class LibrarysLoop(_TrainingEpochLoop): ...


class Librarys(pl.Trainer):
    """Has arguments, attributes, a loop and a `fit` of its own."""

    def __init__(self, data: str = "table", **kwargs):
        self.data = data
        super().__init__(**kwargs)
        self._adapter = self._hooks = self._loaders = self._rows = self._call = "the library's"
        self.fit_loop.epoch_loop = LibrarysLoop(self, max_steps=self.max_steps)

    def fit(self, model, rows):
        super().fit(model, DataLoader(Ids(rows), 2))
        return self.data, self._adapter, self._hooks, self._loaders, self._rows, self._call


class NamesItsBase(pl.Trainer):
    def __init__(self, **kwargs):
        pl.Trainer.__init__(self, **kwargs)

    def test(self, *args, **kwargs):
        return pl.Trainer.test(self, *args, **kwargs)


def options(run):
    return run.data_connector.options


@pytest.mark.parametrize("kind", [ImportedEarlier, Librarys, NamesItsBase])
def test_a_trainer_built_in_the_block_stays_ours_and_later_ones_are_stock(kind):
    init = pl.Trainer.__init__
    with install():
        inside = trainer(kind=kind)
    inside.test(Recorder("inside"), DataLoader(Ids(7), 2), verbose=False)
    trainer(kind=kind).test(Recorder("after"), DataLoader(Ids(7), 2), verbose=False)
    assert_once(seen("inside"), range(7))
    assert len(seen("after")) == 8 and pl.Trainer.__init__ is init
    assert isinstance(inside, kind) and isinstance(inside, Trainer) and type(inside).__name__ == kind.__name__


def test_a_subclass_keeps_its_arguments_attributes_and_fit():
    with install():
        run = trainer(kind=Librarys, data="images")
    assert run.fit(Recorder(), 8) == ("images", *["the library's"] * 5)
    assert_once(seen(), range(8))
    assert run.data_report()[0]["samples"] == 8


def test_it_reaches_the_lightning_package():
    with install():
        run = trainer(kind=lightning.Trainer)
    run.validate(Unified(), DataLoader(Ids(5), 2), verbose=False)
    assert isinstance(run, lightning_data.lightning.Trainer) and run.callback_metrics["mean"] == 2


def test_the_latest_options_hold_unless_a_trainer_has_its_own():
    outer, inner = DataOptions(threads=1), DataOptions(threads=2)
    with install(outer):
        with install(inner), install():
            assert [options(trainer(1, kind=kind)) for kind in (pl.Trainer, Librarys, Trainer)] == [inner] * 3
            assert options(trainer(1, data=DataOptions())) == DataOptions()
        assert options(trainer(1, kind=pl.Trainer)) == outer
    assert options(trainer(1)) == DataOptions()


def test_blocks_may_end_in_any_order_and_be_entered_again():
    first, second = install(), install(DataOptions(threads=2))
    with second:
        with first:
            pass
        assert options(trainer(1, kind=pl.Trainer)).threads == 2
    assert type(trainer(1, kind=pl.Trainer)) is pl.Trainer
    with first:
        assert type(trainer(1, kind=pl.Trainer)) is Trainer


def test_what_is_not_options_is_refused_and_installs_nothing():
    with pytest.raises(TypeError, match=r"install\(DataOptions"):
        install(DataLoader([1]))
    assert type(trainer(1, kind=pl.Trainer)) is pl.Trainer


def test_another_tools_wrapper_outlives_the_block(monkeypatch):
    monkeypatch.setattr(pl.Trainer, "__init__", pl.Trainer.__init__)  # puts the original back afterwards
    built = []
    with install():
        init = pl.Trainer.__init__
        pl.Trainer.__init__ = wraps(init)(lambda self, **kwargs: built.append(init(self, **kwargs)))
    assert type(trainer(1, kind=pl.Trainer)) is pl.Trainer
    with install():
        assert isinstance(trainer(1, kind=Librarys), Trainer) and len(built) == 2


def test_a_registry_of_subclasses_gets_no_new_entry():
    registry = {}

    class Registered(pl.Trainer):
        def __init_subclass__(cls, *, name):
            registry[name] = cls

    class Named(Registered, name="named"): ...

    with install():
        assert isinstance(trainer(1, kind=Named), Trainer) and registry == {"named": Named}


def test_signatures_and_defaults_from_the_environment_are_unchanged(monkeypatch):
    monkeypatch.setenv("PL_TRAINER_MAX_STEPS", "7")
    before = [inspect.signature(each) for each in (pl.Trainer, pl.Trainer.__init__, Librarys)]
    with install():
        run = trainer(1, kind=Librarys)
        assert [inspect.signature(each) for each in (pl.Trainer, pl.Trainer.__init__, type(run))] == before
        assert trainer(1, kind=pl.Trainer).max_steps == 7


@pytest.mark.parametrize("kind", [pl.Trainer, Librarys, Trainer])
def test_the_cli_builds_ours(kind):
    with install(DataOptions(threads=2)):
        arguments = ["--trainer.max_steps=2"]
        cli = LightningCLI(Recorder, trainer_class=kind, trainer_defaults=QUIET, args=arguments, run=False)
    assert isinstance(cli.trainer, kind) and isinstance(cli.trainer, Trainer) and cli.trainer.max_steps == 2
    assert options(cli.trainer).threads == (0 if kind is Trainer else 2)  # the CLI passes every argument that it knows


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))], ids=["copy", "pickle"])
def test_a_trainer_that_has_run_can_be_copied(clone):
    with install(DataOptions(threads=2)):
        run = trainer(1, kind=Librarys)
    run.fit(Recorder("first"), 4)
    twin = clone(run)
    twin.test(Recorder(), DataLoader(Ids(3)), verbose=False)
    assert type(twin) is type(run) and options(twin).threads == 2
    assert [[row["samples"] for row in each.data_report()] for each in (run, twin)] == [[4], [4, 3]]


class CallsByName(pl.Trainer):
    def fit(self, *args):
        return pl.Trainer.fit(self, *args)


def test_sigterm_saves_and_ends_a_launcher_whose_subclass_calls_fit_by_name():
    def launcher():
        with install():
            run = trainer(kind=CallsByName, callbacks=[pl.callbacks.OnExceptionCheckpoint("stopped", "at")])
        run.fit(Signalled("first", "train", 2), indexable()[0])
        time.sleep(30)

    (process := multiprocessing.get_context("fork").Process(target=launcher)).start()
    assert wait_for([process]) == [-signal.SIGTERM]
    assert torch.load("stopped/at.ckpt")["global_step"] >= 2


def test_messages_follow_the_log_level_of_the_package_in_use(monkeypatch, caplog):
    monkeypatch.setattr(rank_zero, "log", logging.getLogger("lightning.pytorch.utilities.rank_zero"))
    with caplog.at_level(logging.ERROR, "pytorch_lightning"), install():
        trainer(1, kind=pl.Trainer)
        assert not rank_zero.log.isEnabledFor(logging.INFO)


SCRIPT = """
import sys
import lightning_data

assert not {"pytorch_lightning", "lightning"} & set(sys.modules)
if __name__ == "__main__":  # which spawned ranks leave out
    lightning_data.install()
    lightning_data.install()

import pytorch_lightning as pl
from torch.utils.data import DataLoader
from tests.kit import QUIET, Ids, Recorder, note

class Librarys(pl.Trainer):
    def test(self, rows):
        super().test(Recorder(), DataLoader(Ids(rows), 2))

if __name__ == "__main__":
    run = Librarys(devices=2, strategy=sys.argv[1], **QUIET)
    run.test(7)
    note("report", samples=run.data_report()[0]["samples"])
"""


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp"])
@pytest.mark.slow
def test_it_reaches_new_processes(strategy):
    Path("script.py").write_text(SCRIPT)
    python("script.py", strategy)
    assert_once(seen(), range(7))
    assert {record["samples"] for record in notes("report")} == {7}


@pytest.mark.parametrize("absent", [True, False], ids=["absent", "broken"])
def test_one_package_is_enough(absent, monkeypatch):
    Path("lightning.py").write_text("raise RuntimeError('made for another torch')")
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "lightning.pytorch")
    monkeypatch.setitem(sys.modules, "lightning", None)
    if not absent:
        del sys.modules["lightning"]
    with install():
        assert type(trainer(1, kind=pl.Trainer)) is Trainer
        assert type(trainer(1, kind=lightning.Trainer)) is lightning.Trainer
