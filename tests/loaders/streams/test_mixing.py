from collections import Counter
from itertools import count, islice

import pytest
from torch.utils.data import DataLoader, IterableDataset

from lightning_data import mix, shard
from tests.conformance import assert_resumes_anywhere
from tests.kit import (
    Ids,
    Recorder,
    Shuffled,
    SizedStream,
    Stream,
    assert_once,
    batches,
    note,
    notes,
    save_every,
    seen,
    trainer,
    warned,
)


class Offset(Stream):
    """Has a state, and notes what it reads."""

    at = 0

    def __iter__(self):
        while self.at < len(self.ids):
            self.at += 1
            note("read")
            yield self.ids[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class ByFiles(Stream):
    def shard(self, num_shards, index):
        note("parts", of=num_shards)
        return self.ids[index::num_shards]


class ByEpoch:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([100 * self.epoch] * 2)


class DatasetByEpoch(ByEpoch, IterableDataset):
    pass


def test_every_prefix_has_the_mix_and_it_ends_with_the_first_that_ends():
    items = list(mix({"a": count(), "off": [], "b": range(-1, -31, -1)}, {"b": 0.1**0.5, "a": 1, "off": 0}))
    share = 0.1**0.5 / (1 + 0.1**0.5)
    assert all(abs(sum(i < 0 for i in items[:n]) - n * share) < 1 for n in range(len(items)))
    assert [i for i in items if i < 0] == list(range(-1, -31, -1))


@pytest.mark.parametrize("workers", [0, 2])
def test_each_member_is_split_in_its_own_way_and_every_rank_gets_the_mix(workers):
    streams = {"small": SizedStream(48), "files": ByFiles(1000, 1100), "shuffled": Shuffled(2000, 2100)}
    (run := trainer()).fit(Recorder(), DataLoader(shard(mix(streams, [2, 1, 1])), 4, num_workers=workers))
    assert all(Counter(i // 1000 for i in batch) == {0: 2, 1: 1, 2: 1} for batch in batches())
    assert len(set(seen())) == len(seen()) == 96 and {"of": 2 * (workers or 1)} in notes("parts")
    assert run.data_report()[0]["sources"] == [
        {"source": "small", "samples": 48, "passes": 1},
        {"source": "files", "samples": 24, "passes": None},
        {"source": "shuffled", "samples": 24, "passes": None},
    ]
    assert not warned("train_dataloader ")


def test_a_source_smaller_than_a_batch_reaches_every_worker_and_the_report_shows_what_may_be_left():
    (run := trainer(1)).fit(Recorder(), DataLoader(shard(mix([range(400), range(-8, 0)], [49, 1])), 32, num_workers=2))
    assert_once(seen(), range(-8, 400))
    assert not run.data_report()[0]["dropped_is_exact"] and not warned("of a `mix`")


def test_the_report_counts_a_mix_that_a_packer_reads_or_that_has_no_loader():
    class Pairs(IterableDataset):
        def __init__(self, stream):
            self.stream = stream

        def __iter__(self):
            items = iter(self.stream)
            return map(sum, zip(items, items, strict=False))

    for loader in (
        DataLoader(Pairs(mix([Stream(6), Stream(9)], [3, 1])), 2),
        mix([[*DataLoader(Ids(6))], [*DataLoader(Ids(9))]], [3, 1]),
    ):
        (run := trainer(1)).fit(Recorder(), loader)
        assert [each["samples"] for each in run.data_report()[0]["sources"]] == [6, 2]


@pytest.mark.parametrize(
    ("streams", "workers", "settings"),
    [
        (lambda: [Shuffled(9), Shuffled(100, 120)], 0, {}),
        (lambda: [Offset(9), Shuffled(100, 120)], 2, {}),
        (lambda: [Offset(9), Offset(100, 140)], 0, {}),
        (lambda: [Offset(90), Shuffled(100, 140)], 0, {"limit_train_batches": 2, "max_epochs": 3}),
    ],
)
def test_it_resumes_anywhere(streams, workers, settings):
    assert_resumes_anywhere(lambda: DataLoader(shard(mix(streams(), [3, 2])), 4, num_workers=workers), **settings)
    assert not warned("train_dataloader ")


def test_members_with_a_state_resume_on_two_ranks_without_being_read_again():
    def loader():
        return DataLoader(shard(mix([Offset(900), Offset(1000, 1900)], [2, 1])), 4)

    trainer(max_steps=42, callbacks=[save_every(40)]).fit(Recorder("whole"), loader())
    before = len(notes("read"))
    trainer(max_steps=42).fit(Recorder("rest"), loader(), ckpt_path="ckpt/40.ckpt")
    assert all(seen("rest", rank=rank) == seen("whole", rank=rank)[160:] for rank in (0, 1))
    assert len(notes("read")) - before < before / 3


@pytest.mark.parametrize("wrap", [shard, lambda stream: stream])
def test_epochs_reach_the_members_unless_the_user_sets_them(wrap):
    class SetsOne(Recorder):
        def on_train_start(self):
            own.set_epoch(7)

    own = DatasetByEpoch()
    stream = wrap(mix([ByEpoch(), DatasetByEpoch(), own], [1, 1, 1]))
    trainer(1, max_epochs=2).fit(SetsOne(), DataLoader(stream, 3))
    assert seen(epoch=1) == [100, 100, 700] * 2
    stream.set_epoch(3)
    assert list(islice(stream, 3)) == [300] * 3


@pytest.mark.usefixtures("forked_workers")
def test_a_worker_without_an_item_of_one_source_warns():
    trainer(1).fit(
        Recorder(), DataLoader(shard(mix({"few": Stream(1), "b": Stream(10, 99)}, [1, 1])), 2, num_workers=2)
    )
    assert_once(seen(), [0, 10])
    assert len(warned("Source 'few' of a `mix` has no item for worker 1")) == 1


@pytest.mark.parametrize(
    ("streams", "weights", "message"),
    [
        ({"a": Stream(3)}, {"b": 1}, r"weights for \['b'\], and its sources are \['a'\]"),
        ({"a": Stream(3), "b": []}, [1, 2], "weight 2 for source 'b', which is empty"),
        ([Stream(3), Stream(3)], [1], "1 weights"),
        ([Stream(3), Ids(3)], [1, 1], "source 1 is a `Ids`.*use `MixSampler`"),
        ([DataLoader(Stream(3))], [1], "not their loaders"),
        (Stream(3), [1], "a list or dict of streams"),
    ],
)
def test_wrong_arguments_are_refused_with_their_values(streams, weights, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mix(streams, weights)
