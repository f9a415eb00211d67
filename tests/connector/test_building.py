"""Loaders are built once, when they should be, from any source."""

import copy
import pickle
import time

import psutil
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.tuner import Tuner
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from lightning_data import DataConnector
from lightning_data.trainer import trainer as trainer_module
from tests.kit import (
    Ids,
    Recorder,
    Reusable,
    Validating,
    assert_once,
    batches,
    note,
    notes,
    raises,
    seen,
    trainer,
    warned,
)
from tests.versions import at_least


class Module(pl.LightningDataModule):
    def prepare_data(self):
        time.sleep(0.2)
        note("events", what="prepare")

    def setup(self, stage):
        time.sleep(0.2 * self.trainer.global_rank)
        note("events", what="setup")

    def train_dataloader(self):
        note("events", what="build")
        self.trainer.strategy.barrier()
        return DataLoader(Ids(8), 2)

    def val_dataloader(self):
        return [DataLoader(Ids(3)), DataLoader(Ids(5))]


def test_loaders_are_built_once_after_all_ranks_are_set_up():
    trainer(max_epochs=2, num_sanity_val_steps=1).fit(Validating(), Module())
    assert [record["what"] for record in notes("events")] == ["prepare", "setup", "setup", "build", "build"]
    assert_once(seen(stage="val", loader=1, epoch=1), range(5))


class Hooked(Recorder):
    batch_size = 2

    def train_dataloader(self):
        note("built", rank=self.global_rank, epoch=self.current_epoch, size=self.batch_size)
        return DataLoader(Ids(32), self.batch_size, shuffle=True)


@pytest.mark.parametrize("order", [1, -1])
def test_asking_early_builds_nothing_twice(order):
    class Asks(Hooked):
        def configure_optimizers(self):
            questions = [lambda: len(self.train_dataloader()), lambda: self.trainer.estimated_stepping_batches]
            assert [ask() for ask in questions[::order]][::order] == [16, 8]
            return super().configure_optimizers()

    trainer().fit(Asks())
    assert len(notes("built")) == 2


def test_one_rank_alone_may_ask(monkeypatch):
    monkeypatch.setattr(trainer_module, "_MEETING", 0.2)

    class Asks(Hooked):
        def configure_optimizers(self):
            if self.global_rank == 1:
                assert (len(self.train_dataloader()), self.trainer.estimated_stepping_batches) == (16, 8)
            return super().configure_optimizers()

    trainer().fit(Asks())
    assert len(notes("built")) == 2
    assert_once(seen(), range(32))


class Copies(Hooked):
    def on_train_batch_end(self, *_):
        for twin in (copy.deepcopy(self), pickle.loads(pickle.dumps(self.trainer)).lightning_module):
            twin.batch_size = 8
            assert len(twin.train_dataloader()) == 4


def test_the_model_is_left_as_it_was_and_can_be_copied_meanwhile():
    ours, stock = Copies(), Hooked()
    trainer(1, limit_train_batches=1).fit(ours)
    trainer(1, limit_train_batches=1, kind=pl.Trainer).fit(stock)
    assert vars(ours).keys() == vars(stock).keys()
    assert pickle.loads(pickle.dumps(ours.trainer)).global_step == 1


def test_callables_run_in_the_ranks_only():
    def make():
        note("built", rank=torch.distributed.get_rank())
        return DataLoader(Ids(8), 2)

    trainer().fit(Validating(), make, [make, make])
    assert_once([record["rank"] for record in notes("built")], [0, 1] * 3)
    assert_once(seen(), [*range(8)] * 3)


@pytest.mark.parametrize("kind", [DataLoader, Reusable])
@pytest.mark.usefixtures("forked_workers")
def test_a_reload_builds_again_and_stops_the_old_workers(kind):
    class Reloads(Recorder):
        def train_dataloader(self):
            note("built", epoch=self.current_epoch)
            return kind(Ids(2), num_workers=1, persistent_workers=True)

        def on_train_batch_end(self, *_):
            note("children", count=len(psutil.Process().children()) - before)

    before = len(psutil.Process().children())
    trainer(1, max_epochs=5, reload_dataloaders_every_n_epochs=2).fit(Reloads())
    assert [record["epoch"] for record in notes("built")] == [0, 2, 4]
    assert {record["count"] for record in notes("children")} == {1}
    assert len(psutil.Process().children()) == before


def test_the_tuner_runs_the_sizes_it_reports_and_fit_follows():
    model, run = Hooked(), trainer(1)
    size = Tuner(run).scale_batch_size(model, max_trials=3)
    assert {len(batch) for batch in batches()} == {2, 4, 8}
    assert size == (8 if at_least(pl, "2.6") else 16)  # earlier releases report a size that they have not tried
    Tuner(run).lr_find(model, num_training=5, update_attr=False)
    model.tag = "after"
    run.fit(model)
    assert_once(seen("after"), range(32))


@pytest.mark.parametrize("sampler", [{"shuffle": True}, {"sampler": SubsetRandomSampler(range(8, 32))}])
def test_overfitting_repeats_the_same_batches(sampler):
    trainer(max_epochs=2, overfit_batches=2).fit(Recorder(), DataLoader(Ids(32), 2, **sampler))
    assert seen(rank=0, epoch=0) == seen(rank=0, epoch=1) and len(set(seen())) == 8


def test_fast_dev_run():
    trainer(fast_dev_run=2).fit(Validating(), DataLoader(Ids(32), 2), DataLoader(Ids(32), 2))
    assert len(batches(stage="train")) == len(batches(stage="val")) == 4


def test_a_reused_trainer_takes_the_new_loaders():
    run, model = trainer(1), Validating()
    run.fit(model, DataLoader(Ids(2)))
    run.fit_loop.max_epochs = 2
    run.fit(model, DataLoader([5, 6]))
    run.test(model, run.train_dataloader, verbose=False)
    assert seen() == [0, 1, 5, 6, 5, 6]


def test_prepare_dataloader_serves_a_loop_of_the_users():
    class Own(Recorder):
        def on_train_start(self):
            assert isinstance(self.trainer.data_connector, DataConnector)
            for batch in self.trainer.data_connector.prepare_dataloader(DataLoader(Ids(7), 2), "val"):
                note("own", ids=batch.tolist())

    trainer().fit(Own(), DataLoader(Ids(2)))
    assert_once(seen("own"), range(7))


class Returns(Recorder):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def train_dataloader(self):
        return self.value


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("arguments", "kind", "told"),
    [
        ((Recorder(),), MisconfigurationException, r"`Recorder` has none. Add `def train_dataloader"),
        ((Returns(None),), TypeError, r"`Returns.train_dataloader\(\)`. Found None. Add the missing `return`"),
        ((Returns(Ids(4)),), TypeError, r"Found a Dataset \(`Ids`\). Wrap it: `DataLoader\(dataset"),
        ((Recorder(), 5), TypeError, r"passed to `Trainer.fit\(train_dataloaders=...\)`. Found 5"),
        ((Recorder(), Module(), DataLoader(Ids(1))), MisconfigurationException, "Pass the DataModule alone"),
    ],
)
def test_bad_input_says_what_to_type(ranks, arguments, kind, told):
    with raises(kind, told):
        trainer(ranks).fit(*arguments)


def test_a_dataset_of_batches_works_with_a_warning():
    class First(Returns):
        def ids(self, batch):
            return batch[0]

    trainer(1).fit(First(TensorDataset(torch.arange(4).view(2, 2))))
    assert batches() == [[0, 1], [2, 3]] and len(warned("neither shuffled nor split")) == 1


def test_ranks_with_different_numbers_of_loaders_are_stopped():
    with raises(RuntimeError, "different numbers of loaders"):
        trainer().fit(Recorder(), lambda: [DataLoader(Ids(4))] * (1 + torch.distributed.get_rank()))


def test_a_hook_runs_again_if_what_it_reads_has_changed_or_another_hook_calls_it():
    class Normalises(pl.LightningDataModule):
        def setup(self, stage):
            self.data = [1, 2]
            self.data = [i + len(self.train_dataloader()) for i in self.data]

        def train_dataloader(self):
            return self.load()

        def load(self):
            return DataLoader(self.data)

        def val_dataloader(self):
            loader = self.train_dataloader()
            loader.collate_fn = lambda ids: -torch.tensor(ids)
            return loader

    trainer(1, max_epochs=2).fit(Validating(), Normalises())
    assert seen() == [3, 4, -3, -4] * 2


def test_a_loader_built_before_the_checkpoint_came_back_is_not_used_for_a_later_epoch():
    class Curriculum(Recorder):
        def train_dataloader(self):
            return DataLoader([self.current_epoch])

        def configure_optimizers(self):
            self.train_dataloader()
            return super().configure_optimizers()

    first = trainer(1, max_epochs=2, reload_dataloaders_every_n_epochs=1)
    first.fit(Curriculum("first"))
    first.save_checkpoint("two.ckpt")
    trainer(1, max_epochs=4, reload_dataloaders_every_n_epochs=1).fit(Curriculum(), ckpt_path="two.ckpt")
    assert seen() == [2, 3]
