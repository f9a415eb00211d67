"""The real `XLAStrategy` on two CPU devices. Each test is one or two launches, so each checks several things."""

import os
import threading
import time
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Sampler, TensorDataset
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from lightning_data import shard, share
from tests import kit
from tests.kit import Augmented, Ids, Recorder, Stream, assert_once, batches, note, notes, seen

RANKS = (0, 1)


def trainer(**settings):
    return kit.trainer(strategy="xla", accelerator="tpu", **settings)


class OnXla(Recorder):
    def record(self, stage, batch, **more):
        return super().record(stage, batch, device=self.ids(batch).device.type, pid=os.getpid(), **more)

    def on_train_epoch_start(self):
        outer = self.trainer.train_dataloader
        wrapped = isinstance(outer, MpDeviceLoader) and isinstance(outer._loader, DataLoader)
        note("wrapped", once=wrapped)

    def on_train_end(self):
        note("weights", of=self.tag, value=self.weight.item())


class Measuring(OnXla):
    def validation_step(self, batch, batch_idx):
        self.record("val", batch)
        self.log("mean", batch.float().mean(), sync_dist=True, batch_size=len(batch))


class Rotating(Sampler):
    epoch = 0

    def __init__(self, n):
        self.n = n

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.n

    def __iter__(self):
        return ((i + self.epoch) % self.n for i in range(self.n))


class ByEpoch(Ids):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, i):
        return 100 * self.epoch + i


class Slow(Ids):
    def __getitem__(self, i):
        time.sleep(0.005)
        return i


class Broken(Ids):
    def __getitem__(self, i):
        if i in (8, 9):
            raise KeyError("no such record")
        return i


def test_passed_loaders_are_split_measured_exactly_and_reported():
    def validation():
        note("built")
        return DataLoader(Ids(7), 2)

    offset = 1000
    loader = DataLoader(Ids(15), 2, shuffle=True, collate_fn=lambda ids: torch.tensor(ids) + offset)
    run = trainer(max_epochs=2, num_sanity_val_steps=1)
    run.fit(Measuring(), loader, validation)

    assert isinstance(run.strategy, pl.strategies.XLAStrategy)
    assert {record["device"] for record in notes("run")} == {"xla"}
    assert os.getpid() not in {record["pid"] for record in notes("run")}
    assert notes("wrapped") == [{"once": True}] * 4
    assert len(notes("built")) == 2
    for epoch in (0, 1):
        shares = [seen(stage="train", epoch=epoch, rank=rank) for rank in RANKS]
        assert [len(ids) for ids in shares] == [8, 8]
        assert {*shares[0], *shares[1]} == set(range(offset, offset + 15))
    assert seen(stage="train", epoch=0, rank=0) != seen(stage="train", epoch=1, rank=0)
    assert float(run.callback_metrics["mean"]) == pytest.approx(3.0)
    report = {row["stage"]: row for row in run.data_report()}
    assert (report["train"]["samples"], report["train"]["repeated"], report["train"]["dropped"]) == (32, 2, 0)
    assert report["val"]["samples"] - report["val"]["repeated"] == 14
    assert len(report["train"]["wait_share"]) == 2


def mapping_of(tensor):
    """The file behind a tensor's memory, and the kB of it that this mapping has copied."""
    inode = None
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):
            start, end = (int(bound, 16) for bound in first.split("-"))
            inode = int(rest[3]) if start <= tensor.data_ptr() < end else None
        elif first == "Anonymous:" and inode is not None:
            return {"inode": inode, "copied": int(rest[0])}


def table():
    note("table")
    return torch.arange(2**21)


class Data(pl.LightningDataModule):
    def prepare_data(self):
        note("prepared")

    def setup(self, stage):
        self.table = share(table)
        note("mapped", total=int(self.table.sum()), **mapping_of(self.table))

    def train_dataloader(self):
        note("built", rank=self.trainer.global_rank)
        return DataLoader(ByEpoch(8), 2, sampler=Rotating(8), num_workers=1, persistent_workers=True)

    def val_dataloader(self):
        return DataLoader(shard(Stream(5)), 2)


def assert_one_copy():
    first, second = notes("mapped")
    assert len(notes("table")) == 1
    assert first == second
    assert first["total"] == sum(range(2**21))
    assert first["inode"] and first["copied"] < 64


def test_hooks_run_once_hear_of_epochs_and_share_one_copy():
    run = trainer(max_epochs=3)
    run.fit(Measuring(), Data())

    assert len(notes("prepared")) == 1
    assert_once([record["rank"] for record in notes("built")], RANKS)
    assert notes("wrapped") == [{"once": True}] * 6
    for epoch in range(3):
        for step in (0, 1):
            wanted = [100 * epoch + (i + epoch) % 8 for i in range(4 * step, 4 * step + 4)]
            assert_once(seen(stage="train", step=2 * epoch + step), wanted)
    assert float(run.callback_metrics["mean"]) == pytest.approx(2.0)
    assert_one_copy()


class Predicting(OnXla):
    def ids(self, batch):
        return batch[0]

    def predict_step(self, batch, batch_idx):
        return batch[0] * 2

    def on_predict_start(self):
        whole = self.trainer.predict_dataloaders.dataset.tensors[0]
        note("mapped", total=int(whole.sum()), **mapping_of(whole))


def test_a_passed_callable_shares_one_copy_and_predictions_come_back_in_order():
    def loader():
        return DataLoader(TensorDataset(share(table)), 2, sampler=range(7))

    predictions = trainer(options={"gather_predictions": True}).predict(Predicting(), loader)

    assert torch.cat(predictions).tolist() == list(range(0, 14, 2))
    assert_one_copy()


def test_resume_counts_the_batches_consumed_and_not_those_read_ahead():
    def fit(tag, path=None, **settings):
        trainer(max_epochs=2, **settings).fit(OnXla(tag), DataLoader(Augmented(24), 2, shuffle=True), ckpt_path=path)
        return [record["value"] for record in notes("weights", of=tag)]

    whole = fit("whole", callbacks=[kit.save_every(2)])
    torch.manual_seed(1)
    resumed = fit("resumed", "ckpt/2.ckpt")

    for rank in RANKS:
        assert len(batches("whole", rank=rank)) == 12
        assert batches("resumed", rank=rank) == batches("whole", rank=rank)[2:]
    assert resumed == whole
    assert whole[0] == whole[1] != 1


class Tidy(OnXla):
    def on_train_end(self):
        self.trainer.strategy.barrier()
        readers = [thread.name for thread in threading.enumerate() if "_loader_worker" in thread.name]
        note("left", readers=readers)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_epoch_cut_short_stops_its_reader_and_the_next_starts_afresh(workers):
    loader = DataLoader(Slow(400), 2, num_workers=workers, persistent_workers=bool(workers))
    trainer(max_epochs=4, limit_train_batches=2).fit(Tidy(), loader)

    for epoch in range(4):
        assert_once(seen(epoch=epoch), range(8))
    assert notes("left") == [{"readers": []}] * 2


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_of_the_dataset_fails_the_run(workers):
    """On both ranks in one step: a rank that fails alone leaves the other waiting in its collective."""
    with pytest.raises(KeyError, match="no such record") as caught:
        trainer().fit(OnXla(), DataLoader(Broken(16), 1, num_workers=workers))

    assert "index 8" in "".join([str(caught.value), *caught.value.__notes__])
    assert_once(seen(), range(8))


class BrokenStream(Stream):
    def __iter__(self):
        yield from self.ids
        raise KeyError("no such record")


def test_an_exception_of_a_stream_is_not_taken_for_its_end():
    with pytest.raises(KeyError, match="no such record"):
        trainer().fit(OnXla(), DataLoader(shard(BrokenStream(8)), 2))


def test_workers_that_cannot_start_fail_the_run():
    def loader():
        dataset = Ids(8)
        dataset.lock = threading.Lock()
        return DataLoader(dataset, 2, num_workers=1, multiprocessing_context="spawn")

    with pytest.raises(TypeError, match="Cannot start the workers"):
        trainer().fit(OnXla(), loader)


class Failing(OnXla):
    def __init__(self, hook):
        super().__init__()
        self.hook = hook

    def fail_in(self, hook):
        if hook == self.hook and self.global_rank == 1:
            raise OSError("the disk is gone")

    def setup(self, stage):
        self.fail_in("setup")

    def train_dataloader(self):
        self.fail_in("train_dataloader")
        return DataLoader(Ids(8), 2)


@pytest.mark.parametrize("hook", ["setup", "train_dataloader"])
def test_a_hook_that_fails_on_one_rank_fails_all(hook):
    with pytest.raises(RuntimeError, match=f"Rank 1 failed in .*{hook}.* with OSError: the disk is gone"):
        trainer().fit(Failing(hook))
