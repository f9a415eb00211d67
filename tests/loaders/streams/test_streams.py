"""Streams are split without repeats, and epochs end together."""

import itertools
import pickle
import random

import pytest
import pytorch_lightning as pl
import torch
from torch.distributed import get_rank
from torch.utils.data import ChainDataset, DataLoader, get_worker_info

from lightning_data import shard
from lightning_data.loaders.batch import EmptyLoaderError
from tests.kit import (
    Ids,
    Recorder,
    Shuffled,
    SizedStream,
    Stream,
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
from tests.sources import ShuffleBuffer, UnseededGenerator


class OverWorkers(Shuffled):
    def __iter__(self):
        info = get_worker_info()
        return itertools.islice(super().__iter__(), info.id, None, info.num_workers)


class OverRanks(Shuffled):
    def __iter__(self):
        return itertools.islice(super().__iter__(), get_rank(), None, 2)


@pytest.mark.parametrize(
    ("kind", "workers"), [(Shuffled, 0), (Shuffled, 2), (ShuffleBuffer, 2), (UnseededGenerator, 2), (OverWorkers, 2)]
)
def test_each_item_comes_once_and_the_order_changes(kind, workers):
    def loader():
        torch.manual_seed(get_rank())
        return DataLoader(shard(kind(32)), 4, num_workers=workers, persistent_workers=kind is ShuffleBuffer)

    trainer(max_epochs=2).fit(Recorder(), loader)
    for epoch in (0, 1):
        assert_once(seen(epoch=epoch), range(32))
    assert seen(rank=0, epoch=0) != seen(rank=0, epoch=1)
    assert not warned("train_dataloader ") and not warned("shard(")


def test_steps_do_not_depend_on_ranks_or_workers():
    for ranks, workers in ((1, 0), (2, 2)):
        pl.seed_everything(0)
        trainer(ranks).fit(Recorder(f"on{ranks}"), DataLoader(shard(Shuffled(24)), 8 // ranks, num_workers=workers))
    assert [sorted(seen("on2", step=step)) for step in range(3)] == [sorted(batch) for batch in batches("on1")]


def test_a_stream_that_splits_over_ranks_is_not_split_again():
    trainer(max_epochs=2).fit(Recorder(), DataLoader(shard(OverRanks(32)), 4, num_workers=1))
    assert_once(seen(), [*range(32)] * 2)
    assert len(warned("not split over ranks again")) == 1


def narrow_to_worker(worker):
    info = get_worker_info()
    info.dataset.ids = info.dataset.ids[worker :: info.num_workers]


def test_a_stream_that_its_worker_init_fn_splits_is_not_split_again():
    trainer().fit(Recorder(), DataLoader(shard(Stream(32)), 4, num_workers=2, worker_init_fn=narrow_to_worker))
    assert_once(seen(), range(32))


def test_a_streams_own_shard_method_spares_the_reads():
    class Shardable(Stream):
        def shard(self, num_shards, index):
            return Shardable(index, len(self.ids), num_shards)

        def __iter__(self):
            for i in self.ids:
                note("read")
                yield i

    trainer().fit(Recorder(), DataLoader(shard(Shardable(32)), 4, num_workers=2))
    assert_once(seen(), range(32))
    assert len(notes("read")) == 32


def test_workers_that_read_different_orders_are_reported():
    class ByTime(Stream):
        def __iter__(self):
            return iter(random.Random().sample(self.ids, len(self.ids)))

    trainer(1).fit(Recorder(), DataLoader(shard(ByTime(1000)), 100, num_workers=2))
    assert len(warned("may repeat or miss")) == 1


class ByEpoch(SizedStream):
    name = "mine"

    def set_epoch(self, epoch):
        self.ids = range(100 * epoch, 100 * epoch + 8)


def test_shard_forwards_and_pickles():
    stream = pickle.loads(pickle.dumps(shard(ByEpoch(8))))
    stream.set_epoch(1)
    assert (len(stream), stream.name, list(stream)) == (8, "mine", list(range(100, 108)))
    assert shard(stream) is stream and not hasattr(shard(Stream(1)), "__len__")
    for wrong in (Ids(4), DataLoader(Stream(4))):
        with pytest.raises(TypeError, match=r"DataLoader\("):
            shard(wrong)


@pytest.mark.parametrize("wrap", [shard, lambda stream: ChainDataset([shard(stream)])])
def test_set_epoch_reaches_a_stream_in_persistent_workers(wrap):
    trainer(max_epochs=2).fit(Recorder(), DataLoader(wrap(ByEpoch(8)), 2, num_workers=1, persistent_workers=True))
    assert_once(seen(), [*range(8), *range(100, 108)])


@pytest.mark.parametrize("loader", [DataLoader(Stream(8), 4), torch.arange(8).view(2, 4)], ids=["stream", "iterable"])
def test_the_same_data_on_all_ranks_gets_one_warning(loader):
    run = trainer(max_epochs=2)
    run.fit(Recorder(), loader)
    assert len(warned("shard(")) == 1
    assert [(row["repeated"], row["advice"]) for row in run.data_report()] == [(16, "wrap its dataset in shard()")]


def test_a_stream_that_shuffles_and_splits_itself_needs_nothing():
    pl.seed_everything(0)
    trainer().fit(Recorder(), DataLoader(OverRanks(32), 4))
    assert_once(seen(), range(32))
    assert not warned("shard(")


def test_a_random_stream_seeded_by_rank_stays_different():
    class Noise(Stream):
        def __iter__(self):
            return (torch.rand(()) for _ in self.ids)

    def loader():
        torch.manual_seed(get_rank())
        return DataLoader(Noise(4), 2, num_workers=1)

    trainer().fit(Recorder(), loader)
    assert len(set(seen())) == 8


@pytest.mark.parametrize("kind", [Stream, SizedStream])
@pytest.mark.parametrize("settings", [{}, {"accumulate_grad_batches": 2}, {"limit_train_batches": 5}])
def test_uneven_streams_end_together_step_and_validate(kind, settings):
    run = trainer(max_epochs=2, **settings)
    run.fit(Validating(), lambda: DataLoader(kind(100, 112) if get_rank() else kind(28), 4), DataLoader(Ids(2)))
    steps = 2 if "accumulate_grad_batches" in settings else 3
    assert [len(notes("run", stage="train", rank=rank)) for rank in (0, 1)] == [6, 6]
    assert [record["step"] for record in notes("run", stage="val", rank=0)] == [steps, 2 * steps]
    assert run.data_report()[0]["dropped"] == 32


def test_a_rank_without_data_is_an_error():
    with raises(EmptyLoaderError, "Rank 1 has no data at all"):
        trainer().fit(Recorder(), lambda: DataLoader(Stream(0 if get_rank() else 8), 4))


class SizedOverWorkers(SizedStream):
    def __iter__(self):
        info = get_worker_info()
        return iter(self.ids[info.id :: info.num_workers])


@pytest.mark.parametrize(("drop_last", "samples", "dropped"), [(False, 12, 0), (True, 8, 4)])
def test_a_sized_stream_ends_with_its_data_and_validates_once(drop_last, samples, dropped):
    run = trainer(1, max_epochs=2)
    run.fit(Validating(), DataLoader(SizedOverWorkers(12), 4, num_workers=2, drop_last=drop_last), DataLoader(Ids(1)))
    assert len(seen(stage="train", epoch=1)) == samples
    assert [record["stage"] for record in notes("run", epoch=1)][-2:] == ["train", "val"]
    assert len(notes("run", stage="val")) == 2 and run.data_report()[0]["dropped"] == 2 * dropped


def test_a_length_ends_an_endless_stream():
    class Endless(SizedStream):
        def __iter__(self):
            return itertools.cycle(self.ids)

    trainer(1, max_epochs=2).fit(Recorder(), DataLoader(Endless(16), 4, num_workers=2))
    assert len(notes("run")) == 8


def test_a_sized_iterable_that_refills_one_buffer_is_not_read_ahead_and_may_end_early():
    class Refills:
        def __len__(self):
            return 5

        def __iter__(self):
            buffer = torch.zeros(1)
            return (buffer.fill_(i) for i in range(3))

    trainer(1, max_epochs=2).fit(Validating(), Refills(), DataLoader(Ids(1)))
    assert seen(stage="train") == [0, 1, 2] * 2 and len(notes("run", stage="val")) == 2


def test_a_generator_goes_on_over_limited_epochs():
    trainer(1, max_epochs=2, limit_train_batches=2).fit(Recorder(), (torch.tensor([i]) for i in range(9)))
    assert seen() == [0, 1, 2, 3]


def test_the_length_is_read_each_epoch_and_iter_is_called_once_after_the_hook():
    class Grows(SizedStream):
        def __iter__(self):
            note("iter")
            return super().__iter__()

    class Sets(Validating):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.ids = range((4, 6, 2)[self.current_epoch])

    trainer(1, max_epochs=3).fit(Sets(), DataLoader(Grows(1), num_workers=1), DataLoader(Ids(1)))
    assert [record["step"] for record in notes("run", stage="val")] == [4, 10, 12]
    assert len(notes("iter")) == 3


class OverWorkers(Stream):
    def __iter__(self):
        return iter(self.ids[get_worker_info().id :: get_worker_info().num_workers])


@pytest.mark.parametrize("kinds", [(Stream, OverWorkers), (OverWorkers, Stream)])
def test_a_chain_whose_members_split_in_different_ways(kinds):
    chain = ChainDataset([kinds[0](20), kinds[1](20, 40)])
    trainer().test(Recorder(), DataLoader(shard(chain), 2, num_workers=2), verbose=False)
    assert_once(seen(), range(40))


def test_a_stream_that_splits_itself_is_recognised_by_any_part_of_its_items():
    class Prompts(Stream):
        def __iter__(self):
            return ({"tokens": [*range(20), i]} for i in self.ids[get_rank() :: 2])

    loader = DataLoader(shard(Prompts(16)), 2, collate_fn=lambda rows: torch.tensor([r["tokens"][-1] for r in rows]))
    trainer().fit(Recorder(), loader)
    assert_once(seen(), range(16))


def test_one_sharded_stream_can_be_read_by_two_loaders_at_once():
    stream = shard(Stream(24))
    trainer(val_check_interval=2).fit(Validating(), DataLoader(stream, 2), DataLoader(stream, 5))
    assert_once(seen(stage="train"), range(24))


def test_workers_that_each_read_the_whole_stream_are_reported():
    run = trainer(1)
    run.fit(Recorder(), DataLoader(Stream(8), 2, num_workers=2))
    (row,) = run.data_report()
    assert len(warned("shard(")) == 1 and (row["samples"], row["repeated"]) == (16, 8) and "shard" in row["advice"]


@pytest.mark.parametrize("workers", [0, 2])
def test_ranks_whose_streams_part_later_in_the_epoch_are_reported(workers):
    def build():
        stream = Stream(600)
        stream.ids = [i for i in stream.ids if i != 100 or torch.distributed.get_rank()]
        return DataLoader(shard(stream), 4, num_workers=workers)

    trainer().fit(Recorder(), build)
    assert warned("different ones near item")
