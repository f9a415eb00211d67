"""Tensors, arrays and lists whose contents lie in a segment."""

import pickle
import sys
from collections.abc import Callable, Iterator, MutableSequence
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from operator import is_not
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds

from lightning_data.memory.segment import Segment, pristine_segment

_READS = 32  # at least, between two looks at the records that are out
_Out = tuple[Any, list[Any], list[int]]  # a record, and its fields and their sizes when it was read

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


def array_at(segment: Segment | None, offset: int, shape: Any, dtype: Any, strides: Any) -> Any:
    return np.ndarray(shape, dtype, segment or _reading.get(), offset, strides)


def tensor_over(storage: torch.UntypedStorage, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> Any:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)


def geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The arguments of `tensor_over` after the storage."""
    return tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def is_plain(tensor: object) -> bool:
    """Whether storage and geometry say all there is to say about a tensor."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.__dict__)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def bytes_of(storage: torch.UntypedStorage) -> Any:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def reduce_view(obj: object) -> Any:
    """For a pickler: sends shared data to a new process by reference, unless this process has changed it."""
    if isinstance(obj, torch.UntypedStorage) and obj.device.type == "cpu":
        start = obj.data_ptr()
        if segment := pristine_segment(start, start + obj.nbytes()):
            return storage_at, (segment, start - segment.address, obj.nbytes())
    if type(obj) is np.ndarray and (segment := pristine_segment(*byte_bounds(obj))):
        return array_at, (segment, obj.ctypes.data - segment.address, obj.shape, obj.dtype, obj.strides)
    return NotImplemented


class SharedList(MutableSequence[Any]):
    """A list of records, each decoded when read, so that reference counts dirty no pages.

    A record whose fields have been set is kept, privately. A change to the list makes all of it private.
    """

    def __init__(self, segment: Segment | None, table: int, length: int, changed: dict[int, Any] | None = None) -> None:
        self._segment, self._table, self._length = segment or _reading.get(), table, length
        self._offsets = memoryview(self._segment)[table : table + 8 * (length + 1)].cast("q")
        self._private: list[Any] | None = None
        self._changed = changed or {}
        self._out: dict[int, _Out] = {}  # records that may still be in use
        self._reads_left = _READS

    def __len__(self) -> int:
        return self._length if self._private is None else len(self._private)

    def __getitem__(self, index: Any) -> Any:
        if self._private is not None:
            return self._private[index]
        if isinstance(index, slice):
            return [self[i] for i in range(self._length)[index]]
        i = range(self._length)[index]
        if i in self._changed:
            return self._changed[i]
        if out := self._out.get(i):
            return out[0]
        record = loads(self._segment, self._offsets[i], self._offsets[i + 1])
        if (fields := _fields(record)) is not None:
            self._out[i] = record, fields, _sizes(fields)
            self._reads_left -= 1
            if self._reads_left <= 0:
                self._settle()
        return record

    def _settle(self) -> None:
        """Keeps the records that have changed, and forgets those that nobody holds any more."""
        for i, entry in self._out.copy().items():  # other threads may be reading
            done = _holders(entry) <= _UNHELD
            now = _fields(entry[0]) or []
            if len(now) != len(entry[1]) or any(map(is_not, now, entry[1])) or _sizes(now) != entry[2]:
                self._changed[i], done = entry[0], True
            if done:
                self._out.pop(i, None)
        self._reads_left = _READS + len(self._out)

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
        self._settle()
        return SharedList, (self._segment, self._table, len(self), self._changed)


def _fields(record: Any) -> list[Any] | None:
    """None for a record that cannot be changed."""
    if isinstance(record, list):
        return list(record)
    if isinstance(record, dict):
        return [*record, *record.values()]
    if isinstance(record, str | bytes | int | float | tuple):
        return None
    fields = attributes(record)
    return [*fields, *fields.values()] if fields or hasattr(record, "__dict__") else None


def _sizes(fields: list[Any]) -> list[int]:
    """They show ``record["ids"] += [end]``, which leaves the same list in the field."""
    return [len(each) for each in fields if type(each) in (list, dict, set)]


def attributes(value: object) -> dict[str, Any]:
    """Those in slots too."""
    state: Any = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}


def _holders(entry: _Out) -> int:
    return sys.getrefcount(entry[0])  # dicts and lists take no weak references


_UNHELD = _holders(([], [], []))


ForkingPickler.register(SharedList, SharedList.reduce_for_process)
