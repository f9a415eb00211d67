"""The same loaders mean the same under the Trainer, Fabric and a plain torch loop."""

from collections import Counter

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, TensorDataset

from lightning_data import LengthBatchSampler, MixSampler, mix, shard
from tests.kit import Augmented, Ids, Reusable, Shuffled, Stream, assert_once, batches, notes, seen, warned
from tests.loops.front_ends import FRONT_ENDS, evaluate, train

pytestmark = pytest.mark.parametrize("front_end", FRONT_ENDS)


def mixed(size):
    data = ConcatDataset([range(16), range(16, 24)])
    return DataLoader(data, size, sampler=MixSampler(data, [2, 1]))


def first_column(samples):
    return torch.stack([each[0] for each in samples])


# Each gives the numbers below 24 once in an epoch, in batches of `size`.
LOADERS = {
    "shuffled": lambda size: DataLoader(Augmented(24), size, shuffle=True),
    "workers": lambda size: DataLoader(
        TensorDataset(torch.arange(24)), size, True, num_workers=1, collate_fn=first_column
    ),
    "by length": lambda size: DataLoader(Ids(24), batch_sampler=LengthBatchSampler([3] * 24, max_tokens=6)),
    "mixed": mixed,
    "stream": lambda size: DataLoader(shard(Shuffled(24)), size),
}


def ids(tag, **match):
    return [int(each) for each in seen(tag, **match)]


def total(key, tag="run"):
    return sum(row[key] for row in notes(f"{tag}-report"))


@pytest.mark.parametrize("name", LOADERS)
def test_training_is_split_and_resumes_on_the_same_ranks_and_on_others(front_end, name):
    make = LOADERS[name]
    train(front_end, 2, lambda: make(3), "whole")
    for epoch in (0, 1):
        assert_once(ids("whole", epoch=epoch), range(24))
    assert ids("whole", epoch=0, rank=0) != ids("whole", epoch=1, rank=0) and total("samples", "whole") == 48

    train(front_end, 2, lambda: make(3), "first", save_at=3)
    train(front_end, 2, lambda: make(3), "same", resume=True)
    for rank in (0, 1):
        assert batches("first", rank=rank) + batches("same", rank=rank) == batches("whole", rank=rank)
    train(front_end, 3, lambda: make(2), "other", resume=True)
    assert_once(ids("first") + ids("other", epoch=0), range(24))
    assert_once(ids("other", epoch=1), range(24))


class Doubles(DataLoader):
    def __iter__(self):
        return (batch + 0 for batch in super().__iter__())


EVALUATED = {
    "samples": lambda: DataLoader(Ids(13), 2),
    "fewer samples than ranks": lambda: DataLoader(Ids(2), 2),
    "batch sampler": lambda: DataLoader(Ids(13), batch_sampler=[[0, 1, 2], [3], [4, 5], [6, 7, 8, 9], [10, 11, 12]]),
    "subclass": lambda: Doubles(Ids(13), 2),
    "own sampler": lambda: DataLoader(Ids(13), 2, sampler=DistributedSampler(Ids(13), shuffle=False)),
    "stream": lambda: DataLoader(shard(Stream(13)), 2),
}


@pytest.mark.parametrize("name", EVALUATED)
def test_evaluation_has_each_sample_once_and_gathers_in_order(front_end, name):
    evaluate(front_end, 3, EVALUATED[name])
    wanted = list(range(2 if name.startswith("fewer") else 13))
    assert batches("gathered") == [wanted] * 3
    assert total("samples") == len(seen()) and total("samples") - total("repeated") == len(wanted)
    if name not in ("own sampler", "fewer samples than ranks"):
        assert_once(seen(), wanted)


@pytest.mark.parametrize("name", ["samples", "batch sampler", "stream"])
def test_steps_that_communicate_get_equal_ranks_and_gather_without_the_repeats(front_end, name):
    options = {} if front_end == "trainer" else {"exact_evaluation": False}
    evaluate(front_end, 3, EVALUATED[name], communicates=True, **options)
    assert len({len(batches(rank=rank)) for rank in range(3)}) == 1 and len(seen()) > 13
    assert batches("gathered") == [list(range(13))] * 3


class Corrupt(Ids):
    def __getitem__(self, i):
        if i in (1, 4, 6):
            raise OSError("unreadable")
        return i


@pytest.mark.parametrize("exact", [True, False])
def test_bad_samples_are_left_out_of_what_is_gathered(front_end, exact):
    evaluate(front_end, 3, lambda: DataLoader(Corrupt(13), 2), max_bad_samples=3, exact_evaluation=exact)
    assert batches("gathered") == [[0, 2, 3, 5, 7, 8, 9, 10, 11, 12]] * 3


def test_the_options_apply(front_end):
    options = {"max_bad_samples": 3, "threads": 2, "static_datasets": True}
    train(front_end, 2, lambda: DataLoader(Corrupt(12), 2, num_workers=1), **options)
    assert len(seen()) == 24 and not {1, 4, 6} & set(seen()) and len(warned("cannot be loaded")) == 3
    assert sorted(index for row in notes("run-report") for index in row["bad_samples"]) == [1, 4, 6]


def test_the_rest_of_an_epoch_can_be_skipped_after_the_data_has_changed(front_end):
    train(front_end, 1, lambda: DataLoader(Ids(8), 2), "first", save_at=1)
    with pytest.raises(RuntimeError, match="dataset length was 8 and is now 6") as caught:
        train(front_end, 1, lambda: DataLoader(Ids(6), 2), resume=True)
    call = {"trainer": "Trainer(data=", "fabric": "setup_dataloaders(..., data=", "plain": "DataConnector("}[front_end]
    assert f"`{call}DataOptions(resume_from_next_epoch=True))`" in str(caught.value)
    train(front_end, 1, lambda: DataLoader(Ids(6), 2), resume=True, resume_from_next_epoch=True)
    assert seen(epoch=0) == [] and seen(epoch=1) == list(range(6))


def test_the_report_counts_the_sources_of_a_mix(front_end):
    train(front_end, 2, lambda: DataLoader(shard(mix([Stream(8), Stream(100, 104)], [2, 1])), 3), epochs=1)
    counts = Counter()
    for row in notes("run-report"):
        counts.update({each["source"]: each["samples"] for each in row["sources"]})
    assert counts == {0: 8, 1: 4}


def test_a_loader_that_keeps_one_iterator_is_split(front_end):
    train(front_end, 2, lambda: Reusable(Ids(8), batch_size=2, shuffle=True))
    assert_once(seen(), [*range(8)] * 2)
