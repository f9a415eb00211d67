"""The Trainer as a drop-in: arguments, both packages, the CLI, and Lightning's private names."""

import inspect

import lightning
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loops import _EvaluationLoop, _TrainingEpochLoop
from torch.utils.data import DataLoader

import lightning_data.lightning
from lightning_data import CombinedLoader, DataOptions, Trainer
from lightning_data.trainer.arguments import TrainerArguments
from tests.kit import QUIET, Ids, Recorder, assert_once, note, notes, seen, trainer
from tests.versions import at_least


def test_signatures_are_lightnings_plus_data():
    assert list(inspect.signature(Trainer).parameters) == [*inspect.signature(pl.Trainer).parameters, "data"]
    typed, theirs = list(TrainerArguments.__annotations__), list(inspect.signature(pl.Trainer).parameters)
    assert (typed if at_least(pl, "2.6") else [name for name in typed if name in theirs]) == theirs
    assert inspect.signature(Trainer.fit) == inspect.signature(pl.Trainer.fit)


def test_defaults_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("PL_TRAINER_MAX_STEPS", "7")
    assert trainer(1).max_steps == 7


def test_the_cli_takes_data_options():
    class Model(Recorder):
        def train_dataloader(self):
            return DataLoader(Ids(4))

    arguments = ["fit", "--trainer.data.threads=3", "--trainer.max_steps=2"]
    cli = LightningCLI(Model, trainer_class=Trainer, trainer_defaults=QUIET, args=arguments, save_config_callback=None)
    assert cli.trainer.data_connector.options == DataOptions(threads=3) and seen() == [0, 1]


@pytest.mark.parametrize(
    ("data", "told"), [({"threads": -1}, "negative"), ({"fast_paths": "no"}, "bool"), (DataLoader([1]), "trainer.fit")]
)
def test_bad_options_are_refused(data, told):
    with pytest.raises((TypeError, ValueError), match=told):
        Trainer(data=data)


class Unified(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        note("run", ids=batch[0].tolist())
        return self.weight.sum()

    def validation_step(self, batch):
        self.log("mean", batch.float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_the_lightning_package_has_a_trainer_too():
    run = trainer(kind=lightning_data.lightning.Trainer)
    run.fit(Unified(), CombinedLoader([DataLoader(Ids(8), 2)]), DataLoader(Ids(5), 2))
    assert isinstance(run, lightning.Trainer) and run.callback_metrics["mean"] == 2
    assert_once(seen(), range(8))


def test_a_model_of_the_other_package_names_the_import():
    with pytest.raises(TypeError, match=r"from lightning_data\.lightning import Trainer"):
        trainer().fit(Unified(), DataLoader(Ids(2)))
    with pytest.raises(TypeError, match="from lightning_data import Trainer"):
        trainer(kind=lightning_data.lightning.Trainer).test(Recorder(), DataLoader(Ids(2)))


def test_a_lightning_without_a_name_that_we_need_is_refused(monkeypatch):
    monkeypatch.delattr(_EvaluationLoop, "_store_dataloader_outputs")
    with pytest.raises(ImportError, match=r'_store_dataloader_outputs.*pip install "pytorch-lightning>='):
        Trainer()


def test_a_users_own_loop_is_kept_and_gets_our_data():
    class Loop(_TrainingEpochLoop):
        def advance(self, fetcher):
            note("advanced")
            super().advance(fetcher)

    run = trainer()
    run.fit_loop.epoch_loop = Loop(run)
    run.fit(Recorder(), DataLoader(Ids(8), 2))
    assert seen(rank=1) == [1, 3, 5, 7] and len(notes("advanced")) == 4


def test_a_step_that_takes_the_iterator():
    class Fetches(Recorder):
        def training_step(self, dataloader_iter):
            return self.record("train", torch.cat([next(dataloader_iter)[0] for _ in range(2)]))

        def test_step(self, dataloader_iter):
            self.record("test", next(dataloader_iter)[0])

    trainer().fit(Fetches(), DataLoader(Ids(8)))
    trainer().test(Fetches(), DataLoader(Ids(4)), verbose=False)
    assert_once(seen(), [*range(8), *range(4)])


def test_a_step_that_is_switched_off_with_none():
    model = Recorder()
    model.validation_step = None
    trainer(1).fit(model, DataLoader(Ids(2)))
    assert seen() == [0, 1]
