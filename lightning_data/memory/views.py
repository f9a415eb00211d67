"""Builds tensors, arrays and lists whose contents lie in a segment."""

import pickle
from collections.abc import Callable, Iterator, MutableSequence
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from lightning_data.memory.records import ATOMS, Changes, Path
from lightning_data.memory.segment import Segment, byte_bounds, pristine_segment

# Pickles inside a segment refer to it as None.
_reading: ContextVar[Segment] = ContextVar("segment")


def loads(segment: Segment, start: int, stop: int, load: Callable[[bytes], Any] = pickle.loads) -> Any:
    token = _reading.set(segment)
    try:
        return load(segment[start:stop])
    finally:
        _reading.reset(token)


def storage_at(segment: Segment | None, offset: int, size: int) -> torch.UntypedStorage:
    return torch.frombuffer(segment or _reading.get(), dtype=torch.uint8, count=size, offset=offset).untyped_storage()


def array_at(segment: Segment | None, offset: int, kind: Any, shape: Any, dtype: Any, strides: Any) -> Any:
    segment = segment or _reading.get()
    array = np.ndarray.__new__(kind, shape, dtype, segment, offset, strides)
    if kind is np.memmap and segment.path:  # without `_mmap`, its slices are plain arrays and `flush` does nothing
        vars(array).update(_mmap=segment, filename=segment.path, offset=offset, mode=segment.mode)
    return array


def layout(array: Any) -> tuple[Any, ...]:
    """Returns the arguments of `array_at` after the offset."""
    return type(array), array.shape, array.dtype, array.strides


def tensor_over(storage: torch.UntypedStorage, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> Any:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)


def geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Returns the arguments of `tensor_over` after the storage."""
    return tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def is_plain(tensor: object) -> bool:
    """Returns whether a tensor is fully described by its storage and `geometry`."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.__dict__)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def bytes_of(storage: torch.UntypedStorage) -> Any:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def reduce_view(obj: Any) -> Any:
    """Reduces shared data to a reference for a new process's pickle, unless this process has changed the data."""
    if isinstance(obj, torch.UntypedStorage) and obj.device.type == "cpu":
        start = obj.data_ptr()
        if segment := pristine_segment(start, start + obj.nbytes()):
            return storage_at, (segment, start - segment.address, obj.nbytes())
    if type(obj) in (np.ndarray, np.memmap) and (segment := pristine_segment(*byte_bounds(obj))):
        return array_at, (segment, obj.ctypes.data - segment.address, *layout(obj))
    return NotImplemented


class SharedList(MutableSequence[Any]):
    """A list of records, each decoded when read, so that reference counts dirty no pages.

    A record tells the list when it changes, and is then kept privately. A change to the list makes all of it private.
    """

    def __init__(self, segment: Segment | None, table: int, length: int, kept: dict[Path, Any] | None = None) -> None:
        self._segment, self._table, self._length = segment or _reading.get(), table, length
        self._offsets = memoryview(self._segment)[table : table + 8 * (length + 1)].cast("q")
        self._private: list[Any] | None = None
        self._changes = Changes(kept or {})

    def __len__(self) -> int:
        return self._length if self._private is None else len(self._private)

    def __getitem__(self, index: Any) -> Any:
        if self._private is not None:
            return self._private[index]
        if isinstance(index, slice):
            return [self[i] for i in range(self._length)[index]]
        i = range(self._length)[index]
        if (record := self._changes.get((i,))) is not None:
            return record
        record = loads(self._segment, self._offsets[i], self._offsets[i + 1])
        return record if type(record) in ATOMS else self._changes.watch(record, (i,), {})

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def _own(self) -> list[Any]:
        if self._private is None:
            self._private = list(self)
        return self._private

    def __setitem__(self, index: Any, value: Any) -> None:
        self._own()[index] = value

    def __delitem__(self, index: Any) -> None:
        del self._own()[index]

    def insert(self, index: int, value: Any) -> None:
        self._own().insert(index, value)

    def sort(self, **how: Any) -> None:
        self._own().sort(**how)

    def copy(self) -> list[Any]:
        return list(self)

    def __add__(self, other: Any) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Any) -> list[Any]:
        return [*other, *self]

    def __mul__(self, times: int) -> list[Any]:
        return list(self) * times

    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | SharedList) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<shared list of {len(self)} records>"

    def __reduce__(self) -> Any:
        return list, (), None, iter(self)

    def reduce_for_process(self) -> Any:
        if self._private is not None:
            return self.__reduce__()
        changed = {path[:1]: self[path[0]] for path in list(self._changes.kept)}
        return SharedList, (self._segment, self._table, len(self), changed)


ForkingPickler.register(SharedList, SharedList.reduce_for_process)
