"""Streams whose epochs are windows on one iterator resume exactly, or say that they cannot."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_data import shard
from tests.conformance import assert_resumes_anywhere
from tests.kit import Ids, Recorder, save_every, trainer, warned


def forever():
    for start in itertools.count(0, 5):
        yield from torch.tensor(np.random.permutation(5) + start).view(-1, 1)


class Slices:
    def __init__(self, items=None):
        self.items = forever() if items is None else items

    def __iter__(self):
        yield from itertools.islice(self.items, 3)


class Lazy:
    items = None

    def __iter__(self):
        self.items = self.items or forever()
        return itertools.islice(self.items, 3)


class Sized(Slices):
    def __len__(self):
        return 3


class SlicesDataset(Slices, IterableDataset):
    pass


class LazyDataset(Lazy, IterableDataset):
    pass


def cycle(loader):
    while True:
        yield from loader


LOADERS = {
    "an iterable": Slices,
    "with a length": Sized,
    "made on first use": Lazy,
    "over a DataLoader": lambda: Slices(cycle(DataLoader(Ids(8), 2, shuffle=True))),
    "a dataset": lambda: DataLoader(SlicesDataset(), 2),
    "in a persistent worker": lambda: DataLoader(SlicesDataset(), None, num_workers=1, persistent_workers=True),
    "sharded, and made on first use": lambda: DataLoader(shard(LazyDataset()), None),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
@pytest.mark.usefixtures("forked_workers")
def test_windows_resume_exactly(make):
    assert_resumes_anywhere(make, max_epochs=3, hooks=("on_train_batch_end", "on_train_epoch_end"))
    assert not warned("train_dataloader ")


def test_an_iterator_that_does_not_repeat_itself_says_so():
    def make():
        return Slices(torch.tensor([random.SystemRandom().random()]) for _ in itertools.count())

    trainer(1, callbacks=[save_every(3)]).fit(Recorder(), make())
    trainer(1, max_epochs=2).fit(Recorder(), make(), ckpt_path="ckpt/3.ckpt")
    assert warned("cannot resume exactly")
