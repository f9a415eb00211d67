"""Moves batches from a worker to its rank without a new shared segment and a descriptor for each tensor.

Small tensors travel inside the pickle, and large ones in slabs. What goes through the pipe stays below the size that
is written atomically, so a worker that is killed cannot leave half a message for its rank to wait on.
"""

import ctypes
import io
import pickle
import socket
from collections.abc import Callable
from itertools import accumulate
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from lightning_data.memory.views import SharedList, bytes_of, geometry, is_plain, tensor_over
from lightning_data.objects.pickling import ReturningPickler
from lightning_data.workers.transport.receiver import receivers
from lightning_data.workers.transport.slabs import Slab, SlabSupply
from lightning_data.workers.transport.stacking import LARGE, MOST_SLABS, Stacker

_INLINE = 3000
_WASTE = 8  # a view of a storage this many times its size is sent alone

SlabSpan = tuple[int, int, int]  # which of a batch's slabs, offset and size


class Lost:
    """Arrives in place of a batch whose memory could not be had."""


class Route(NamedTuple):
    """The way from one worker to its rank's `Receiver`."""

    receiver: str  # its name
    worker: int
    channel: socket.socket
    fast_paths: bool  # without them a batch is pickled as torch does it, and only kept out of the pipe if it is long


class Sender:
    """Packs a worker's batches into short messages, which unpack themselves when the rank unpickles them."""

    def __init__(self, route: Route) -> None:
        self._address, self._supply = (route.receiver, route.worker), SlabSupply(route.channel)
        self._stacker = Stacker(self._supply) if route.fast_paths else None

    def faster(self, collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any] | None:
        """Returns a stand-in for torch's own collate function. Any other's result is copied once."""
        return self._stacker.collate if self._stacker is not None and collate_fn is default_collate else None

    def drop_slabs(self) -> None:
        self._supply.clear()

    def pack(self, batch: object) -> object:
        file, buffers = io.BytesIO(), list[memoryview]()
        (ForkingPickler(file) if self._stacker is None else _BatchPickler(file, buffers)).dump(batch)
        slabs: list[tuple[Slab, Any]] = []  # each with what keeps it taken
        body: Any = pickle.dumps((self._place(buffers, slabs), file.getvalue()))
        if len(body) > _INLINE:
            (body,) = self._copy([memoryview(body)], slabs)
        retired = self._supply.send([slab for slab, _ in slabs])
        return _Packet(*self._address, [slab.number for slab, _ in slabs], retired, body)

    def _place(self, buffers: list[memoryview], slabs: list[tuple[Slab, Any]]) -> list[SlabSpan]:
        """Gives each buffer a slab of its own, the smallest first, so that one that the user keeps holds no other."""
        if self._stacker is None:
            return []
        places: dict[int, SlabSpan] = {}
        for at, buffer in enumerate(buffers):
            if slab := self._stacker.stacked.pop(np.frombuffer(buffer, np.uint8).ctypes.data, None):
                places[at] = len(slabs), 0, buffer.nbytes
                slabs.append((slab, buffer))
        rest = sorted(set(range(len(buffers))) - places.keys(), key=lambda at: buffers[at].nbytes)
        for group in filter(None, [*([at] for at in rest[:MOST_SLABS]), rest[MOST_SLABS:]]):
            places.update(zip(group, self._copy([buffers[at] for at in group], slabs), strict=True))
        self._stacker.stacked.clear()
        return [places[at] for at in range(len(buffers))]

    def _copy(self, buffers: list[memoryview], slabs: list[tuple[Slab, Any]]) -> list[SlabSpan]:
        *offsets, size = accumulate((each.nbytes + -each.nbytes % 64 for each in buffers), initial=0)
        slab, view = self._supply.take(size)
        slabs.append((slab, view))
        for offset, buffer in zip(offsets, buffers, strict=True):
            view[offset : offset + buffer.nbytes] = np.frombuffer(buffer, np.uint8)
        return [(len(slabs) - 1, offset, buffer.nbytes) for offset, buffer in zip(offsets, buffers, strict=True)]


class _Packet:
    def __init__(self, *contents: Any) -> None:
        self._contents = contents

    def __reduce__(self) -> Any:
        return _unpack, self._contents


def _unpack(name: str, worker: int, numbers: list[int], retired: list[int], body: Any) -> Any:
    try:
        receiver = receivers[name]
        leases = [receiver.lease(worker, number) for number in numbers]
    except (KeyError, OSError):
        return Lost()
    receiver.forget(worker, retired)
    if isinstance(body, tuple):
        body = leases[body[0]][: body[2]]
    places, data = pickle.loads(body)
    try:
        batch = pickle.loads(data, buffers=[leases[slab][offset : offset + size] for slab, offset, size in places])
    except (ConnectionError, EOFError, FileNotFoundError):  # torch's own transport asks the worker for each storage
        return Lost()
    receiver.lock(worker, numbers, batch)
    return batch


class _BatchPickler(ReturningPickler):
    def __init__(self, file: io.BytesIO, large: list[memoryview]) -> None:
        def in_band(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if raw.nbytes >= LARGE:
                large.append(raw)
            return raw.nbytes < LARGE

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
            if size < LARGE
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
