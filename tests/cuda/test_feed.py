"""The CUDA feed's bookkeeping, against a stand-in for a GPU that runs its streams only when told to."""

import ctypes
import gc
from collections import deque
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_data.connector.prepare import prepare_dataloader
from lightning_data.loaders.context import Context
from lightning_data.trainer import transfer
from lightning_data.workers.transport.cuda import CudaFeed
from tests.kit import Ids, Recorder, seen, trainer

DEVICE = torch.device("cpu")


class Event:
    def __init__(self, stream):
        self.stream, self.passed = stream, False

    def query(self):
        return self.passed

    def synchronize(self):
        while not self.passed:
            self.stream.work.popleft()()


class Stream:
    def __init__(self):
        self.work = deque()

    def record_event(self):
        event = Event(self)
        self.work.append(lambda: setattr(event, "passed", True))
        return event

    def wait_event(self, event):
        self.work.append(event.synchronize)

    def run(self):
        self.record_event().synchronize()


class Gpu:
    """A copy from page-locked memory reads it when its stream gets there, and holds no reference to it."""

    def __init__(self):
        self.main, self.side = Stream(), Stream()
        self.current, self.locked, self.registered, self.refuses = self.main, {}, 0, False
        self.side_copies, self.recorded, self.free = [], [], 2**30

    def cudaHostRegister(self, address, size, flags):
        self.registered += 1
        if not self.refuses:
            self.locked[address] = size
        return int(self.refuses)

    def cudaHostUnregister(self, address):
        del self.locked[address]

    def is_pinned(self, tensor):
        return any(0 <= tensor.data_ptr() - start < size for start, size in self.locked.items())

    def copy(self, tensor):
        out, address = torch.full_like(tensor, -1), tensor.data_ptr()
        self.current.work.append(lambda: ctypes.memmove(out.data_ptr(), address, out.nbytes))
        self.side_copies += [out.data_ptr()] * (self.current is self.side)
        return out

    @contextmanager
    def stream(self, stream):
        self.current = stream
        yield
        self.current = self.main


@pytest.fixture
def gpu(monkeypatch):
    gpu, to = Gpu(), torch.Tensor.to
    cuda = {"Stream": lambda _: gpu.side, "current_stream": lambda _: gpu.current, "stream": gpu.stream}
    cuda.update(device=lambda _: nullcontext(), cudart=lambda: gpu, mem_get_info=lambda _: (gpu.free, 2**30))
    tensor = {
        "is_pinned": lambda self: gpu.is_pinned(self),
        "pin_memory": lambda self: self,
        "record_stream": lambda self, stream: gpu.recorded.append((self.data_ptr(), stream)),
        "to": lambda self, *args, **how: gpu.copy(self) if how and gpu.is_pinned(self) else to(self, *args, **how),
    }
    for owner, replacements in ((torch.cuda, cuda), (torch.Tensor, tensor)):
        for name, replacement in replacements.items():
            monkeypatch.setattr(owner, name, replacement)
    monkeypatch.setattr(transfer, "has_feed", lambda device: True)
    yield gpu
    gc.collect()


class Pictures(Ids):
    def __getitem__(self, i):
        return {"picture": torch.full((2**18,), float(i)), "id": i}


def fed(feed, size):
    return prepare_dataloader(DataLoader(Pictures(size), num_workers=1), Context("val", feed=feed), lambda same: same)


@pytest.mark.parametrize("own_copy", [False, True])
def test_a_slab_is_used_again_only_after_the_gpu_has_read_it(gpu, own_copy):
    feed, copies = CudaFeed(DEVICE, False), []
    loader = fed(feed, 60)
    for batch in loader.outer:
        copies.append(batch["picture"].to(DEVICE, non_blocking=True) if own_copy else feed.copy(batch)["picture"])
        gpu.side.run() if own_copy else None
        if len(copies) % 10 == 0:
            gpu.main.run(), gpu.side.run()
    assert [each.unique().tolist() for each in copies] == [[i] for i in range(60)]
    assert gpu.registered < 30 and len(gpu.side_copies) == 60 * (not own_copy)
    del batch
    loader.release(), feed.close()
    assert not gpu.locked


def test_the_models_stream_waits_for_the_copy_and_owns_its_memory(gpu):
    feed = CudaFeed(DEVICE, False)
    (batch,) = fed(feed, 1).outer
    moved = feed.copy(SimpleNamespace), feed.copy(batch)
    assert moved[0] is SimpleNamespace and moved[1]["id"] is batch["id"] and moved[1]["picture"].max() == -1
    gpu.main.run()
    assert moved[1]["picture"].min() == 0 and gpu.recorded == [(moved[1]["picture"].data_ptr(), gpu.main)]


def test_memory_that_cannot_be_locked_is_asked_for_once_and_still_delivered(gpu):
    feed, gpu.refuses = CudaFeed(DEVICE, False), True
    assert [int(feed.copy(batch)["picture"].max()) for batch in fed(feed, 9).outer] == list(range(9))
    assert gpu.registered == 1 and not gpu.side_copies


def test_locked_memory_is_bounded(gpu, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2**24))
    kept = list(fed(CudaFeed(DEVICE, False), 9).outer)
    assert len(kept) == 9 and 0 < sum(gpu.locked.values()) <= 2**22


def corners(gpu, *hooks):
    class Corners(Recorder):
        def ids(self, batch):
            gpu.main.run(), gpu.side.run()
            return batch["picture"][:, -1]

    return type("Hooked", (Corners,), {hook.__name__: hook for hook in hooks})()


def test_slabs_stay_locked_from_epoch_to_epoch_and_hooks_see_the_host_batch(gpu):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        assert batch["picture"].is_pinned()
        return batch

    trainer(1, max_epochs=10).fit(corners(gpu, on_before_batch_transfer), DataLoader(Pictures(8), num_workers=1))
    assert seen() == [*range(8)] * 10 and len(gpu.side_copies) == 80
    assert gpu.registered < 25, "not three new ones in each epoch"


def test_a_transfer_hook_of_the_users_moves_the_batch(gpu):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return {"picture": batch["picture"].to(device, non_blocking=True)}

    trainer(1).fit(corners(gpu, transfer_batch_to_device), DataLoader(Pictures(8), num_workers=1))
    assert seen() == list(range(8)) and gpu.registered and not gpu.side_copies


def test_fast_paths_turns_it_off(gpu):
    trainer(1, options={"fast_paths": False}).fit(corners(gpu), DataLoader(Pictures(8), num_workers=1))
    assert seen() == list(range(8)) and not gpu.registered


@pytest.mark.parametrize("obstacle", [None, "not static", "too large", "collate", "hook"])
def test_a_small_table_moves_to_the_gpu_once_unless_the_user_would_notice(gpu, monkeypatch, obstacle):
    class First(Recorder):
        def ids(self, batch):
            return batch[0]

    class Looks(First):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch

    def run(tag, static):
        torch.manual_seed(0)
        collate = (lambda rows: [torch.stack([row[0] for row in rows])]) if obstacle == "collate" else None
        loader = DataLoader(Subset(TensorDataset(table), range(9)), 2, True, collate_fn=collate, num_workers=1)
        model = Looks(tag) if obstacle == "hook" else First(tag)
        trainer(1, max_epochs=3, options={"static_datasets": static}).fit(model, loader)

    table, moves, to = torch.arange(12), [], torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", lambda self, *a, **k: moves.append(self is table) or to(self, *a, **k))
    gpu.free = 100 if obstacle == "too large" else gpu.free
    run("plain", False), run("run", obstacle != "not static")
    assert seen() == seen("plain") and sum(moves) == (obstacle is None)


def test_the_gpu_gathers_no_index_that_is_negative(gpu, monkeypatch):
    class First(Recorder):
        def ids(self, batch):
            return batch[0]

    def select(self, dim, index):
        assert index.min() >= 0, "a device-side assert"
        return self[index]

    monkeypatch.setattr(torch.Tensor, "index_select", select)
    loader = DataLoader(Subset(TensorDataset(torch.arange(12)), range(-2, 2)), 2)
    trainer(1, options={"static_datasets": True}).fit(First(), loader)
    assert seen() == [10, 11, 0, 1]
