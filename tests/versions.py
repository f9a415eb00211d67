"""For tests of what only later versions of torch and Lightning have."""

import pytest
import pytorch_lightning as pl
import torch
from packaging.version import Version


def at_least(package, version):
    return Version(package.__version__).release >= Version(version).release


def needs(package, version, feature):
    return pytest.mark.skipif(not at_least(package, version), reason=f"{feature} needs {package.__name__} {version}")


def weights_only(ckpt_path):
    """Arguments for `fit` that resume from a checkpoint, and refuse one that holds more than plain data."""
    if at_least(pl, "2.6"):
        return {"ckpt_path": ckpt_path, "weights_only": True}
    if ckpt_path is not None:
        torch.load(ckpt_path, weights_only=True)
    return {"ckpt_path": ckpt_path}
