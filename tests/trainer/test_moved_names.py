"""There is no upper pin on Lightning, so a release that has moved a private name must get an error that says so."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
from pytorch_lightning.loops import _EvaluationLoop, _PredictionLoop

from lightning_data import Trainer
from lightning_data.trainer.names import Lightning

CURE = 'Install a supported version: `pip install "pytorch-lightning>=2.4,<2.7"`.'


def test_a_later_release_is_refused_on_import_with_all_that_it_lacks():
    copy = shutil.copytree(Path(pl.__file__).parent, Path("pytorch_lightning"), ignore=shutil.ignore_patterns("*.pyc"))
    renamed = {"_DataConnector": "_Data", "_on_before_fetch": "_fetching", "loops.fetchers": "loops.fetching"}
    (copy / "loops/fetchers.py").rename(copy / "loops/fetching.py")
    for file in copy.rglob("*.py"):
        text = file.read_text()
        for old, new in renamed.items():
            text = text.replace(old, new)
        file.write_text(text)
    program = "import pytorch_lightning as pl; pl.Trainer(); pl.__version__ = '2.10.0.dev0'"
    program += "; from lightning_data import Trainer"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=100)
    error = done.stderr.splitlines()[-1]
    assert error.startswith("ImportError: lightning_data needs "), done.stderr
    assert error.endswith(f"which pytorch-lightning 2.10.0.dev0 does not have. {CURE}")
    assert all(name in error for name in renamed)


def test_a_missing_attribute_of_an_instance_is_refused_when_the_trainer_is_made(monkeypatch):
    stock = _EvaluationLoop.__init__

    def later(self, *args, **kwargs):
        stock(self, *args, **kwargs)
        del self._logged_outputs

    monkeypatch.setattr(_EvaluationLoop, "__init__", later)
    with pytest.raises(ImportError, match=r"needs trainer\.test_loop\._logged_outputs, which") as caught:
        Trainer()
    assert CURE in str(caught.value)


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
def test_the_installed_signatures_are_accepted(package):
    Lightning(package)


@pytest.mark.parametrize(
    "later",
    [
        lambda self, batch_idx, dataloader_idx, stage: None,
        lambda self, batch_idx, dataloader_idx, *, stage: None,
        lambda self, batch_idx: None,
        lambda self, dataloader_idx, batch_idx: None,
        lambda self, batch_idx, stage=None, dataloader_idx=0: None,
        property(lambda self: None),
    ],
)
def test_a_changed_signature_is_refused(later, monkeypatch):
    monkeypatch.setattr(_PredictionLoop, "_store_data_for_prediction_writer", later)
    with pytest.raises(ImportError, match=r"_store_data_for_prediction_writer\(batch_idx,dataloader_idx\), which"):
        Trainer()


def test_so_is_that_of_a_function(monkeypatch):
    monkeypatch.setattr("pytorch_lightning.trainer.call._interrupt", lambda exception, trainer: None)
    with pytest.raises(ImportError, match=r"_interrupt\(trainer,exception\), which"):
        Lightning("pytorch_lightning")


@pytest.mark.parametrize(
    "later", [lambda self, batch_idx, dataloader_idx, stage=None, *, quiet=False: None, lambda *args, **kwargs: None]
)
def test_but_not_a_new_optional_parameter_or_a_wrapper(later, monkeypatch):
    monkeypatch.setattr(_PredictionLoop, "_store_data_for_prediction_writer", later)
    Trainer()
