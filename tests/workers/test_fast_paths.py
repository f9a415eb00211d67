"""A fast path gives torch's own batches."""

import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_flatten
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from lightning_data.connector.prepare import prepare_dataloader
from lightning_data.loaders.context import Context
from lightning_data.options import DataOptions
from lightning_data.workers import indexed, torch_names
from tests.kit import Ids, note, notes
from tests.versions import needs

SLAB = "lightning_data batch"
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64]
VIEWS = [
    lambda t: t,
    lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    lambda t: t.repeat_interleave(2, -1)[..., ::2],
    lambda t: t[:1].expand_as(t),
    lambda t: t.contiguous(memory_format=torch.channels_last) if t.ndim == 4 else t.conj(),
]


class Pair(NamedTuple):
    first: object
    second: object


class Subclass(torch.Tensor):
    pass


@st.composite
def tensors(draw, rows=6):
    shape = draw(st.sampled_from([(), (0,), (3,), (2, 0, 2), (3, 2, 2), (2, 3, 2, 2), (20_000,)]))
    values = torch.arange(rows * int(np.prod(shape))).reshape(rows, *shape) % 101
    return draw(st.sampled_from(VIEWS))(values.to(draw(st.sampled_from(DTYPES))))


def ours(loader, **options):
    return prepare_dataloader(loader, Context("val", options=DataOptions(**options)), lambda same: same).outer


def assert_same(got, wanted):
    (got, got_shape), (wanted, wanted_shape) = tree_flatten(got), tree_flatten(wanted)
    assert got_shape == wanted_shape
    for mine, theirs in zip(got, wanted, strict=True):
        assert type(mine) is type(theirs)
        if isinstance(theirs, torch.Tensor):
            strided = theirs.layout is torch.strided and theirs.numel() > 0 and 1 not in theirs.shape
            torch.testing.assert_close(mine, theirs, rtol=0, atol=0, check_stride=strided)
            assert mine.requires_grad == theirs.requires_grad
        else:
            np.testing.assert_array_equal(mine, theirs)


@given(
    st.lists(tensors(), min_size=1, max_size=3),
    st.lists(st.integers(-6, 5), min_size=1),
    st.sampled_from([list, np.array, torch.tensor]),
    st.integers(1, 7),
)
def test_gathering_equals_indexing_and_stacking(columns, indices, container, size):
    for data in (
        TensorDataset(*columns),
        Subset(Subset(TensorDataset(*columns), container(indices)), range(len(indices))),
    ):
        assert_same(list(ours(DataLoader(data, size))), list(DataLoader(data, size)))


def test_gathering_is_used_but_bypasses_no_user_code(monkeypatch):
    class Doubles(TensorDataset):
        def __getitem__(self, i):
            return (2 * self.tensors[0][i],)

    calls, gather = [], indexed.gather
    monkeypatch.setattr(indexed, "gather", lambda *arguments: calls.append(1) or gather(*arguments))
    data = TensorDataset(torch.arange(4))
    for loader in (DataLoader(Doubles(*data.tensors), 4), DataLoader(data, 4, collate_fn=len)):
        assert_same(list(ours(loader)), list(loader))
    assert list(ours(DataLoader(data, 4), fast_paths=False)) and not calls
    assert list(ours(DataLoader(data, 4))) and calls


NESTINGS = [
    lambda a, b: (a, b),
    lambda a, b: {"a": a, "nested": Pair([b, 1.5], "text")},
    lambda a, b: [a.as_subclass(Subclass), b.real.double().numpy() if b.is_complex() else b.double().numpy()],
]


@settings(max_examples=30)
@given(tensors(), tensors(), st.sampled_from(NESTINGS), st.sampled_from([None, 4]))
def test_transport_equals_torchs(first, second, nest, size):
    loader = DataLoader([nest(a, b.resolve_conj()) for a, b in zip(first, second, strict=True)], size, num_workers=1)
    got, wanted = list(ours(loader)), list(loader)
    if size is None:  # a small view of a large tensor travels alone, so its strides may be tighter
        got, wanted = (
            torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.contiguous(), x) for x in (got, wanted)
        )
    assert_same(got, wanted)


@pytest.mark.usefixtures("forked_workers")
def test_unusual_tensors_and_views_of_one_another_travel():
    def collate(ids):
        tokens = default_collate([torch.arange(50_000) + i for i in ids])
        odd = torch.eye(2).to_sparse(), torch.ones(2, requires_grad=True), torch.zeros(0)
        return tokens[:, :-1], tokens[:, 1:], *odd

    loader = DataLoader(Ids(4), 2, collate_fn=collate, num_workers=1)
    got = list(ours(loader))
    assert_same(got, list(loader))
    assert got[0][1].data_ptr() == got[0][0].data_ptr() + 8


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("dtype", [">f4", ">i2", [("x", ">f8"), ("y", "<i4")], ">M8[s]", ">U2"], ids=str)
@pytest.mark.usefixtures("forked_workers")
def test_arrays_of_another_byte_order_arrive_as_in_torch(dtype, size):
    loader = DataLoader([0], collate_fn=lambda _: (np.arange(size) % 99).astype(dtype), num_workers=1)
    (got,), (wanted,) = ours(loader), loader
    assert (got.dtype, got.flags.writeable, got.tobytes()) == (wanted.dtype, wanted.flags.writeable, wanted.tobytes())


class Images(Ids):
    def __getitem__(self, i):
        return torch.full((40_000,), i), np.full(40_000, i)


@pytest.mark.parametrize(
    "collate", [None, lambda samples: [samples[0][0][None], samples[0][1][None]]], ids=["stacked", "copied"]
)
def test_kept_views_are_never_overwritten_and_hold_no_files(collate):
    files, kept, addresses = psutil.Process().num_fds(), {}, set()
    for i, batch in enumerate(ours(DataLoader(Images(300), num_workers=2, collate_fn=collate))):
        if i < 200 and i % 2:
            kept[i] = batch[i // 2 % 2][0, -5:]
        elif i >= 200:
            addresses.add(batch[0].data_ptr())
    assert all((view == i).all() for i, view in kept.items())
    assert psutil.Process().num_fds() - files < 20
    assert len(addresses) < 30, "memory that nothing refers to is used again"


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.usefixtures("forked_workers")
def test_threads_load_a_batch_at_once_and_keep_its_order(workers):
    together = threading.Barrier(4, timeout=10)

    class Waits(Ids):
        def __getitem__(self, i):
            together.wait()
            return i

    assert torch.cat(list(ours(DataLoader(Waits(24), 4, num_workers=workers), threads=4))).tolist() == list(range(24))


def test_a_datasets_own_batched_read_is_kept():
    class Batched(Ids):
        def __getitems__(self, indices):
            note("read", indices=indices)
            return indices

    list(ours(DataLoader(Subset(Batched(9), [5, 6]), 2), threads=2))
    assert notes("read") == [{"indices": [5, 6]}]


@needs(torch, "2.10", "The accelerator that stands in for a GPU")
@pytest.mark.parametrize("workers", [0, 1])
def test_batches_pass_through_torchs_pinning(workers, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: -tensor)
    batches = ours(DataLoader(Images(4), 2, num_workers=workers, pin_memory=True))
    assert [batch[0][:, 0].tolist() for batch in batches] == [[0, -1], [-2, -3]]


def test_classes_come_back_as_themselves_and_arrays_writable():
    class Local:
        def sees(self):
            return outside[0]

    outside = [1]
    ((local, array),) = ours(DataLoader([0], collate_fn=lambda _: (Local(), np.frombuffer(bytes(8))), num_workers=1))
    outside[0] = 2
    assert type(local) is Local and local.sees() == 2 and array.flags.writeable


def test_a_small_tensor_that_is_kept_does_not_hold_its_batch():
    def collate(ids):
        return torch.zeros(2**21), torch.full((2**15,), ids[0])

    def mapped():
        return sum(each.size for each in psutil.Process().memory_maps() if SLAB in each.path)

    before = mapped()
    kept = [batch[1] for batch in ours(DataLoader(Ids(60), collate_fn=collate, num_workers=1))]
    assert [int(each[-1]) for each in kept] == list(range(60)) and mapped() - before < 10 * 2**23


def rows(size=12):
    return [torch.full((2**18,), float(i)) for i in range(size)]


@pytest.mark.parametrize("stack", [torch.stack, default_collate])
@pytest.mark.usefixtures("forked_workers")
def test_a_collate_function_of_the_users_stacks_as_in_torch(stack):
    kept = []

    def collate(some):
        kept.append(stack(some).numpy())
        doubled = torch.vmap(lambda row: torch.stack([row, row]))(stack(some))
        return stack(some).detach_(), doubled, [float(each[0, 0]) for each in kept]

    loader = DataLoader(rows(), 2, collate_fn=collate, num_workers=1)
    for got, wanted in zip(ours(loader), list(loader), strict=True):
        assert_same(got, wanted)


@pytest.mark.usefixtures("forked_workers")
def test_only_torchs_own_collate_function_stacks_into_slabs(monkeypatch):
    class Wrapped(NamedTuple):
        row: torch.Tensor

    def in_slab(tensor):
        spans = (
            line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines() if SLAB in line
        )
        return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)

    def unwrap(batch, *, collate_fn_map):
        return in_slab(torch_names.collate([each.row for each in batch], collate_fn_map=collate_fn_map))

    class Loads(Ids):
        def __getitem__(self, i):
            return row, Wrapped(row), in_slab(default_collate([row, row]))

    def stack(tensors, out):
        note("stacked", in_slab=in_slab(out))
        return torchs_stack(tensors, out=out)

    (row,), torchs_stack = rows(1), torch.stack
    monkeypatch.setitem(torch_names.default_collate_fn_map, Wrapped, unwrap)
    monkeypatch.setattr(torch, "stack", lambda tensors, dim=0, out=None: stack(tensors, out))
    ((_, by_handler, by_dataset),) = ours(DataLoader(Loads(2), 2, num_workers=1))
    assert not by_handler and not by_dataset.any() and len(notes("stacked", in_slab=True)) == 1


@pytest.mark.usefixtures("forked_workers")
def test_a_batch_of_very_many_large_tensors():
    def collate(ids):
        return [default_collate([torch.full((2**15 + i,), ids[0] + i)]) for i in range(80)]

    loader = DataLoader(Ids(3), collate_fn=collate, num_workers=1)
    assert_same(list(ours(loader)), list(loader))
