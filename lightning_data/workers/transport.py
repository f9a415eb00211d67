"""Moves batches from a worker to its rank without a new shared segment and a descriptor for each tensor.

Small tensors travel inside the pickle, and large ones in slabs. What goes through the pipe stays below the size that
is written atomically, so a worker that is killed cannot leave half a message for its rank to wait on.
"""

import ctypes
import io
import pickle
import secrets
import threading
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map  # documented, but not exported

from lightning_data.memory.views import SharedList, bytes_of, geometry, is_plain, tensor_over
from lightning_data.objects.pickling import ReturningPickler
from lightning_data.workers.slabs import Address, Receiver, Slab, Supply

_LARGE = 2**17  # bytes from which data is used where it lies instead of being copied out
_INLINE = 3000
_WASTE = 8  # a view of a storage this many times its size is sent alone

_receivers: "weakref.WeakValueDictionary[str, Receiver]" = weakref.WeakValueDictionary()


def open_receiver() -> tuple[str, Receiver]:
    """Batches addressed to the name are decoded as they are unpickled, for as long as the receiver is kept."""
    name, receiver = secrets.token_hex(8), Receiver()
    _receivers[name] = receiver
    return name, receiver


def torch_stacks() -> bool:
    """Whether the default collate function still treats tensors as torch does."""
    return default_collate_fn_map[torch.Tensor] is collate_tensor_fn


class Lost:
    """Arrives in place of a batch whose worker died before its memory was mapped."""


class Sender:
    """Lives in a worker process, where it makes the default collate function stack straight into slabs.

    If not ``fast``, it pickles as torch does, and only keeps long messages out of the pipe.
    """

    def __init__(self, receiver: str, fast: bool) -> None:
        self._receiver, self._fast = receiver, fast
        self._supply = Supply()
        self._thread = threading.get_ident()  # slabs are for it alone, and a dataset may collate on other threads
        self._stacked: dict[int, Slab] = {}  # by address, since the last batch was sent
        if fast and torch_stacks():
            default_collate_fn_map[torch.Tensor] = self._stack

    def _stack(self, batch: Any, *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if not is_plain(first):
            return collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
        shape, size = (len(batch), *first.shape), len(batch) * first.nbytes
        if size < _LARGE or threading.get_ident() != self._thread:
            return torch.stack(batch, out=first.new_empty(shape))
        slab, view = self._supply.take(size)
        out = torch.from_numpy(view).view(first.dtype).view(shape)
        self._stacked[out.data_ptr()] = slab
        return torch.stack(batch, out=out)

    def pack(self, batch: object) -> object:
        file, buffers = io.BytesIO(), list[memoryview]()
        (_BatchPickler(file, buffers) if self._fast else ForkingPickler(file)).dump(batch)
        places: list[tuple[int, int, int]] = []  # for each buffer: slab, offset and size
        slabs: list[Slab] = []
        copied, size = [], 0
        for buffer in buffers:
            if slab := self._stacked.pop(np.frombuffer(buffer, np.uint8).ctypes.data, None):
                places.append((len(slabs), 0, buffer.nbytes))
                slabs.append(slab)
            else:
                places.append((-1, size, buffer.nbytes))
                copied.append((size, buffer))
                size += buffer.nbytes + -buffer.nbytes % 64
        self._stacked.clear()
        body: Any = pickle.dumps((places, file.getvalue()))
        if copied or len(body) > _INLINE:
            slab, view = self._supply.take(size + len(body))
            for offset, buffer in [*copied, (size, body)]:
                view[offset : offset + len(buffer)] = np.frombuffer(buffer, np.uint8)
            slabs.append(slab)
            body = size, size + len(body)
        addresses = [slab.send() for slab in slabs]
        return _Packet(self._receiver, self._supply.name, addresses, self._supply.end_batch(), body)


class _Packet:
    def __init__(self, *contents: Any) -> None:
        self._contents = contents

    def __reduce__(self) -> Any:
        return _unpack, self._contents


def _unpack(name: str, worker: str, addresses: list[Address], retired: list[int], body: Any) -> Any:
    try:
        receiver = _receivers[name]
        leases = [receiver.lease(worker, address) for address in addresses]
    except (KeyError, RuntimeError):
        return Lost()
    receiver.forget(worker, retired)
    if isinstance(body, tuple):
        body = leases[-1][slice(*body)]
    places, data = pickle.loads(body)
    try:
        return pickle.loads(data, buffers=[leases[slab][offset : offset + size] for slab, offset, size in places])
    except (ConnectionError, EOFError, FileNotFoundError):  # torch's own transport asks the worker for each storage
        return Lost()


class _BatchPickler(ReturningPickler):
    def __init__(self, file: io.BytesIO, large: list[memoryview]) -> None:
        def in_band(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if raw.nbytes >= _LARGE:
                large.append(raw)
            return raw.nbytes < _LARGE

        super().__init__(file, protocol=5, buffer_callback=in_band)
        self._storages: dict[tuple[int, int], _Storage] = {}

    def reducer_override(self, obj: Any) -> Any:
        if obj is tensor_over or obj is _storage_over:
            return NotImplemented
        if is_plain(obj):
            storage = obj.untyped_storage()
            if storage.nbytes() > max(_WASTE * obj.nbytes, _INLINE):
                obj = obj.clone()
                storage = obj.untyped_storage()
            return tensor_over, (self._once(storage), *geometry(obj))
        if isinstance(obj, torch.UntypedStorage) and obj.device.type == "cpu":  # of any other kind of tensor
            return _same, (self._once(obj),)
        if isinstance(obj, np.ndarray) and not obj.dtype.isnative:  # torch's protocol may convert it, and ours not
            return obj.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        if type(obj) is np.ndarray and not obj.flags.writeable:  # torch's transport gives a writable copy
            return obj.copy("K").__reduce_ex__(5)
        if isinstance(obj, SharedList):
            return obj.__reduce__()
        return super().reducer_override(obj)

    def _once(self, storage: torch.UntypedStorage) -> "_Storage":
        if not storage.nbytes():  # all of these have one address
            return _Storage(storage)
        return self._storages.setdefault((storage.data_ptr(), storage.nbytes()), _Storage(storage))


class _Storage:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage

    def __reduce__(self) -> Any:
        size = self._storage.nbytes()
        data = (
            ctypes.string_at(self._storage.data_ptr(), size)
            if size < _LARGE
            else pickle.PickleBuffer(bytes_of(self._storage))
        )
        return _storage_over, (data,)


def _storage_over(data: Any) -> torch.UntypedStorage:
    if not isinstance(data, bytes):
        return torch.frombuffer(data, dtype=torch.uint8).untyped_storage()
    storage = torch.UntypedStorage(len(data), device="cpu")  # has torch's alignment, on which rounding can depend
    ctypes.memmove(storage.data_ptr(), data, len(data))
    return storage


def _same(value: object) -> object:
    return value
