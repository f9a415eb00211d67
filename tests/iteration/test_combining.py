import random

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, DistributedSampler

from lightning_data import CombinedLoader, CycleIterator, shard
from lightning_data.loaders.batch import EmptyLoaderError
from tests.kit import Ids, Recorder, Stream, Validating, assert_once, note, notes, raises, seen, trainer


class TakesBoth(Validating):
    def ids(self, batch):
        long, short = batch["long"], batch["nested"][0]
        if short is not None:
            note("short", rank=self.global_rank, epoch=self.current_epoch, ids=short.tolist())
        return long


def both(short=None):
    return {
        "long": DataLoader(Ids(32), 4),
        "nested": [DataLoader(Ids(16), 4, shuffle=True) if short is None else short],
    }


@pytest.mark.parametrize("kind", [CombinedLoader, pl.utilities.CombinedLoader])
@pytest.mark.parametrize(
    ("mode", "long", "passes"), [("min_size", 16, 1), ("max_size", 32, 1), ("max_size_cycle", 32, 2)]
)
def test_each_member_is_split_in_every_mode(kind, mode, long, passes):
    combined = kind(both(), mode)
    members = list(combined.flattened)
    trainer().fit(TakesBoth(), combined)
    assert_once(seen(), range(long))
    assert_once(seen("short"), [*range(16)] * passes)
    assert combined.flattened == members


def test_sequential_mode_evaluates_and_is_refused_for_training():
    combined = CombinedLoader({"a": DataLoader(Ids(5), 2), "b": DataLoader(Ids(3), 2)}, "sequential")
    trainer().test(Recorder(), combined, verbose=False)
    assert_once(seen(loader=0), range(5))
    assert_once(seen(loader=1), range(3))
    with pytest.raises(ValueError, match="sequential"):
        trainer(1).fit(Recorder(), combined)


class EpochShuffle:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(16), 16))

    def __len__(self):
        return 16


@pytest.mark.parametrize("sampler", [EpochShuffle, lambda: DistributedSampler(range(16))], ids=["custom", "torch's"])
def test_a_member_that_shuffles_by_epoch_is_reshuffled_on_each_pass(sampler):
    trainer().fit(TakesBoth(), lambda: both(DataLoader(Ids(16), 4, sampler=sampler())))
    short = seen("short", rank=0)
    assert short[:8] != short[8:]
    assert_once(seen("short"), [*range(16)] * 2)


def test_a_cycled_curriculum_keeps_its_epoch():
    class Curriculum(EpochShuffle):
        def __iter__(self):
            return iter([min(self.epoch, 9)] * 16)

    trainer(1).fit(TakesBoth(), both(DataLoader(Ids(16), 4, sampler=Curriculum())))
    assert set(seen("short")) == {0}


def test_cycle_iterator_repeats_a_split_loader_for_its_length():
    trainer().fit(Recorder(), CycleIterator(DataLoader(Ids(16), 4, shuffle=True), length=4))
    assert_once(seen(), [*range(16)] * 2)
    assert seen(rank=0)[:8] != seen(rank=0)[8:]


def test_an_endless_cycle_lasts_as_long_as_the_others():
    trainer().fit(TakesBoth(), both(CycleIterator(DataLoader(shard(Stream(16)), 4))))
    assert_once(seen(), range(32))
    assert_once(seen("short"), [*range(16)] * 2)


def test_cycle_iterator_by_itself():
    assert list(CycleIterator([1, 2], 5)) == [1, 2, 1, 2, 1]
    with pytest.raises(RuntimeError, match="more than once"):
        list(CycleIterator(iter([1]), 3))


def test_a_combined_loader_inside_another_has_its_members_split():
    class Unpacks(Recorder):
        def ids(self, batch):
            return torch.cat(batch["inner"][0])

    trainer().fit(Unpacks(), {"inner": CombinedLoader([DataLoader(Ids(8), 2), DataLoader(Ids(8), 2)])})
    assert_once(seen(), [*range(8)] * 2)


def test_a_subclass_keeps_its_own_iteration():
    class Sums(pl.utilities.CombinedLoader):
        def __next__(self):
            batches, *indices = super().__next__()
            return sum(batches), *indices

    trainer().fit(Validating(), Sums([DataLoader(Ids(8), 2)] * 2), Sums([DataLoader(Ids(4), 2)] * 3))
    assert_once(seen(stage="train"), range(0, 16, 2))
    assert_once(seen(stage="val"), range(0, 12, 3))


@pytest.mark.parametrize(("mode", "short"), [("min_size", 11), ("max_size", 5)])
def test_loaders_in_step_are_evaluated_once(mode, short):
    combined = CombinedLoader({"long": DataLoader(Ids(11), 2), "nested": [DataLoader(Ids(short), 2)]}, mode)
    trainer().validate(TakesBoth(), combined, verbose=False)
    assert_once(seen(), range(11))
    assert_once(seen("short"), range(short))


@pytest.mark.parametrize("empty", [DataLoader(Ids(0)), DataLoader(Stream(0)), DataLoader(Ids(3), 4, drop_last=True)])
def test_an_empty_training_loader_is_named(empty):
    with pytest.raises(RuntimeError, match=r"train_dataloader is empty.*limit_train_batches=0"):
        trainer(1).fit(Recorder(), empty)
    with raises(EmptyLoaderError, r"train_dataloader\[1\]"):
        trainer().fit(Recorder(), [DataLoader(Ids(8)), empty])
    assert not notes("run")
