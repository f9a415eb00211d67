"""For tests of what only later versions of torch and Lightning have."""

from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from packaging.version import Version

from lightning_data.checkpoint.plain_data import load_plain


def at_least(package, version):
    return Version(package.__version__).release >= Version(version).release


def needs(package, version, feature):
    return pytest.mark.skipif(not at_least(package, version), reason=f"{feature} needs {package.__name__} {version}")


INFERS_ON_GLOO = needs(torch, "2.10", "Inference mode on gloo")


def weights_only(ckpt_path):
    """Arguments for `fit` that resume from a checkpoint, and refuse one that holds more than plain data."""
    if at_least(pl, "2.6"):
        return {"ckpt_path": ckpt_path, "weights_only": True}
    if ckpt_path is not None:
        load_plain(Path(ckpt_path).read_bytes())  # torch 2.4 by itself refuses bytes
    return {"ckpt_path": ckpt_path}
