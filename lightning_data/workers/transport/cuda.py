"""Gets batches to a CUDA device with no further copy on the host, and beside the model's work.

Slabs are page-locked once, so the GPU reads a batch where the worker stacked it. It may do so long after the last
reference to the batch has gone, and torch follows such reads only in memory that it has allocated itself. So only our
stream reads a locked slab, no code of the user's sees one, and it goes back when an event on that stream has passed.

Finalizers only take notes. One can run during a graph capture, which recording or querying an event would spoil.
"""

import operator
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import Subset

from lightning_data.memory.segment import available_memory
from lightning_data.objects.containers import children, rebuilt
from lightning_data.objects.copies import shallow_copy
from lightning_data.workers.gather import is_simple
from lightning_data.workers.transport.stacking import LARGE

_ENABLED = False  # this module has run only against stand-ins for CUDA's streams and events
_LOCKED_SHARE = 0.25  # of the memory that the job has free on this node, for all its ranks
_RESIDENT_SHARE = 0.1  # of the GPU's free memory, for one dataset

_still_locked: list[Any] = []  # mappings that CUDA would not unlock, whose addresses must not be used again


def has_feed(device: torch.device) -> bool:
    return _ENABLED and device.type == "cuda"


class CudaFeed:
    """Locks slabs, and copies batches to one device on a side stream. A run has one."""

    def __init__(self, device: torch.device, local_ranks: int = 1) -> None:
        self.device, self._stream, self._pid = device, torch.cuda.Stream(device), os.getpid()
        self._room = int(available_memory() * _LOCKED_SHARE) // local_ranks
        self._locks_more = True
        self._locked: dict[int, tuple[Any, int]] = {}  # by address, each mapping and its size
        self._given_up: deque[int] = deque()  # addresses of slabs that nothing refers to
        self._released: deque[Callable[[], None]] = deque()  # of slabs that no batch refers to
        self._reading: deque[tuple[Any, list[Callable[[], None]]]] = deque()  # those, with the event that they wait for
        self._guard = threading.RLock()  # the thread that pins also locks

    def takes(self, batch: Any) -> bool:
        """Returns whether `copy` moves all that the batch can have in a slab, so that its step sees none of that."""
        if _is_dense(batch) or batch is None or type(batch) in (bool, int, float, str, bytes):
            return True
        return (contents := _members(batch)) is not None and all(map(self.takes, contents))

    def lock(self, memory: Any) -> bool:
        """Page-locks a slab if there is room, and returns whether it did. Others are left to ``pin_memory``."""
        address, size = memory.ctypes.data, memory.nbytes
        with self._guard:
            if not (self._locks_more and LARGE <= size <= self._room and self._ask("Register", address, size, 0)):
                return False
            self._room, self._locked[address] = self._room - size, (memory.base, size)
        weakref.finalize(memory, self._given_up.append, address).atexit = False
        return True

    def unlock(self, address: int) -> None:
        """Unlocks a slab that the GPU does not read, if it is locked."""
        with self._guard:
            if address in self._locked:
                mapping, size = self._locked.pop(address)
                if self._ask("Unregister", address):
                    self._room += size
                else:
                    _still_locked.append(mapping)

    def _ask(self, verb: str, *arguments: int) -> bool:
        """Returns whether CUDA has done it. Any thread may ask, and without a device it would take GPU 0."""
        with torch.cuda.device(self.device):
            if not int(getattr(torch.cuda.cudart(), f"cudaHost{verb}")(*arguments)):
                return True
            self._locks_more = False
            with suppress(RuntimeError):  # the next kernel reports the failure, and that must not be the user's
                torch.ones(1, device=self.device)
            return False

    def after_reads(self, give_back: Callable[[], None]) -> None:
        """Has `collect` call ``give_back`` once our stream has finished the copies that it has been given."""
        self._released.append(give_back)

    def collect(self, wait: bool = False) -> None:
        """Gives back the slabs that the GPU has read, and unlocks those that were given up."""
        if os.getpid() != self._pid or torch.cuda.is_current_stream_capturing():
            return
        with self._guard:
            if released := [self._released.popleft() for _ in range(len(self._released))]:
                self._reading.append((self._stream.record_event(), released))
            if wait:
                self._stream.synchronize()
            while self._reading and self._reading[0][0].query():
                _call_all(self._reading.popleft()[1])
            while self._given_up:
                self.unlock(self._given_up.popleft())

    def copy(self, batch: Any) -> Any:
        """Returns the batch with its large, page-locked tensors on the device. The host does not wait for them."""
        copies: list[torch.Tensor] = []

        def move(tensor: torch.Tensor) -> torch.Tensor:
            copies.append(tensor.to(self.device, non_blocking=True))
            return copies[-1]

        with torch.cuda.stream(self._stream):
            batch = _with_locked(batch, move)
        if copies:
            current = torch.cuda.current_stream(self.device)
            current.wait_event(self._stream.record_event())
            for tensor in copies:
                tensor.record_stream(current)
        return batch

    @staticmethod
    def for_user(batch: Any) -> Any:
        """Returns the batch with its page-locked tensors in memory of torch's, which any stream may read."""
        return _with_locked(batch, lambda tensor: tensor.clone().pin_memory())

    def resident(self, dataset: Any) -> Any:
        """Returns a copy on the device of a `TensorDataset`, also in subsets, or None if that would not fit well."""
        twin = shallow_copy(dataset)
        if isinstance(dataset, Subset):
            twin.dataset = self.resident(dataset.dataset)
            return None if twin.dataset is None else twin
        if not all(is_simple(tensor) and tensor.is_cpu for tensor in dataset.tensors):
            return None
        if sum(tensor.nbytes for tensor in dataset.tensors) > _RESIDENT_SHARE * torch.cuda.mem_get_info(self.device)[0]:
            return None
        twin.tensors = tuple(tensor.to(self.device) for tensor in dataset.tensors)
        return twin

    @staticmethod
    def move_index(index: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        """Moves an index to the device through pinned memory, so that the host does not wait."""
        if len(index) and not 0 <= index.min() <= index.max() < len(tensor):
            raise IndexError  # as a gather does on the host. On a GPU it would end the process's use of CUDA
        return index.pin_memory().to(tensor.device, non_blocking=True)

    def close(self) -> None:
        """Waits for our copies, and unlocks every slab."""
        self._locks_more = False
        self.collect(wait=True)
        with self._guard:
            for address in list(self._locked):
                self.unlock(address)
        self._released = deque(maxlen=0)  # nothing would collect them

    def __reduce__(self) -> Any:
        return type(None), ()


def _call_all(functions: list[Callable[[], None]]) -> None:
    while functions:
        functions.pop()()


def _is_dense(value: Any) -> bool:
    return (
        type(value) is torch.Tensor and value.layout is torch.strided and not (value.is_nested or value.requires_grad)
    )


def _members(value: Any) -> list[Any] | None:
    """Returns a container's members, unless it moves or pins itself."""
    return None if hasattr(type(value), "to") or hasattr(type(value), "pin_memory") else children(value)


def _with_locked(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Returns the value with ``change`` applied to each tensor that can lie in a locked slab."""
    if _is_dense(value) and value.is_cpu and value.untyped_storage().nbytes() >= LARGE and value.is_pinned():
        return change(value)
    if (contents := _members(value)) is None:
        return value
    changed = [_with_locked(child, change) for child in contents]
    return value if all(map(operator.is_, changed, contents)) else rebuilt(value, changed)
