"""Who gets what a loader hook returns, what a copy of the model holds, and the plan that an estimate gives."""

import copy
import pickle

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader
from torchmetrics import CatMetric

from tests.kit import Ids, Recorder, Validating, assert_once, note, notes, save_every, seen, trainer, warned


class Shifted(Ids):
    def __init__(self, n, shift):
        self.n, self.shift = n, shift

    def __getitem__(self, i):
        return i + self.shift

    def set_epoch(self, epoch):
        self.epoch = epoch


class Numbers(pl.LightningDataModule):
    """The ids of its nth training loader begin at 100 n."""

    calls = 0

    def train_dataloader(self):
        self.calls += 1
        return DataLoader(Shifted(4, 100 * self.calls), 2)

    def val_dataloader(self):
        return DataLoader(Shifted(2, 0), 2)


class Plans(Recorder):
    def __init__(self, look=len, tag="run"):
        super().__init__(tag)
        self.look = look

    def configure_optimizers(self):
        self.look(self.trainer.datamodule.train_dataloader())
        return super().configure_optimizers()


class PlansAndStarts(Plans):
    def on_fit_start(self):
        pass


class Starts(pl.Callback):
    def on_fit_start(self, trainer, module):
        pass


@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_sanity_check_start", "on_train_epoch_start"])
def test_a_callback_may_spoil_the_loaders_that_it_asks_for(hook):
    def spoil(trainer, *_, **__):
        trainer.datamodule.train_dataloader().dataset.shift = trainer.datamodule.val_dataloader().dataset.shift = -9

    for tag, settings in (("ours", {}), ("stock", {"kind": pl.Trainer})):
        callback = pl.callbacks.LambdaCallback(**{hook: spoil})
        trainer(1, max_epochs=2, callbacks=[callback], num_sanity_val_steps=1, **settings).fit(
            Validating(tag), Numbers()
        )
    assert seen("ours") == seen("stock")


@pytest.mark.parametrize(
    ("model", "callbacks", "build"),
    [
        (Plans(), [], 1),
        (Plans(), [pl.callbacks.Timer(), pl.callbacks.ModelSummary(0)], 1),
        (Plans(lambda loader: next(iter(loader))), [], 2),
        (Plans(lambda loader: next(iter(CombinedLoader([loader])))), [], 2),
        (PlansAndStarts(), [], 2),
        (Plans(), [Starts()], 2),
    ],
    ids=["length", "lightnings callbacks", "peek", "wrapped peek", "the modules start", "a callbacks start"],
)
def test_a_call_in_configure_optimizers_is_the_build_unless_it_may_be_stale(model, callbacks, build):
    trainer(1, callbacks=callbacks).fit(model, data := Numbers())
    assert (seen(), data.calls) == (list(range(100 * build, 100 * build + 4)), build)


def test_a_loader_asked_for_before_the_checkpoint_was_loaded_is_not_trained_on():
    trainer(1, callbacks=[save_every(1)]).fit(Plans(tag="whole"), Numbers())
    trainer(1).fit(Plans(), Numbers(), ckpt_path="ckpt/1.ckpt")
    assert seen() == [202, 203]


def test_a_peek_on_one_rank_leaves_the_ranks_with_the_same_build():
    class Counts(Numbers):
        def train_dataloader(self):
            return DataLoader(Ids(8), 2, shuffle=True)

    model = Plans(lambda loader: torch.distributed.get_rank() or next(iter(loader)))
    trainer().fit(model, Counts())
    assert_once(seen(), range(8))


class Copied(Validating):
    """Holds all that a run watches or overrides."""

    def __init__(self):
        super().__init__()
        self.data, self.values = Shifted(5, 0), CatMetric()

    def train_dataloader(self):
        return DataLoader(self.data, 2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.data, 2)

    def check(self, where):
        twin = copy.deepcopy(self)
        twin.data.set_epoch(77)
        assert vars(self.data).get("epoch") != 77 and twin.val_dataloader().dataset is twin.data
        pickled = pickle.dumps(self)
        assert pickle.loads(pickled).train_dataloader().dataset.n == 5
        note("copies", where=where, refers=b"lightning_data" in pickled + pickle.dumps(twin))

    def setup(self, stage):
        self.check("setup")

    def configure_optimizers(self):
        self.check("configure_optimizers")
        return super().configure_optimizers()

    def on_train_batch_end(self, *_):
        self.check("on_train_batch_end")

    def validation_step(self, batch):
        self.values.update(batch)
        self.check("validation_step")

    def on_validation_epoch_end(self):
        self.check("on_validation_epoch_end")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_model_copied_in_any_hook_stands_alone(ranks):
    trainer(ranks, callbacks=[save_every(1)]).fit(Copied())
    assert len({each["where"] for each in notes("copies")}) == 5 and not notes("copies", refers=True)


class Estimates(Recorder):
    def __init__(self, sizes, reads=True):
        super().__init__()
        self.sizes, self.reads = sizes, reads

    def train_dataloader(self):
        return DataLoader(Ids(self.sizes[self.current_epoch]), 2)

    def configure_optimizers(self):
        self.planned = self.reads and self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


@pytest.mark.parametrize(
    ("model", "settings", "warnings"),
    [
        (Estimates([4, 8, 2]), {}, 1),
        (Estimates([4, 8, 2]), {"ranks": 2}, 1),
        (Estimates([4, 8, 2], reads=False), {}, 0),
        (Estimates([4, 3, 4]), {}, 0),
        (Estimates([4, 8, 6]), {"limit_train_batches": 2}, 0),
        (Estimates([4, 8, 6]), {"max_steps": 5}, 0),
        (Estimates([4, 2, 2]), {"max_steps": 5}, 1),
    ],
    ids=["changes", "two ranks", "not read", "as many batches", "limited", "max_steps", "max_steps missed"],
)
def test_an_estimate_that_an_epochs_length_overturns_warns_once(model, settings, warnings):
    trainer(**{"ranks": 1, **settings}, max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(model)
    assert len(warned("estimated_stepping_batches")) == warnings


def test_an_estimate_that_a_grown_buffer_overturns_warns():
    buffer = [0, 1]

    class Grows(Estimates):
        def train_dataloader(self):
            return DataLoader(buffer, 2)

        def on_train_epoch_end(self):
            buffer.extend([2, 3])

    trainer(1, max_epochs=3).fit(Grows(None))
    assert len(warned("estimated_stepping_batches")) == 1 and len(seen()) == 12


def test_an_estimate_with_weight_averaging_does_not_warn():
    class Bn(Estimates):
        def __init__(self):
            super().__init__([8] * 9)
            self.bn = torch.nn.BatchNorm1d(1)

    trainer(1, max_epochs=3, callbacks=[pl.callbacks.StochasticWeightAveraging(0.01, 1)]).fit(Bn())
    assert not warned("estimated_stepping_batches")


def test_an_estimate_overturned_by_a_batch_size_finder_warns():
    class Sized(Estimates):
        batch_size = 2

        def train_dataloader(self):
            return DataLoader(Ids(64), self.batch_size)

    run = trainer(1, max_epochs=2, callbacks=[pl.callbacks.BatchSizeFinder(max_trials=2, steps_per_trial=1)])
    run.fit(model := Sized(None))
    assert (model.planned != run.global_step) == len(warned("estimated_stepping_batches"))


def test_a_hook_that_calls_another_inside_configure_optimizers_gets_its_own_loader():
    class Clean(Numbers):
        def val_dataloader(self):
            loader = self.train_dataloader()
            loader.dataset.shift = 0
            return loader

    class Both(Validating):
        def configure_optimizers(self):
            len(self.trainer.datamodule.val_dataloader())
            return super().configure_optimizers()

    trainer(1).fit(Both(), Clean())
    assert min(seen(stage="train")) >= 100 > max(seen(stage="val"))
