import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

import pytest
from torch.utils.data import DistributedSampler

from tests import kit
from tests.ecosystem import promises
from tests.ecosystem.promises import BATCH


def import_without_torchvision():
    """timm's own loader module. What would import torchvision is left out: three `__init__`s and the transforms."""
    root = Path(importlib.util.find_spec("timm").origin).parents[1]
    for name in ("timm", "timm.data", "timm.utils"):
        spec = importlib.util.spec_from_file_location(name, root.joinpath(*name.split("."), "__init__.py"))
        sys.modules[name] = importlib.util.module_from_spec(spec)
    transforms = sys.modules["timm.data.transforms_factory"] = ModuleType("timm.data.transforms_factory")
    transforms.create_transform = None
    return importlib.import_module("timm.data.loader")


MultiEpochsDataLoader = import_without_torchvision().MultiEpochsDataLoader


def shuffled(**settings):
    return MultiEpochsDataLoader(promises.Rows(), BATCH, shuffle=True, **settings)


def with_workers():
    return shuffled(num_workers=2)


def distributed():
    rows = promises.Rows()
    return MultiEpochsDataLoader(rows, BATCH, sampler=DistributedSampler(rows), num_workers=2)


def used_before():
    loader = with_workers()
    next(iter(loader))
    return loader


@pytest.mark.parametrize("build", [shuffled, with_workers, distributed, used_before])
def test_trains_and_resumes(build):
    promises.assert_trains_and_resumes(build, padding=1)


@pytest.mark.parametrize("build", [shuffled, with_workers])
def test_evaluates(build):
    promises.assert_evaluates(build)


class WorkerIds(promises.Rows):
    def __getitem__(self, i):
        kit.note("workers", pid=os.getpid())
        return super().__getitem__(i)


def test_its_workers_outlive_epochs_that_are_cut_short():
    def build():
        return MultiEpochsDataLoader(WorkerIds(), BATCH, shuffle=True, num_workers=2)

    promises.fit(build, limit_train_batches=4, callbacks=[kit.save_every(1)])
    assert len({record["pid"] for record in kit.notes("workers")}) == 2 * promises.RANKS
    for epoch in range(promises.EPOCHS):
        assert len(set(promises.samples(epoch=epoch))) == 4 * BATCH * promises.RANKS
    promises.assert_resumes(build, limit_train_batches=4)
