"""Two loaders draw alike exactly where they would in torch."""

import random

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler, WeightedRandomSampler

from lightning_data import Trainer, shard
from tests.conformance import assert_resumes_anywhere
from tests.kit import Ids, Recorder, Stream, batches, note, notes, trainer


class Pairs(Recorder):
    def training_step(self, batch, batch_idx):
        note("pairs", epoch=self.current_epoch, ids=[part.tolist() for part in batch])
        return self.weight.sum()


class Draws(Stream):
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        return iter(torch.randperm(40, generator=self.generator).tolist())

    def __len__(self):
        return 40


LOADERS = {
    "shuffle": lambda generator, wrap: DataLoader(Ids(40), 40, shuffle=True, generator=generator),
    "weighted": lambda generator, wrap: DataLoader(
        Ids(40), 40, sampler=WeightedRandomSampler([1] * 40, 40, True, generator)
    ),
    "subset": lambda generator, wrap: DataLoader(Ids(40), 40, sampler=SubsetRandomSampler(range(40), generator)),
    "stream": lambda generator, wrap: DataLoader(wrap(Draws(generator)), 40),
}
GENERATORS = {
    "none": lambda: [None, None],
    "one": lambda: [torch.Generator().manual_seed(1)] * 2,
    "equal seeds": lambda: [torch.Generator().manual_seed(1) for _ in range(2)],
    "other seeds": lambda: [torch.Generator().manual_seed(seed) for seed in (1, 2)],
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
@pytest.mark.parametrize("generators", GENERATORS)
def test_two_loaders_are_aligned_only_by_separate_generators_with_one_seed(make, generators):
    for kind, wrap in ((pl.Trainer, lambda stream: stream), (Trainer, shard)):
        trainer(1, kind=kind, max_epochs=2).fit(Pairs(), [make(each, wrap) for each in GENERATORS[generators]()])
    pairs = [record["ids"] for record in notes("pairs")]
    assert [first == second for first, second in pairs] == [generators == "equal seeds"] * 4
    assert pairs[2][0] != pairs[3][0]


def test_sharded_validation_data_is_not_the_training_data():
    class Synthetic(Stream):
        def __init__(self, seed):
            self.generator = np.random.default_rng(seed)

        def __iter__(self):
            return (int(self.generator.integers(10**6)) if i % 2 else random.randrange(10**6) for i in range(8))

    class Validates(Recorder):
        def validation_step(self, batch):
            self.record("val", batch)

    trainer().fit(Validates(), DataLoader(shard(Synthetic(1)), 2), DataLoader(shard(Synthetic(2)), 2))
    assert len({i for record in notes("run") for i in record["ids"]}) == 16


class Zipped(Stream):
    def __init__(self, *parts):
        self.parts = parts

    def __iter__(self):
        return zip(*self.parts, strict=True)


@pytest.mark.parametrize("generators", ["one", "equal seeds", "other seeds"])
@pytest.mark.parametrize("zipped", [lambda a, b: shard(Zipped(a, b)), lambda a, b: Zipped(shard(a), shard(b))])
def test_zipped_streams_are_aligned_only_by_separate_generators_with_one_seed(zipped, generators):
    trainer(max_epochs=2).fit(Pairs(), DataLoader(zipped(*map(Draws, GENERATORS[generators]())), 20))
    assert [first == second for first, second in (r["ids"] for r in notes("pairs"))] == [
        generators == "equal seeds"
    ] * 4


def test_a_samplers_equally_seeded_generators_stay_equal_in_later_epochs():
    class Twins(SubsetRandomSampler):
        def __iter__(self):
            first, second = (torch.randperm(20, generator=each).tolist() for each in (self.generator, self.twin))
            return iter([*first, *second])

    sampler = Twins(range(40), torch.Generator().manual_seed(1))
    sampler.twin = torch.Generator().manual_seed(1)
    trainer(1, max_epochs=2).fit(Recorder(), DataLoader(Ids(20), 20, sampler=sampler))
    first, twin, second, later_twin = batches()
    assert first == twin != second == later_twin


def test_a_sharded_stream_follows_the_seed_that_its_generator_gets_before_each_fit():
    generator = torch.Generator()
    loader = DataLoader(shard(Draws(generator)), 40)
    for seed in (1, 2, 1):
        generator.manual_seed(seed)
        trainer(1).fit(Recorder(), loader)
    first, second, third = batches()
    assert first == third != second


def test_loaders_of_two_stages_that_share_a_generator_resume_after_a_sanity_check():
    def loaders():
        generator = torch.Generator().manual_seed(0)
        return [DataLoader(Ids(8), 4, sampler=SubsetRandomSampler(range(8), generator)) for _ in range(2)]

    assert_resumes_anywhere(lambda: tuple(loaders()), num_sanity_val_steps=1)
