"""Ranks as threads of one process, without `torch.distributed`, as on XLA."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Sampler

from lightning_data import Trainer, shard, share
from lightning_data.ranks.through_strategy import StrategyRanks
from tests.kit import QUIET, Augmented, Ids, Recorder, Stream, assert_once, batches, note, notes, save_every, seen

RANKS = (0, 1)


class Meeting:
    def __init__(self):
        self.barrier = threading.Barrier(len(RANKS), timeout=4)
        self.slots = [None] * len(RANKS)

    def exchange(self, rank, kind, value):
        self.slots[rank] = kind, value
        self.barrier.wait()
        kinds, values = zip(*self.slots, strict=True)
        self.barrier.wait()
        assert len(set(kinds)) == 1, f"The ranks are in different collectives: {kinds}"
        return values


class ThreadStrategy(pl.strategies.ParallelStrategy):
    global_rank = local_rank = property(lambda self: self.rank)
    node_rank, world_size = 0, len(RANKS)
    root_device = torch.device("cpu")

    def __init__(self, rank, meeting):
        super().__init__()
        self.rank, self.meeting = rank, meeting

    def model_to_device(self):
        pass

    def barrier(self, name=None):
        self.meeting.exchange(self.rank, "barrier", None)

    def broadcast(self, obj, src=0):
        return self.meeting.exchange(self.rank, "broadcast", obj)[src]

    def all_gather(self, tensor, group=None, sync_grads=False):
        return torch.stack(self.meeting.exchange(self.rank, "gather", tensor.clone()))

    def reduce(self, tensor, group=None, reduce_op="mean"):
        total = self.all_gather(tensor).sum(0)
        return total / self.world_size if reduce_op == "mean" else total

    def post_backward(self, closure_loss):
        for parameter in self.model.parameters():
            parameter.grad = self.reduce(parameter.grad)


def launch(work, callbacks=list, **settings):
    """Runs `work(trainer)` on each rank, and returns their futures, finished."""
    meeting = Meeting()
    settings = {**QUIET, "enable_checkpointing": bool(callbacks()), **settings}
    trainers = [
        Trainer(devices=len(RANKS), strategy=ThreadStrategy(rank, meeting), callbacks=callbacks(), **settings)
        for rank in RANKS
    ]
    with ThreadPoolExecutor(len(RANKS)) as pool:
        return [pool.submit(work, trainer) for trainer in trainers]


def results(work, **settings):
    return [future.result() for future in launch(work, **settings)]


class Drawn(Sampler):
    """Draws lazily from all three global generators, and lets the other rank run in between."""

    def __len__(self):
        return 12

    def __iter__(self):
        left = torch.randperm(12).tolist()
        np.random.shuffle(left)
        while left:
            time.sleep(0.0005)
            yield left.pop(random.randrange(len(left)))


class Yielding(Augmented):
    def __getitem__(self, i):
        time.sleep(0.0005)
        return super().__getitem__(i)


@pytest.mark.parametrize("size", [0, 998, 999, 70_000])
def test_ranks_exchange_values_of_unequal_size_and_large_numbers(size):
    def work(trainer):
        rank = trainer.global_rank
        ranks = StrategyRanks(rank, len(RANKS), trainer.strategy.all_gather)
        return ranks.gather(b"x" * size * rank), ranks.all_reduce_max([2**40 + rank, -(2**40) - rank, rank == 1])

    assert results(work) == [([b"", b"x" * size], [2**40 + 1, -(2**40), 1])] * 2


def test_samples_are_split_and_reported():
    def work(trainer):
        trainer.fit(Recorder(), DataLoader(Ids(11), 2, shuffle=True))
        assert not torch.distributed.is_initialized()
        return trainer.data_report()

    for (row,) in results(work):
        assert (row["samples"], row["repeated"], row["dropped"]) == (12, 1, 0)
    assert [len(seen(rank=rank)) for rank in RANKS] == [6, 6]
    assert set(seen()) == set(range(11))


def test_a_random_sampler_gives_the_steps_of_one_device():
    results(lambda trainer: trainer.fit(Recorder(), DataLoader(Ids(12), 2, sampler=Drawn())), max_epochs=2)
    torch.manual_seed(0)
    Trainer(**{**QUIET, "max_epochs": 2}).fit(Recorder("alone"), DataLoader(Ids(12), 4, sampler=Drawn()))

    assert_once(seen(epoch=0), range(12))
    assert seen("alone", epoch=0) != seen("alone", epoch=1)
    for step in range(6):
        assert_once(seen(step=step), seen("alone", step=step))


def test_augmentation_differs_by_rank_and_repeats_with_the_seed():
    for tag in ("first", "second"):
        torch.manual_seed(0)
        results(lambda trainer, tag=tag: trainer.fit(Recorder(tag), DataLoader(Yielding(16), 2)), max_epochs=2)

    assert len({round(value % 1, 9) for value in seen("first")}) == 32
    for rank in RANKS:
        assert seen("first", rank=rank) == seen("second", rank=rank)


class SlowWrapper:
    """Like a strategy's device loader, it does some work in `iter`."""

    def __init__(self, loader, pause):
        self.loader, self.pause = loader, pause

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        time.sleep(self.pause)
        return iter(self.loader)


@pytest.mark.parametrize("dataset", [lambda: Yielding(8), lambda: shard(Stream(8))], ids=["indexable", "stream"])
def test_loading_leaves_the_global_generators_as_they_were(monkeypatch, dataset):
    def wrap(self, loader):
        return SlowWrapper(loader, 0.02 * (1 + self.rank))

    monkeypatch.setattr(ThreadStrategy, "process_dataloader", wrap)
    monkeypatch.setattr("lightning_data.trainer.trainer.move_on", lambda: None)  # the call's own draw, at its end
    before = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    results(lambda trainer: trainer.fit(Recorder(), DataLoader(dataset(), 2)), max_epochs=2)

    assert (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()) == before


class Measuring(Recorder):
    def validation_step(self, batch, batch_idx):
        self.log("mean", batch.float().mean(), sync_dist=True, batch_size=len(batch))


@pytest.mark.parametrize("n", [1, 7])
@pytest.mark.parametrize("make", [Ids, lambda n: shard(Stream(n))], ids=["indexable", "stream"])
def test_evaluation_counts_each_sample_once(make, n):
    metrics = results(lambda trainer: trainer.validate(Measuring(), DataLoader(make(n), 2), verbose=False))

    assert metrics == [[{"mean": pytest.approx((n - 1) / 2)}]] * 2


def test_share_builds_once_and_keeps_writes_private():
    def table():
        note("built")
        return torch.arange(2**16)

    class Sharing(Recorder):
        def setup(self, stage):
            self.table = share(table)
            self.table[self.global_rank] = -1

    def work(trainer):
        model = Sharing()
        trainer.fit(model, DataLoader(Ids(4), 2))
        return model.table[:3].tolist()

    assert results(work) == [[-1, 1, 2], [0, -1, 2]]
    assert len(notes("built")) == 1


def test_a_worker_can_start_while_another_rank_is_fetching():
    fetching, read = threading.Event(), threading.Event()

    class Waiting(Ids):
        def __getitem__(self, i):
            if i == 3:  # in rank 1's second batch
                fetching.set()
                read.wait(1)
            return i

    class Reading(Recorder):
        def on_train_batch_end(self, *_):
            if self.global_rank == 0:
                fetching.wait(1)
                note("read", ids=[int(i) for i in DataLoader(shard(Stream(2)), num_workers=2, timeout=2)])
                read.set()

    results(lambda trainer: trainer.fit(Reading(), DataLoader(Waiting(4), 1)))

    assert seen("read") == [0, 1, 0, 1]


@pytest.mark.parametrize("hook", ["prepare_data", "setup", "train_dataloader"])
def test_a_hook_that_fails_on_one_rank_fails_all(hook):
    class Data(pl.LightningDataModule):
        def fail_in(self, name):
            if name == hook and self.trainer.global_rank == 0:
                raise OSError("the disk is gone")

        def prepare_data(self):
            self.fail_in("prepare_data")

        def setup(self, stage):
            self.fail_in("setup")

        def train_dataloader(self):
            self.fail_in("train_dataloader")
            return DataLoader(Ids(4))

    failed, other = launch(lambda trainer: trainer.fit(Recorder(), Data()), callbacks=lambda: [save_every(1)])

    with pytest.raises(OSError, match="the disk is gone"):
        failed.result()
    with pytest.raises(RuntimeError, match=f"Rank 0 failed in .*{hook}.* with OSError: the disk is gone"):
        other.result()


@pytest.mark.parametrize("step", [2, 3, 4])
def test_a_resumed_run_goes_on_as_if_never_stopped(step):
    def fit(tag, path=None, **settings):
        def work(trainer):
            model = Recorder(tag)
            trainer.fit(model, DataLoader(Yielding(12), 2, sampler=Drawn()), ckpt_path=path)
            return model.weight.item()

        return results(work, max_epochs=2, **settings)

    whole = fit("whole", callbacks=lambda: [save_every(1)])
    torch.manual_seed(1)

    assert fit("resumed", f"ckpt/{step}.ckpt") == whole
    for rank in RANKS:
        assert batches("resumed", rank=rank) == batches("whole", rank=rank)[step:]
