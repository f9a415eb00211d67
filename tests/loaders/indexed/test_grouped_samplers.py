"""A sampler that lays out its batches keeps them whole on each rank."""

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, Sampler

from tests.kit import Ids, Recorder, assert_once, batches, save_every, seen, trainer


class Triplets(Sampler):
    """Anchor, positive and negative are neighbours."""

    def __init__(self, groups=12):
        self.groups = groups

    def __len__(self):
        return 3 * self.groups

    def __iter__(self):
        return (3 * group + i for group in torch.randperm(self.groups).tolist() for i in range(3))


class Unsized:
    def __iter__(self):
        return iter(Triplets())


class Derived(RandomSampler):
    def __iter__(self):
        return iter(Triplets())


def is_whole(batch):
    return batch == [first + i for first in batch[::3] for i in range(3)] and not any(i % 3 for i in batch[::3])


LOADERS = {
    "no length": lambda: DataLoader(Ids(36), 3, sampler=Unsized(), num_workers=1),
    "a subclass of torch's": lambda: DataLoader(Ids(36), 6, sampler=Derived(Ids(36))),
    "a list": lambda: DataLoader(Ids(36), 3, sampler=list(Triplets())),
    "in a batch sampler": lambda: DataLoader(Ids(36), batch_sampler=BatchSampler(Triplets(), 3, drop_last=True)),
    "as the dataset's index": lambda: DataLoader(torch.arange(36), None, sampler=BatchSampler(Triplets(), 3, False)),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_neighbours_stay_in_one_batch(make):
    trainer().fit(Recorder(), make())
    assert all(map(is_whole, batches()))
    assert_once(seen(), range(36))


def test_steps_hold_the_samples_of_one_device_and_the_last_is_shared_evenly():
    for ranks in (1, 3):
        torch.manual_seed(0)
        trainer(ranks).fit(Recorder(f"on{ranks}"), DataLoader(Ids(24), 9 // ranks, sampler=Triplets(8)))
    for step in range(3):
        assert_once(seen("on3", step=step), seen("on1", step=step))
    assert list(map(len, batches("on3", step=2))) == [2, 2, 2]


def test_evaluation_is_dealt_in_turn_so_that_outputs_can_be_interleaved():
    trainer().test(Recorder(), DataLoader(Ids(12), 3, sampler=list(range(12))), verbose=False)
    assert seen(rank=1) == list(range(1, 12, 2))


def test_groups_stay_whole_when_resumed_on_other_ranks():
    trainer(2, max_steps=3, callbacks=[save_every(3)]).fit(Recorder(), DataLoader(Ids(36), 3, sampler=Triplets()))
    trainer(3).fit(Recorder(), DataLoader(Ids(36), 3, sampler=Triplets()), ckpt_path="ckpt/3.ckpt")
    assert all(map(is_whole, batches()))
    assert_once(seen(), range(36))
