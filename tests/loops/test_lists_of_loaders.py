from functools import partial

import pytest
import torch
from lightning_fabric import Fabric
from torch.utils.data import DataLoader

from lightning_data import CycleIterator, DataConnector, setup_dataloaders
from tests.kit import Ids, Stream


@pytest.fixture(params=["cycle", "fabric", "connector"])
def take(request):
    fabric = partial(setup_dataloaders, Fabric(accelerator="cpu", devices=1))
    takers = {"cycle": partial(CycleIterator, length=2), "fabric": fabric}
    return takers.get(request.param, DataConnector().prepare_dataloader)


def test_a_list_of_loaders_is_refused(take):
    loader = DataLoader(Ids(2))
    others = [CycleIterator(loader), Stream(2), DataConnector().prepare_dataloader(loader)]
    others.append(Fabric(accelerator="cpu", devices=1).setup_dataloaders(loader))
    for loaders in ([loader, loader], (loader,), [None, loader], [{"a": [loader]}], *([each] for each in others)):
        with pytest.raises(TypeError, match=r"each( loader)? by itself"):
            take(loaders)


def test_a_list_of_batches_is_taken(take):
    assert len(list(take([{"x": torch.ones(2), "names": ["a", "b"]}, (torch.ones(2), [0, 1])]))) == 2
