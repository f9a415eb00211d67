"""A new stage needs only the `StreamStage` protocol to be split, reported and resumed."""

import pytest
from torch.utils.data import DataLoader, IterableDataset

from lightning_data import mix, shard
from lightning_data.objects.stream_stage import StreamStage
from lightning_data.workers.stream_states import with_counts_reset, without_counts
from tests.conformance import assert_resumes_anywhere
from tests.kit import Recorder, Stream, assert_once, notes, save_every, seen, trainer, warned
from tests.loaders.streams.test_mixing import ByEpoch, Offset


class Pairs(IterableDataset, StreamStage):
    """Groups consecutive items in pairs. Its state counts the pairs of the pass."""

    def __init__(self, source):
        self.source, self.counts = source, {"made": 0, "loaded": 0}

    def __iter__(self):
        self.counts = {"made": self.counts["loaded"], "loaded": 0}
        items = iter(self.source)
        for pair in zip(items, items, strict=False):
            self.counts["made"] += 1
            yield pair

    def state_dict(self):
        return {"paired": self.source.state_dict(), "made": self.counts["made"]}

    def load_state_dict(self, state):
        self.source.load_state_dict(state["paired"])
        self.counts["loaded"] = state["made"]

    def _source_streams(self):
        return [self.source]

    def _split_with(self, shard):
        return Pairs(shard(self.source))

    def _is_own_state(self, state):
        return isinstance(state, dict) and "paired" in state

    def _without_counts(self, state):
        return without_counts(self.source, state["paired"])

    def _with_counts_reset(self, state):
        return {"paired": with_counts_reset(self.source, state["paired"]), "made": 0}

    def _forget_loaded_counts(self):
        self.counts["loaded"] = 0


def flat(pairs):
    return next(iter(DataLoader([item for pair in pairs for item in pair], 2 * len(pairs))))


def both(wrap, size):
    return mix({"a": wrap(Offset(size)), "b": wrap(Offset(1000, 1000 + size))}, [1, 1])


def bare(stream):
    return stream


NESTINGS = {
    "shard(pairs(mix))": lambda size: shard(Pairs(both(bare, size))),
    "pairs(shard(mix))": lambda size: Pairs(shard(both(bare, size))),
    "shard(mix(pairs))": lambda size: shard(both(Pairs, size)),
    "mix(pairs(shard))": lambda size: both(lambda stream: Pairs(shard(stream)), size),
    "shard(mix(pairs(shard)))": lambda size: shard(both(lambda stream: Pairs(shard(stream)), size)),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("nesting", NESTINGS)
def test_it_is_split_once_reported_and_resumed_from_its_state(nesting, workers):
    def loader():
        return DataLoader(NESTINGS[nesting](96), 2, num_workers=workers, collate_fn=flat)

    (run := trainer(callbacks=[save_every(20)])).fit(Recorder("whole"), loader())
    assert_once(seen("whole"), [*range(96), *range(1000, 1096)])
    assert all(item % 2 == rank for rank in (0, 1) for item in seen("whole", rank=rank))  # split before pairing
    drawn = 48 if "mix(pairs" in nesting else 96
    sources = run.data_report()[0]["sources"]
    assert [(each["source"], each["samples"]) for each in sources] == [("a", drawn), ("b", drawn)]

    before = len(notes("read"))
    trainer().fit(Recorder("rest"), loader(), ckpt_path="ckpt/20.ckpt")
    assert all(seen("rest", rank=rank) == seen("whole", rank=rank)[80:] for rank in (0, 1))
    assert len(notes("read")) - before < before / 2
    assert not warned("train_dataloader ")


@pytest.mark.parametrize("nesting", ["shard(pairs(mix))", "shard(mix(pairs))"])
def test_it_resumes_at_every_step_on_two_ranks(nesting):
    assert_resumes_anywhere(lambda: DataLoader(NESTINGS[nesting](8), 2, collate_fn=flat), ranks=2)
    assert not warned("train_dataloader ")


def test_epochs_reach_its_source():
    class StatelessPairs(Pairs):
        state_dict = None

    trainer(1, max_epochs=2).fit(Recorder(), DataLoader(StatelessPairs(ByEpoch()), collate_fn=flat))
    assert seen(epoch=1) == [100, 100]


def test_counts_are_told_from_the_users_state_by_the_stages_in_the_stream():
    class Forwards(Stream):
        def __init__(self, stream):
            self.stream = stream

    stream = shard(Pairs(mix([Offset(8), Stream(8)], [1, 1])))
    next(iter(stream))
    state = stream.state_dict()
    assert without_counts(stream, state) == [{"at": 1}, None]
    assert without_counts(Forwards(stream), state) == [{"at": 1}, None]
    reset = with_counts_reset(stream, state)
    assert (reset["made"], reset["paired"]["taken"]) == (0, [0, 0])
    for look_alike in ({"source": 1, "by_rank": 2}, {"mixed": [1], "taken": [2]}):
        assert without_counts(Offset(8), look_alike) == with_counts_reset(Offset(8), look_alike) == look_alike
