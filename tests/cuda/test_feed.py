"""The CUDA feed's bookkeeping, against a stand-in for a GPU that runs its streams only when told to."""

import ctypes
import gc
from collections import deque
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from pytorch_lightning.plugins import Precision
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_data.connector.prepare import prepare_dataloader
from lightning_data.iteration.step_guard import StepGuard
from lightning_data.loaders.batch import ReadOptions
from lightning_data.loaders.context import Context
from lightning_data.loaders.position import Position
from lightning_data.ranks.base import Ranks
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

    synchronize = run


class Gpu:
    """A copy from page-locked memory reads it when its stream gets there, and holds no reference to it."""

    def __init__(self):
        self.main, self.side = Stream(), Stream()
        self.current, self.locked, self.registered, self.refuses = self.main, {}, 0, False
        self.side_copies, self.recorded, self.free = [], [], 2**30
        self.capturing, self.chosen = False, None

    def cudaHostRegister(self, address, size, flags):
        assert self.chosen == DEVICE
        self.registered += 1
        if not self.refuses:
            self.locked[address] = size
        return int(self.refuses)

    def cudaHostUnregister(self, address):
        assert self.chosen == DEVICE
        if not self.refuses:
            del self.locked[address]
        return int(self.refuses)

    @contextmanager
    def device(self, device):
        self.chosen = device
        yield
        self.chosen = None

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
    cuda.update(device=gpu.device, cudart=lambda: gpu, mem_get_info=lambda _: (gpu.free, 2**30))
    cuda.update(is_current_stream_capturing=lambda: gpu.capturing)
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


def fed(feed, size, kind=Pictures, **settings):
    loader = DataLoader(kind(size), num_workers=1, **settings)
    return prepare_dataloader(loader, Context("val", feed=feed), lambda same: same)


def steps(loader):
    """Reads a pass as a loop of ours does."""
    with closing(loader.open(loader.seed_epoch(Position()), ReadOptions())) as batches:
        yield from (batch.data for batch in batches)


def test_a_slab_is_used_again_only_after_the_gpu_has_read_it(gpu):
    feed, copies = CudaFeed(DEVICE), []
    for batch in steps(fed(feed, 60)):
        copies.append(feed.copy(batch)["picture"])
        if len(copies) % 10 == 0:
            gpu.main.run(), gpu.side.run()
    assert [each.unique().tolist() for each in copies] == [[i] for i in range(60)]
    assert gpu.registered < 30 and len(gpu.side_copies) == 60
    feed.close()
    assert not gpu.locked and batch["picture"].max() == 59


def test_code_that_iterates_by_itself_sees_no_locked_slab(gpu):
    loader = fed(CudaFeed(DEVICE), 4, persistent_workers=True)
    assert all(batch["picture"].is_pinned() for batch in steps(loader))
    assert [(int(batch["picture"].max()), batch["picture"].is_pinned()) for batch in loader.outer] == [
        (i, False) for i in range(4)
    ]


@pytest.mark.parametrize("wrap", [lambda tensor: SimpleNamespace(picture=tensor), torch.Tensor.numpy])
@pytest.mark.usefixtures("forked_workers")
def test_a_slab_is_not_locked_while_it_holds_what_stays_on_the_host(gpu, wrap):
    def collate(samples):
        return samples[0]["picture"] if samples[0]["id"] < 8 else wrap(samples[0]["picture"])

    locked = []
    for batch in steps(fed(CudaFeed(DEVICE), 16, collate_fn=collate)):
        locked.append(torch.as_tensor(getattr(batch, "picture", batch)).is_pinned())
        gpu.side.run()
    assert locked == [True] * 8 + [False] * 8


def test_nothing_is_asked_of_cuda_during_a_graph_capture(gpu):
    feed = CudaFeed(DEVICE)
    loader = fed(feed, 3)
    kept = list(steps(loader))
    loader.release()
    gpu.capturing = True
    del kept, loader
    gc.collect(), feed.collect()
    gpu.capturing = False
    assert len(gpu.locked) == 3 and not gpu.side.work
    feed.collect(wait=True)
    assert not gpu.locked


def test_memory_that_cannot_be_unlocked_stays_mapped_and_no_more_is_locked(gpu):
    feed = CudaFeed(DEVICE)
    list(steps(loader := fed(feed, 1)))
    loader.release()
    gc.collect()
    gpu.refuses = True
    feed.collect(wait=True)
    gpu.refuses = False
    (address,) = gpu.locked
    assert f"{address:x}-" in Path("/proc/self/maps").read_text()
    assert len(list(steps(fed(feed, 2)))) == 2 and gpu.registered == 1


def test_a_replayed_batch_goes_to_the_gpu_of_the_rank_that_replays_it(monkeypatch):
    class OnDonorsGpu(torch.Tensor):
        is_cuda = True

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    monkeypatch.setattr(torch.Tensor, "cuda", lambda self: self + 100)  # it takes no index
    batch = {"moved": torch.arange(2).as_subclass(OnDonorsGpu), "host": torch.arange(2)}
    (got,) = StepGuard(Ranks(), Context("val")).share([batch], 0)
    assert (got["moved"].tolist(), got["host"].tolist()) == ([100, 101], [0, 1])


def test_the_models_stream_waits_for_the_copy_and_owns_its_memory(gpu):
    feed = CudaFeed(DEVICE)
    (batch,) = steps(fed(feed, 1))
    moved = feed.copy(SimpleNamespace), feed.copy(batch)
    assert moved[0] is SimpleNamespace and moved[1]["id"] is batch["id"] and moved[1]["picture"].max() == -1
    gpu.main.run()
    assert moved[1]["picture"].min() == 0 and gpu.recorded == [(moved[1]["picture"].data_ptr(), gpu.main)]


def test_memory_that_cannot_be_locked_is_asked_for_once_and_still_delivered(gpu):
    feed, gpu.refuses = CudaFeed(DEVICE), True
    assert [int(feed.copy(batch)["picture"].max()) for batch in steps(fed(feed, 9))] == list(range(9))
    assert gpu.registered == 1 and not gpu.side_copies


@pytest.mark.parametrize(("machine", "cgroups", "ranks"), [(2**24, [], 1), (2**40, [2**24], 1), (2**26, [], 4)])
def test_locked_memory_is_bounded_by_the_ranks_share_of_the_jobs(gpu, monkeypatch, machine, cgroups, ranks):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=machine))
    monkeypatch.setattr("lightning_data.memory.segment.room_in_cgroups", lambda: cgroups)
    kept = list(steps(fed(CudaFeed(DEVICE, ranks), 9)))
    assert len(kept) == 9 and 0 < sum(gpu.locked.values()) <= 2**22


def corners(gpu, *hooks):
    class Corners(Recorder):
        def ids(self, batch):
            gpu.main.run(), gpu.side.run()
            return batch["picture"][:, -1]

    return type("Hooked", (Corners,), {hook.__name__: hook for hook in hooks})()


def test_slabs_stay_locked_from_epoch_to_epoch(gpu):
    trainer(1, max_epochs=10).fit(corners(gpu), DataLoader(Pictures(8), num_workers=1))
    assert seen() == [*range(8)] * 10 and len(gpu.side_copies) == 80
    assert gpu.registered < 25 and not gpu.locked, "not three new ones in each epoch"


def on_before_batch_transfer(self, batch, dataloader_idx):
    return batch


def transfer_batch_to_device(self, batch, device, dataloader_idx):
    return {"picture": batch["picture"].to(device, non_blocking=True)}


class Prefetches(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Converts(Precision):
    def convert_input(self, data):
        return data


@pytest.mark.parametrize("code", [on_before_batch_transfer, transfer_batch_to_device, Prefetches, Converts])
def test_nothing_is_locked_if_code_of_the_users_gets_the_host_batch(gpu, code):
    loader = (Prefetches if code is Prefetches else DataLoader)(Pictures(3), num_workers=1)
    model = corners(gpu) if isinstance(code, type) else corners(gpu, code)
    trainer(1, plugins=[Converts()] if code is Converts else None).fit(model, loader)
    assert seen() == list(range(3)) and not gpu.registered and not gpu.side_copies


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
