"""Writes an object into a segment, and reads it back as views.

The file holds the storages, arrays and records, then a pickle of the rest, and last that pickle's offset.
"""

import ctypes
import io
import mmap
import os
import pickle
import struct
from array import array as integers
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from lightning_data.memory.records import ATOMS, pickles_plainly
from lightning_data.memory.segment import Segment, Writer, byte_bounds, map_file, new_file, written
from lightning_data.memory.views import (
    SharedList,
    array_at,
    bytes_of,
    geometry,
    is_plain,
    layout,
    loads,
    storage_at,
    tensor_over,
)
from lightning_data.objects.pickling import CopyingPickler, UnpicklableError
from lightning_data.objects.walk import members

_FOOTER = struct.Struct("q")
_LONG = 1000  # records
_BULKY = 2**20  # bytes in a shorter list of strings
_SAMPLE = 16
_FEW = 4


def pack(obj: object) -> int:
    """Writes an object into a new sealed file, and returns the file's descriptor."""
    with new_file() as (fd, writer):
        packer = _Packer(writer)
        packer.store_lists(obj, set())
        buffer = io.BytesIO()
        pickler = _RootPickler(buffer, packer)
        try:
            pickler.dump(obj)
        except (TypeError, pickle.PicklingError) as error:
            raise UnpicklableError(
                f"`share` cannot send the `{type(pickler.latest).__qualname__}` in its factory's result to other"
                f" processes ({error}). Share the data alone, and open files and connections outside the factory."
            ) from error
        writer.append(_FOOTER.pack(writer.append(buffer.getbuffer())))
    return fd


def unpack(fd: int) -> Any:
    """Reads the object that `pack` wrote. The descriptor is closed once nothing uses the file's memory."""
    segment = Segment(fd)
    stop = len(segment) - _FOOTER.size
    return loads(segment, _FOOTER.unpack_from(segment, stop)[0], stop, _load_root)


class _RootUnpickler(pickle.Unpickler):
    def persistent_load(self, pid: Any) -> Any:
        return pid


def _load_root(data: bytes) -> Any:
    return _RootUnpickler(io.BytesIO(data)).load()


class _PickledCall:
    """Stands in a pickle for the result of a call that the reader makes."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


class _Packer:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._stored: dict[tuple[int, int], tuple[object, _PickledCall]] = {}  # keeps its keys' addresses in use
        self.lists: dict[int, _PickledCall] = {}

    def reduce(self, obj: Any) -> Any:
        if is_plain(obj) and obj.numel():
            return tensor_over, (self._storage(obj.untyped_storage()), *geometry(obj))
        if type(obj) in (np.ndarray, np.memmap) and obj.nbytes and not obj.dtype.hasobject:
            return self._mapping(obj) or self._array(obj)
        return NotImplemented

    def _array(self, array: Any) -> Any:
        start, stop = byte_bounds(array)
        if stop - start > array.nbytes:  # it has gaps. One that overlaps itself, as sliding windows do, stays a view.
            array = np.ascontiguousarray(array)
            start, stop = byte_bounds(array)
        offset = self._writer.append((ctypes.c_char * (stop - start)).from_address(start))
        return array_at, (None, offset + array.ctypes.data - start, *layout(array))

    def _mapping(self, array: Any) -> Any:
        """Reduces a view of an ``np.memmap`` to a view of the same file. Returns None if no file holds its data."""
        root = array
        while getattr(root.base, "base", None) is not None:
            root = root.base
        if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.filename):
            return None
        if not os.path.isfile(root.filename) or (root.mode == "c" and written(*byte_bounds(array))):
            return None
        file = _PickledCall(map_file, root.filename, root.mode.replace("w", "r"))
        file = self._stored.setdefault((id(root), 0), (root, file))[1]
        return array_at, (file, root.offset + array.ctypes.data - root.ctypes.data, *layout(array))

    def _storage(self, storage: torch.UntypedStorage) -> _PickledCall:
        key = storage.data_ptr(), storage.nbytes()
        if key not in self._stored:
            offset = self._writer.append(bytes_of(storage))
            self._stored[key] = storage, _PickledCall(storage_at, None, offset, storage.nbytes())
        return self._stored[key][1]

    def store_lists(self, obj: Any, seen: set[int]) -> None:
        """Finds long lists in containers and attributes, but not in objects that pickle in a way of their own."""
        if type(obj) in ATOMS or id(obj) in seen:
            return
        seen.add(id(obj))
        if type(obj) is list and _is_long(obj) and _stand_alone(obj):
            self.lists[id(obj)] = self._records(obj)
        elif _may_hold_lists(obj):
            samples = isinstance(obj, list) and len(obj) > _FEW  # its members must then stay plain lists, however long
            for _, member in members(obj):
                if not samples or isinstance(member, Dataset):
                    self.store_lists(member, seen)

    def _records(self, records: list[Any]) -> _PickledCall:
        block, offsets = io.BytesIO(), integers("q", [0])
        pickler = _RecordPickler(block, self)
        for record in records:  # gathered first, because their tensors are written on the way
            pickler.dump(record)
            pickler.clear_memo()
            offsets.append(block.tell())
        start = self._writer.append(block.getbuffer())
        return _PickledCall(SharedList, None, self._writer.append(np.asarray(offsets) + start), len(records))


def _may_hold_lists(obj: object) -> bool:
    is_data = isinstance(obj, Dataset) or not (callable(obj) or hasattr(obj, "__setstate__"))
    return isinstance(obj, list | tuple | dict) or (is_data and pickles_plainly(type(obj)))


def _is_long(records: list[Any]) -> bool:
    if len(records) >= _LONG:
        return True
    return len(records) > 1 and isinstance(records[0], str | bytes) and len(records[0]) * len(records) >= _BULKY


def _stand_alone(records: list[Any]) -> bool:
    """Returns whether the records can be stored one by one. A large object that all refer to would be repeated."""
    sample = records[:: max(len(records) // _SAMPLE, 1)][:_SAMPLE]
    if isinstance(sample[0], str | bytes):
        return True
    try:
        apart = sum(_Measure.size(record) for record in sample)
        return apart < 2 * _Measure.size(sample) + 1024 * len(sample)
    except (TypeError, pickle.PicklingError):
        return False  # pickling the whole reports it


class _Measure(CopyingPickler):
    def reducer_override(self, obj: Any) -> Any:
        return (tuple, ()) if is_plain(obj) else super().reducer_override(obj)  # a tensor is stored once anyway

    @classmethod
    def size(cls, obj: object) -> int:
        cls(buffer := io.BytesIO()).dump(obj)
        return buffer.tell()


class _RecordPickler(CopyingPickler):
    def __init__(self, file: io.BytesIO, packer: _Packer) -> None:
        super().__init__(file)
        self._packer = packer

    def reducer_override(self, obj: Any) -> Any:
        reduced = self._packer.reduce(obj)
        return super().reducer_override(obj) if reduced is NotImplemented else reduced


class _RootPickler(_RecordPickler):
    def persistent_id(self, obj: object) -> _PickledCall | None:
        """Replaces the lists that were stored as records. No other hook of pickle sees plain lists."""
        return self._packer.lists.get(id(obj))
