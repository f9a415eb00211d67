"""A loader means the same on many ranks as on one."""

import random

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from tests.kit import (
    Augmented,
    Buckets,
    Ids,
    Recorder,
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
from tests.sources import HoldsGenerator, InPlace, Lazy


class OwnSeeds(Recorder):
    def setup(self, stage):
        if self.global_rank:
            torch.manual_seed(99)
            np.random.seed(99)
            random.seed(99)


SAMPLERS = {
    "random": lambda: RandomSampler(range(24)),
    "num_samples": lambda: RandomSampler(range(100), num_samples=16),
    "replacement": lambda: RandomSampler(range(100), True, 24),
    "generator": lambda: RandomSampler(range(24), generator=torch.Generator().manual_seed(1)),
    "subset": lambda: SubsetRandomSampler(range(50, 74)),
    "weighted": lambda: WeightedRandomSampler([1, 0] * 50, 24),
    "lazy": Lazy,
    "holds a generator": HoldsGenerator,
    "in place": InPlace,
}


@pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)
def test_steps_hold_the_same_samples_on_any_number_of_ranks(make):
    for ranks in (1, 2):
        pl.seed_everything(3)
        trainer(ranks, max_epochs=2).fit(OwnSeeds(f"on{ranks}"), DataLoader(Ids(100), 8 // ranks, sampler=make()))
    steps = len(batches("on1"))
    assert len(seen("on1", epoch=0)) == len(list(make())) and len(batches("on2")) == 2 * steps
    assert all(sorted(seen("on1", step=step)) == sorted(seen("on2", step=step)) for step in range(steps))
    assert seen("on1", epoch=0) != seen("on1", epoch=1)
    assert not warned("left whole")


def test_unshuffled_data_stays_in_order_and_padding_is_counted():
    run = trainer(3)
    run.fit(Recorder(), DataLoader(Ids(10), 2))
    assert [seen(rank=rank) for rank in range(3)] == [[0, 3, 6, 9], [1, 4, 7, 0], [2, 5, 8, 1]]
    assert [(row["samples"], row["repeated"]) for row in run.data_report()] == [(12, 2)]


def test_drop_last_drops_what_one_device_would():
    run = trainer()
    run.fit(Recorder(), DataLoader(Ids(15), 4, drop_last=True))
    assert_once(seen(), range(8))
    assert run.data_report()[0]["dropped"] == 7


def test_the_order_follows_the_latest_seed():
    def order(tag, seed, ranks):
        pl.seed_everything(0)
        torch.manual_seed(seed)
        trainer(ranks).fit(Recorder(tag), DataLoader(Ids(32), 16 // ranks, shuffle=True))
        return sorted(seen(tag, step=0))

    assert order("a", 1, ranks=1) == order("b", 1, ranks=2) != order("c", 2, ranks=1)


def test_a_held_generator_gives_the_orders_that_it_does_in_torch():
    sampler, twin = HoldsGenerator(), HoldsGenerator()
    trainer(1, max_epochs=2).fit(Recorder(), DataLoader(Ids(24), 4, sampler=sampler))
    assert seen() + list(sampler) == [*twin, *twin, *twin]


def test_a_plain_batch_sampler_keeps_its_indices_and_size():
    trainer().fit(Recorder(), DataLoader(Ids(40), batch_sampler=BatchSampler(SubsetRandomSampler(range(30)), 5, False)))
    assert_once(seen(), range(30))
    assert {len(batch) for batch in batches()} == {5}


class UnsizedBuckets(Buckets):
    def __len__(self):
        raise ValueError("it depends")


class Overstated(Buckets):
    def __len__(self):
        return 20


class Refills(Buckets):
    def __iter__(self):
        batch = []
        for group in super().__iter__():
            batch[:] = group
            yield batch


@pytest.mark.parametrize("kind", [Buckets, UnsizedBuckets, Overstated, Refills])
def test_other_batch_samplers_are_dealt_out_whole(kind):
    trainer().fit(OwnSeeds(), DataLoader(Ids(13), batch_sampler=kind()))
    assert sorted(batches()) == Buckets.groups


def test_a_sampler_of_batches_without_collation():
    data = torch.arange(16)
    trainer().fit(Recorder(), DataLoader(data, None, sampler=BatchSampler(SequentialSampler(data), 4, False)))
    assert batches(rank=1) == [[4, 5, 6, 7], [12, 13, 14, 15]]


class ByRank:
    def __iter__(self):
        return iter(range(torch.distributed.get_rank(), 16, 2))

    def __len__(self):
        return 8


@pytest.mark.parametrize(
    ("sampler", "warnings"), [(lambda: DistributedSampler(range(16)), 0), (ByRank, 1)], ids=["torch's", "custom"]
)
def test_what_splits_itself_is_left_alone(sampler, warnings):
    trainer(max_epochs=2).fit(Recorder(), lambda: DataLoader(Ids(16), batch_sampler=BatchSampler(sampler(), 4, False)))
    assert_once(seen(epoch=1), range(16))
    assert len(warned("use_distributed_sampler=False")) == warnings


def test_splitting_can_be_turned_off():
    trainer(use_distributed_sampler=False).fit(Recorder(), DataLoader(Ids(8), 4))
    assert seen(rank=0) == seen(rank=1) == list(range(8))


@pytest.mark.parametrize(
    "dataset",
    [
        lambda: Ids(8 + torch.distributed.get_rank()),
        lambda: ConcatDataset([torch.utils.data.random_split(Ids(64), [48, 16])[0]]),
    ],
    ids=["length", "subset"],
)
def test_ranks_with_different_datasets_are_stopped(dataset):
    with raises(RuntimeError, r"different datasets.*seed_everything.*use_distributed_sampler=False"):
        trainer().fit(OwnSeeds(), lambda: DataLoader(dataset(), 4))


def test_augmentation_differs_by_rank_and_epoch_but_not_by_workers():
    for workers in (0, 2):
        pl.seed_everything(0)
        loader = DataLoader(Augmented(6), 2, num_workers=workers)
        trainer(max_epochs=2, use_distributed_sampler=False).fit(Recorder(f"w{workers}"), loader)
    assert seen("w0", rank=1) == seen("w2", rank=1)
    assert len(set(seen("w0"))) == 24


def test_loading_leaves_the_models_random_state_alone():
    class Draws(Recorder):
        def training_step(self, batch, batch_idx):
            note("draws", values=[float(torch.rand(())), np.random.rand(), random.random()])
            return super().training_step(batch, batch_idx)

    pl.seed_everything(0)
    trainer(1, max_epochs=2).fit(Draws(), DataLoader(Augmented(4), 2, sampler=SubsetRandomSampler(range(4))))
    pl.seed_everything(0)
    assert [r["values"] for r in notes("draws")] == [
        [float(torch.rand(())), np.random.rand(), random.random()] for _ in range(4)
    ]


def test_predicting_again_gives_new_augmentation():
    def predict():
        return trainer(1).predict(Recorder(), DataLoader(Augmented(4), 4))[0].tolist()

    first, second = predict(), predict()
    torch.manual_seed(0)
    assert predict() == first != second


def test_validation_has_the_same_augmentation_in_every_epoch():
    trainer(1, max_epochs=2).fit(Validating(), DataLoader(Ids(1)), DataLoader(Augmented(2)))
    assert seen(stage="val", epoch=0) == seen(stage="val", epoch=1)


class ByEpoch(Ids):
    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, i):
        return self.epoch


def test_set_epoch_reaches_nested_samplers_once_and_datasets_in_persistent_workers():
    class Listens(SequentialSampler):
        def set_epoch(self, epoch):
            note("told", epoch=epoch)

    data = ConcatDataset([Subset(ByEpoch(4), [0, 1])])
    loader = DataLoader(
        data, batch_sampler=BatchSampler(Listens(data), 2, False), num_workers=1, persistent_workers=True
    )
    trainer(1, max_epochs=3).fit(Recorder(), loader)
    assert batches() == [[0, 0], [1, 1], [2, 2]]
    assert [record["epoch"] for record in notes("told")] == [0, 1, 2]


def test_on_one_device_without_workers_a_sampler_is_asked_only_when_its_batch_is_due():
    class Scaled(Ids):
        scale = steps = 0

        def __getitem__(self, i):
            return self.scale + i

    class Reacts:
        def __iter__(self):
            for data.scale in (100, 200, 300, 400):
                yield [data.steps]

        def __len__(self):
            return 4

    class Tells(Recorder):
        def on_train_batch_end(self, *_):
            data.steps += 1

    data = Scaled(9)
    trainer(1).fit(Tells(), DataLoader(data, batch_sampler=Reacts()))
    assert seen() == [100, 201, 302, 403]
