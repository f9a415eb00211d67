"""A mix resumes exactly whatever its sources are, and takes new weights at a resume."""

import io
import os
import pickle
import random
import warnings
from collections import Counter
from itertools import count, islice
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_data import DataConnector, mix, shard
from lightning_data.checkpoint import envelope
from tests.kit import Recorder, Shuffled, Stream, save_every, seen, trainer, warned
from tests.loops.front_ends import in_own_loop

pytestmark = pytest.mark.usefixtures("forked_workers")


class Cursor(Stream):
    """Goes on where the last pass left it."""

    at = 0
    reads = 0

    def __iter__(self):
        while self.at < len(self.ids):
            self.at += 1
            Cursor.reads += 1
            yield self.ids[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class StartsOver(Stream):
    """Uses a loaded state once, and has none before it is read."""

    start = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for self.at in range(start, len(self.ids)):  # noqa: B020
            yield self.ids[self.at]

    def state_dict(self):
        return {"start": self.at + 1}

    def load_state_dict(self, state):
        self.start = state["start"]


class KeepsItsStart(Cursor):
    start = 0

    def __iter__(self):
        for self.at in range(self.start + 1, len(self.ids) + 1):  # noqa: B020
            yield self.ids[self.at - 1]

    def load_state_dict(self, state):
        self.start = self.at = state["at"]


class LosesBuffer(Cursor):
    def __iter__(self):
        buffer, rng = [], random.Random(0)
        for item in super().__iter__():
            buffer.append(item)
            if len(buffer) > 3:
                yield buffer.pop(rng.randrange(4))
        yield from buffer


class HoldsGenerator(Stream):
    def __init__(self, *bounds):
        super().__init__(*bounds)
        self.rng = random.Random(3)

    def __iter__(self):
        yield from self.rng.sample(self.ids, len(self.ids))


class Augments(Cursor, HoldsGenerator):
    def __iter__(self):
        return (item + 10_000 * self.rng.randrange(100) for item in Cursor.__iter__(self))


class Shardable(Cursor):
    def shard(self, num_shards, index):
        return Shardable(self.ids.start + index, self.ids.stop, num_shards)


class Repeats(IterableDataset):
    """A wrapper of the user's, which opens its stream again and again."""

    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        while True:
            yield from self.stream


def bare(stream):
    return stream


def run(loader, state=None, steps=None, epochs=2, every=None):
    """Trains in a plain loop. Returns the batches and, by step, states that were saved. A warning is an error."""
    torch.manual_seed(0)
    loader, batches, states = DataConnector().prepare_dataloader(loader), [], {}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(mix|stream|samples)")
        first = 0
        if state is not None:
            loader.load_state_dict(state := torch.load(io.BytesIO(state), weights_only=True))
            first = state["epoch"]
        for epoch in range(first, epochs):
            loader.set_epoch(epoch)
            for batch in loader:
                batches.append(batch.tolist())
                if len(batches) == steps or (every and len(batches) % every == 0):
                    torch.save(loader.state_dict(), file := io.BytesIO())
                    states[len(batches)] = file.getvalue()
                if len(batches) == steps:
                    return batches, states
    return batches, states


def assert_resumes(make, state=None, every=1, **settings):
    batches, states = run(make(), state, every=every, **settings)
    for step, saved in states.items():
        assert run(make(), saved, **settings)[0] == batches[step:], f"stopped at step {step}"
    return batches, states


def by_source(batches):
    items = [item for batch in batches for item in batch]
    return [[item % 1000 for item in items if item // 1000 == source] for source in range(3)]


RARE = [Cursor, StartsOver, KeepsItsStart, LosesBuffer, Shuffled, HoldsGenerator, Augments]


@pytest.mark.parametrize(("kind", "wrap"), [*zip(RARE, [bare] * 7), *zip([*RARE, Shardable], [shard] * 8)])  # noqa: B905
def test_a_rare_source_resumes_exactly_in_this_epoch_and_the_next(kind, wrap):
    assert_resumes(lambda: DataLoader(wrap(mix([Cursor(30), kind(1000, 1011)], [6, 1])), 4), every=3, epochs=3)


def by_worker(items):
    return torch.tensor(items) + 100 * get_worker_info().id


@pytest.mark.parametrize(
    ("wrap", "kinds"),
    [(bare, [Cursor, StartsOver, KeepsItsStart]), (bare, [LosesBuffer, Cursor]), (shard, [StartsOver, KeepsItsStart])],
)
def test_persistent_workers_carry_no_loaded_state_into_the_next_epoch(wrap, kinds):
    def make():
        sources = [kind(1000 * at, 1000 * at + 20) for at, kind in enumerate(kinds)]
        stream = wrap(mix(sources, [4, 1, 1][: len(kinds)]))
        return DataLoader(stream, 4, num_workers=2, persistent_workers=True, collate_fn=by_worker)

    assert_resumes(make, every=9, epochs=3)


def test_a_source_that_was_left_at_its_very_end_is_not_said_to_be_empty():
    batches, _ = assert_resumes(lambda: DataLoader(mix([Cursor(4), Stream(1000, 1003)], [1, 1]), 2))
    assert batches == [[0, 1000], [1, 1001], [2, 1002], [3]] * 2


def test_a_state_is_used_up_by_an_iterator_that_is_never_read():
    first, second = (shard(mix([Cursor(30), Stream(1000, 1030)], [1, 1])) for _ in range(2))
    list(islice(first, 5))
    second.load_state_dict(first.state_dict())
    iter(second)  # as a `StatefulDataLoader` does when its state is that of a finished epoch
    assert list(islice(second, 4)) == list(islice(first, 4)) == [3, 1000, 4, 1001]


def test_a_state_that_cannot_be_exact_is_warned_of_where_nothing_reads_the_stream_again():
    first, second = (mix([Cursor(30), Shuffled(1000, 1030)], [1, 1]) for _ in range(2))
    list(islice(first, 9))
    second.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="has no `state_dict` and draws random numbers"):
        next(iter(second))


@pytest.mark.parametrize(("kind", "workers"), [(Cursor, 0), (Stream, 0), (Cursor, 2), (Stream, 2), (Shardable, 0)])
def test_new_weights_hold_from_each_resume_on_and_every_source_goes_on(kind, workers):
    def make(weights):
        sources = [kind(1000 * source, 1000 * source + 900) for source in range(3)]
        return DataLoader(shard(mix(sources, weights)), 10, num_workers=workers)

    state, trained = None, []
    for weights in ([7, 3, 0], [3, 4, 3], [0, 9, 1], [0, 9, 1], [5, 0, 5]):
        batches, states = run(make(weights), state, steps=5)
        assert all(list(map(len, by_source([batch]))) == weights for batch in batches)
        state, trained = states[5], trained + batches
    for items in by_source(trained):
        for worker in range(workers or 1):
            own = [item for item in items if item % (workers or 1) == worker]
            assert own == list(range(worker, 900, workers or 1))[: len(own)]


@pytest.mark.parametrize("kind", [Shuffled, HoldsGenerator, LosesBuffer, StartsOver])
@pytest.mark.parametrize("wrap", [bare, shard])
def test_a_source_keeps_its_order_when_weights_go_to_and_from_zero(kind, wrap):
    def make(weights):
        return DataLoader(wrap(mix([Cursor(99), kind(1000, 1030), Cursor(2000, 2099)], weights)), 4)

    whole, states = run(make([0, 1, 1]), epochs=1, every=7)
    paused, states = run(make([1, 0, 1]), states[7], steps=7)
    rest, _ = assert_resumes(lambda: make([1, 2, 1]), states[7], every=9)
    assert by_source(whole[:7] + paused + rest)[1][:30] == by_source(whole)[1]


def test_new_weights_do_not_make_sources_with_a_state_be_read_again():
    def make(weights):
        return DataLoader(shard(mix([Cursor(900), Cursor(1000, 1900), Cursor(2000, 2900)], weights)), 10)

    _, states = run(make([1, 1, 0]), steps=60)
    Cursor.reads = 0
    run(make([1, 0, 1]), states[60], steps=1)
    assert Cursor.reads < 60


def test_a_worker_that_has_ended_stays_so_under_new_weights():
    def make(weights):
        return DataLoader(shard(mix([Stream(99), Stream(1000, 1007)], weights)), 2, num_workers=2)

    whole, states = run(make([1, 1]), epochs=1, every=1)
    assert whole[6:] == [[6, 1006], [7], [8]]
    rest, _ = run(make([1, 0]), states[8], steps=2)
    assert rest == [[8, 10], [12, 14]]


def test_windows_on_running_iterators_are_read_again_by_the_weights_of_their_time():
    def fit(tag, weights, steps, path=None):
        loader = DataLoader(mix([count(), count(1000)], weights), 4)
        settings = {"max_epochs": -1, "max_steps": steps, "limit_train_batches": 3, "callbacks": [save_every(1)]}
        trainer(1, **settings).fit(Recorder(tag), loader, ckpt_path=path)

    fit("a", [3, 1], 4)
    fit("b", [1, 3], 9, "ckpt/4.ckpt")
    fit("c", [1, 1], 11, "ckpt/9.ckpt")
    assert [len(by_source([seen(tag)])[0]) for tag in "abc"] == [12, 5, 4]
    assert all(items == list(range(len(items))) for items in by_source(map(seen, "abc")))
    assert not warned("train_dataloader ")


@pytest.mark.parametrize("nesting", ["shard(mix)", "shard(wrapper(mix))"])
def test_ranks_with_workers_take_new_weights(nesting):
    def fit(tag, weights, steps, path=None):
        stream = mix([Cursor(900), Shuffled(1000, 1900)], weights)
        loader = DataLoader(shard(stream if nesting == "shard(mix)" else Repeats(stream)), 4, num_workers=2)
        trainer(max_steps=steps, callbacks=[save_every(1)]).fit(Recorder(tag), loader, ckpt_path=path)

    fit("a", [3, 1], 5)
    fit("b", [1, 3], 12, "ckpt/5.ckpt")
    assert Counter(item // 1000 for item in seen("b")) == {0: 14, 1: 42}
    assert len(set(seen("a") + seen("b"))) == 96 and not warned("train_dataloader ")


def test_new_weights_are_refused_where_the_turns_of_the_mix_cannot_be_traced():
    class Joins(DataLoader):
        def __iter__(self):
            batches = super().__iter__()
            return map(torch.cat, zip(batches, batches, strict=False))

    def make(weights, kind=Joins, size=2):
        return kind(shard(Repeats(mix([Stream(99), Stream(1000, 1099)], weights))), size)

    _, states = run(make([1, 1]), steps=3)
    with pytest.raises(RuntimeError, match="other weights for its `mix`, since `Joins` reads it in its own way"):
        run(make([1, 2]), states[3], steps=1)
    _, states = run(make([1, 1], DataLoader), steps=3)
    with pytest.raises(RuntimeError, match="batch size have changed too"):
        run(make([1, 2], DataLoader, 3), states[3], steps=1)


@pytest.mark.parametrize("weights", [{"web": 8, "code": 1, "math": 1, "new": 1}, {"web": 8, "math": 1, "code": 1}])
def test_other_sources_are_refused_inside_an_epoch(weights):
    def make(weights):
        firsts = {"web": 0, "code": 1000, "math": 2000, "new": 3000}
        return DataLoader(shard(mix({name: Cursor(firsts[name], 9999) for name in weights}, weights)), 2)

    _, states = run(make({"web": 8, "code": 1, "math": 1}), steps=30)
    with pytest.raises(RuntimeError, match=r"list of mixed sources was \['web', 'code', 'math'\] and is now"):
        run(make(weights), states[30], steps=1)


def test_a_state_without_weights_goes_on_as_in_checkpoint_format_2():
    first, second = (mix([Cursor(30), Stream(1000, 1030)], [2, 1]) for _ in range(2))
    items = iter(first)
    list(islice(items, 8))
    second.load_state_dict({name: first.state_dict()[name] for name in ("mixed", "taken")})
    assert list(second) == list(items)


def test_a_stream_that_shards_itself_resumes_from_the_state_of_its_part():
    batches, states = assert_resumes(lambda: DataLoader(shard(Shardable(60)), 4), every=4)
    Cursor.reads = 0
    assert run(DataLoader(shard(Shardable(60)), 4), states[12], steps=1)[0] == [batches[12]]
    assert Cursor.reads < 30
    assert_resumes(lambda: DataLoader(shard(Shardable(21)), 3, num_workers=2, persistent_workers=True), every=5)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors")
def test_sources_cost_no_descriptors():
    before = len(os.listdir("/proc/self/fd"))
    stream = shard(mix([range(10 * source, 10 * source + 10) for source in range(300)], [1] * 300))
    loader = DataConnector().prepare_dataloader(DataLoader(stream, 32))
    assert len(set(next(iter(loader)).tolist())) == 32
    sent = ForkingPickler.dumps(stream)  # as to a spawned worker
    assert len(os.listdir("/proc/self/fd")) < before + 20
    assert list(islice(pickle.loads(sent), 2)) == [0, 10]


@pytest.mark.parametrize("path", ["data.txt", b"data.txt"])
def test_a_string_is_not_sharded(path):
    with pytest.raises(TypeError, match=r"characters of b?'data.txt'.*a list of paths"):
        shard(path)


def test_a_rank_without_a_state_of_its_own_resumes_beside_one_that_replays_its_last_pass():
    def make():
        stream = Cursor(40)
        stream.rng = random.Random(0)
        return DataLoader(shard(stream), 2)

    def save(prepare, rank):
        loader = prepare(make())
        list(islice(loader, 5))
        loader.set_epoch(1)
        torch.save(loader.state_dict(), f"state{rank}")

    def resume(prepare, rank):
        loader = prepare(make())
        loader.load_state_dict(torch.load("state0"))
        assert len(list(islice(loader, 2))) == 2

    in_own_loop("plain", 2, save)
    state = torch.load("state0")
    state["loaders"][1] = None  # as when that rank was too late for the checkpoint
    torch.save(envelope.seal({name: value for name, value in state.items() if name != "checksum"}), "state0")
    in_own_loop("plain", 2, resume)
