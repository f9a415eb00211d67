"""Gets batches to a CUDA device with no further copy on the host, and beside the model's work.

Slabs are page-locked once, so the GPU reads a batch where the worker stacked it. It may do so long after the last
reference to the batch has gone, so a slab goes back only when events on both streams have passed.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
import torch
from torch.utils.data import Subset

from lightning_data.objects.containers import children, rebuilt
from lightning_data.objects.copies import shallow_copy
from lightning_data.workers.gather import is_simple
from lightning_data.workers.transport.stacking import LARGE

_ENABLED = False  # this module has run only against stand-ins for CUDA's streams and events
_LOCKED_SHARE = 0.25  # of the machine's memory, for all its GPUs
_RESIDENT_SHARE = 0.1  # of the GPU's free memory, for one dataset


def has_feed(device: torch.device) -> bool:
    return _ENABLED and device.type == "cuda"


class CudaFeed:
    """Locks slabs, and copies batches to one device on a side stream. A run has one."""

    def __init__(self, device: torch.device, moves_datasets: bool) -> None:
        self.moves_datasets = moves_datasets  # no code of the user's would notice
        self.device, self._stream, self._pid = device, torch.cuda.Stream(device), os.getpid()
        self._room = int(psutil.virtual_memory().total * _LOCKED_SHARE) // max(torch.cuda.device_count(), 1)
        self._read: deque[tuple[list[Any], Callable[[], None]]] = deque()
        self._collecting = threading.Lock()

    def lock(self, memory: Any) -> bool:
        """Page-locks a slab if there is room, and returns whether it did. Others are left to ``pin_memory``."""
        if not LARGE <= memory.nbytes <= self._room:
            return False
        with torch.cuda.device(self.device):
            if int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, memory.nbytes, 0)):
                self._room = 0
                with suppress(RuntimeError):  # the next kernel reports the failure, and that must not be the user's
                    torch.ones(1, device=self.device)
                return False
        self._room -= memory.nbytes
        weakref.finalize(memory, self._unlock, memory.ctypes.data, memory.nbytes).atexit = False
        return True

    def _unlock(self, address: int, size: int) -> None:
        if os.getpid() == self._pid:
            torch.cuda.cudart().cudaHostUnregister(address)
            self._room += size

    def after_reads(self, give_back: Callable[[], None]) -> None:
        """Calls ``give_back`` once our stream and the current one, which may hold a user's copy, have got here."""
        if os.getpid() == self._pid:
            streams = self._stream, torch.cuda.current_stream(self.device)
            self._read.append(([stream.record_event() for stream in streams], give_back))
            self._collect()

    def _collect(self) -> None:
        if self._collecting.acquire(blocking=False):  # finalizers run on any thread, and inside one another
            try:
                while self._read and all(event.query() for event in self._read[0][0]):
                    self._read.popleft()[1]()
            finally:
                self._collecting.release()

    def copy(self, batch: Any) -> Any:
        """Returns the batch with its large, page-locked tensors on the device. The host does not wait for them."""
        self._collect()
        copies: list[torch.Tensor] = []
        with torch.cuda.stream(self._stream):
            batch = self._copied(batch, copies)
        if copies:
            current = torch.cuda.current_stream(self.device)
            current.wait_event(self._stream.record_event())
            for tensor in copies:
                tensor.record_stream(current)
        return batch

    def _copied(self, value: Any, copies: list[torch.Tensor]) -> Any:
        if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested:
            if value.is_cpu and value.nbytes >= LARGE and not value.requires_grad and value.is_pinned():
                copies.append(value.to(self.device, non_blocking=True))
                return copies[-1]
        if hasattr(type(value), "to") or (contents := children(value)) is None:  # what moves itself is left to that
            return value
        before = len(copies)
        contents = [self._copied(child, copies) for child in contents]
        return value if len(copies) == before else rebuilt(value, contents)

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
        for events, _ in list(self._read):
            for event in events:
                event.synchronize()
        self._collect()

    def __reduce__(self) -> Any:
        return type(None), ()
