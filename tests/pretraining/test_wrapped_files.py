"""A `FileStream` that other code iterates: it splits itself, and resumes on the same shape only."""

import copy
import pickle
from collections import Counter
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_data import mix, pack, shard
from tests.kit import Recorder, Stream, assert_once, note, raises, save_every, seen, trainer
from tests.loops.front_ends import evaluate, on_ranks
from tests.pretraining.corpus import (
    Passes,
    PassesState,
    all_tokens,
    cases,
    document,
    fit,
    items,
    jitter,
    our_warnings,
    steps,
    stream,
    tokens_of,
)


class OwnIter(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def stateful(dataset, **settings):
    """Only `tests/ecosystem` has torchdata."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, **settings)


WAYS = {
    "wrapper": lambda files, **settings: DataLoader(Passes(files), **settings),
    "wrapper with a state": lambda files, **settings: DataLoader(PassesState(files), **settings),
    "sharded wrapper": lambda files, **settings: DataLoader(shard(Passes(files)), **settings),
    "sharded wrapper with a state": lambda files, **settings: DataLoader(shard(PassesState(files)), **settings),
    "mix": lambda files, **settings: DataLoader(shard(mix([files, Stream(1000, 2000)], [3, 1])), **settings),
    "subclass": OwnIter,
    "torchdata": stateful,
}


@cases("workers", 2, 0)
@cases("way", "wrapper", "wrapper with a state", "sharded wrapper", "sharded wrapper with a state", "subclass")
def test_each_item_comes_once(way, workers):
    evaluate("trainer", 2, lambda: WAYS[way](stream(), batch_size=2, num_workers=workers))
    assert_once(seen(), items())
    assert all("sharded" in way and "remove the wrapper" in text for text in our_warnings())


@cases("workers", 0, 2)
@cases("way", "wrapper with a state", "wrapper", "sharded wrapper", "sharded wrapper with a state", "mix", "subclass")
def test_it_resumes_on_the_same_shape_and_refuses_another(way, workers):
    def make():
        return WAYS[way](stream(transform=jitter), batch_size=2, num_workers=workers)

    fit("whole", make(), 2, max_epochs=2, callbacks=[save_every(5)])
    assert max(Counter(map(int, seen("whole", epoch=0))).values()) == 1
    assert list(map(int, seen("whole", epoch=0, rank=0))) != list(map(int, seen("whole", epoch=1, rank=0)))
    fit("rest", make(), 2, 5, max_epochs=2)
    assert steps("rest") == steps("whole", 5) and ("sharded" in way or not our_warnings())
    with raises(RuntimeError, "Cannot resume"):
        fit("other", make(), 1, 5)


@cases("way", "mix", "wrapper with a state")
@cases("workers", 0, 2)
def test_an_endless_one_resumes_in_limited_epochs(way, workers):
    def make():
        return WAYS[way](
            stream(transform=jitter, repeat=True), batch_size=2, num_workers=workers, persistent_workers=workers > 0
        )

    flags = {"max_epochs": 3, "limit_train_batches": 3}
    fit("whole", make(), callbacks=[save_every(1)], **flags)
    for step in (3, 5):
        fit(f"from{step}", make(), 1, step, **flags)
        assert steps(f"from{step}") == steps("whole", step)
    assert not our_warnings()


def test_packed_files_that_are_restored_at_their_end_begin_a_new_pass():
    first, second = (pack(stream(transform=document), 8, split=False) for _ in range(2))
    rows = iter(first)
    given = list(islice(rows, 20))
    second.load_state_dict(first.state_dict())
    for found in (given + list(second), list(second)):
        assert_once(tokens_of(found).tolist(), all_tokens(items()))


@pytest.mark.parametrize("workers", [0, 2])
def test_plain_torch_splits_it(workers):
    def program():
        for batch in DataLoader(stream(transform=jitter), 2, num_workers=workers):
            note("run", ids=batch.tolist())

    on_ranks(2, program)
    assert_once(map(int, seen()), items())
    assert len({each % 1 for each in seen()}) == len(items())


@cases("way", "wrapper", "subclass")
def test_ranks_with_other_lists_are_refused(way):
    with raises(RuntimeError, "other files on rank 1 than on rank 0"):
        trainer().fit(Recorder(), lambda: WAYS[way](stream(range(torch.distributed.get_rank(), 7)), batch_size=2))


def test_a_state_of_other_files_is_refused():
    first = stream()
    next(iter(first))
    other = stream(range(1, 8))
    with pytest.raises(RuntimeError, match="another list"):
        other.load_state_dict(first.state_dict())
        list(other)


def test_a_stream_that_was_looked_at_can_be_sent_to_workers():
    rows = pack(stream(transform=document), 4)
    next(iter(rows))
    assert len(list(pickle.loads(pickle.dumps(rows)))) == len(list(copy.deepcopy(rows))) == len(list(rows))
