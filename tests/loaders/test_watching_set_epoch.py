"""Seeing the user's calls of `set_epoch` leaves nothing in their objects, and changes nothing about them."""

import copy
import inspect
import json
import pickle
import sys
from dataclasses import dataclass
from functools import partialmethod

import cloudpickle
import pytest
import pytorch_lightning as pl
from pytorch_lightning.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from lightning_data import shard
from tests.kit import Ids, Recorder, note, notes, trainer, warned
from tests.loaders.test_users_own_calls import Rotates, Staged, StagedStream, at_epoch_start, by_epoch


def test_objects_hold_nothing_of_ours_and_a_copy_has_its_own_epoch():
    data, sampler = Staged(99), Rotates()
    own = vars(Staged)["set_epoch"]

    def look(run):
        for part in (data, sampler):
            assert "set_epoch" not in json.dumps(vars(part))
            copy.copy(part).set_epoch(99)
            pickle.loads(pickle.dumps(part.set_epoch))(98)
            assert part.epoch == run.current_epoch and list(inspect.signature(part.set_epoch).parameters) == ["epoch"]
        assert Staged.set_epoch is own and data.set_epoch == data.set_epoch and data.set_epoch.__func__ is own

    trainer(1, max_epochs=3, callbacks=at_epoch_start(look)).fit(Recorder(), DataLoader(data, sampler=sampler))
    assert by_epoch() == [[0], [1], [2]] and vars(Staged)["set_epoch"] is vars(Rotates)["set_epoch"] is own


def test_a_class_gets_its_method_back_after_a_failure_and_is_pickled_with_its_own():
    class Local(Ids):
        def set_epoch(self, epoch):
            pass

    def fail(run):
        note("pickled", ours=b"lightning_data" in cloudpickle.dumps(Local))
        raise KeyError

    before = dict(vars(Local))
    with pytest.raises(KeyError):
        trainer(1, callbacks=at_epoch_start(fail)).fit(Recorder(), lambda: DataLoader(Local(2)))
    assert vars(Local)["set_epoch"] is before["set_epoch"] and notes("pickled") == [{"ours": False}]
    assert "__init__" not in vars(Local) and inspect.isfunction(vars(Ids)["__init__"])


class Chained(Staged):
    def set_epoch(self, epoch):
        super().set_epoch(epoch)


class Partial(Staged):
    set_epoch = partialmethod(Staged.set_epoch)


class Assigned(Ids):
    def __init__(self, n):
        super().__init__(n)
        self.set_epoch = lambda epoch: vars(self).update(epoch=epoch)

    __getitem__ = Staged.__getitem__


class Forwards(Ids):
    def __init__(self, n):
        super().__init__(n)
        self.inner = Staged(n)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    __getitem__ = Staged.__getitem__


@pytest.mark.parametrize("kind", [Chained, Partial, Assigned, Forwards])
def test_the_users_call_wins_however_the_method_is_defined(kind):
    data = kind(2)
    callback = LambdaCallback(on_train_epoch_end=lambda run, _: run.current_epoch == 1 and data.set_epoch(50))
    trainer(1, max_epochs=4, callbacks=[callback]).fit(Recorder(), DataLoader(data))
    assert by_epoch(epochs=4) == [[0], [1], [50], [50]]


@pytest.mark.parametrize("reloads", [0, 1])
@pytest.mark.parametrize("make", [Staged, lambda _: StagedStream()], ids=["indexable", "sharded"])
def test_a_call_in_the_hook_that_makes_the_dataset_wins_with_no_profile_function(make, reloads):
    def loader():
        assert sys.getprofile() is None
        (data := make(2)).set_epoch(9)
        return DataLoader(data if isinstance(data, Staged) else shard(data))

    trainer(1, max_epochs=3, reload_dataloaders_every_n_epochs=reloads).fit(Recorder(), loader)
    assert by_epoch() == [[9]] * 3


def test_a_profiler_changes_no_epoch():
    class Reloads(Recorder):
        def train_dataloader(self):
            (data := Staged(2)).set_epoch(10 * self.current_epoch + 5)
            return DataLoader(data)

    profiler = pl.profilers.AdvancedProfiler(".", "profile")
    trainer(1, max_epochs=3, reload_dataloaders_every_n_epochs=1, profiler=profiler).fit(Reloads())
    assert by_epoch() == [[5], [15], [25]]


@dataclass
class Ducks:
    """No `Dataset`, and its constructor sets a first epoch."""

    def __post_init__(self):
        self.set_epoch(0)

    def __len__(self):
        return 1

    set_epoch, __getitem__ = Staged.set_epoch, Staged.__getitem__


def test_a_dataset_of_any_loaded_class_gets_its_epoch_in_a_reloading_hook():
    trainer(1, max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(Recorder(), lambda: DataLoader(Ducks()))
    assert by_epoch() == [[0], [1], [2]] and not warned("set_epoch")


def test_a_class_that_a_reloading_hook_defines_is_left_alone_with_one_warning():
    def loader():
        class New(Ids):
            set_epoch, __getitem__ = Staged.set_epoch, Staged.__getitem__

        (data := New(2)).set_epoch(9)
        return DataLoader(data, num_workers=1)

    trainer(1, max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(Recorder(), loader)
    assert by_epoch() == [[9]] * 3 and len(warned("cannot tell whether you have called")) == 1
