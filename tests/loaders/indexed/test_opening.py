"""Opening a position depends on the loader's description and on that position alone."""

import random

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, WeightedRandomSampler

from lightning_data import MixSampler
from lightning_data.connector.prepare import prepare_dataloader
from lightning_data.loaders.batch import ReadOptions
from lightning_data.loaders.context import Context
from lightning_data.loaders.position import Position
from lightning_data.order.layout import Tail
from tests.kit import Augmented


class DrawsInSetEpoch:
    def set_epoch(self, epoch):
        random.seed(epoch)

    def __len__(self):
        return 12

    def __iter__(self):
        return iter(random.sample(range(12), 12))


DATA = ConcatDataset([Augmented(8), Augmented(4)])
ORDERS = {
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(0)},
    "weighted": lambda: {"sampler": WeightedRandomSampler(range(1, 13), 12, generator=torch.Generator())},
    "draws in set_epoch": lambda: {"sampler": DrawsInSetEpoch()},
    "mix": lambda: {"sampler": MixSampler(DATA, [1, 1])},
}


@pytest.mark.parametrize("name", ORDERS)
def test_a_position_opens_to_the_same_batches_whatever_was_opened_since(name):
    loader = prepare_dataloader(DataLoader(DATA, 5, **ORDERS[name]()), Context("train"), lambda same: same)

    def start(epoch):
        loader.set_epoch(epoch)
        return loader.seed_epoch(Position(epoch))

    def read(position, **options):
        return list(loader.open(position, ReadOptions(**options)))

    def samples(batches):
        return [batch.data.tolist() for batch in batches]

    first = start(0)
    wanted = read(first)
    assert samples(read(first)) == samples(wanted) != samples(read(start(1), tail=Tail.RAGGED))
    assert samples(read(first)) == samples(wanted) and samples(read(wanted[0].position)) == samples(wanted[1:])
