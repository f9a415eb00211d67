"""Shared memory that a worker fills again and again, so that a batch faults in no fresh pages.

A slab is written only while neither side refers to what it holds. If the consumer keeps its batches, the worker makes
new slabs and never waits. The consumer maps a slab through ``/proc`` and holds no file open for it.
"""

import os
import weakref
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch

from lightning_data.memory import memfd

_HEADER = 64
_BUSY, _MAPPED = 0, 1  # bytes of the header
_IDLE_BATCHES = 16  # after which a slab is given up

Address = tuple[int, str, int]  # a slab's number, where to open it, and its size

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


def _map(path: str, size: int) -> Any:
    return torch.from_file(path, shared=True, size=size, dtype=torch.uint8, device="cpu").numpy()  # closes the file


@dataclass
class Slab:
    address: Address
    fd: int | None
    memory: Any
    used: int = 0  # the batch that it last served
    view: "weakref.ref[Any] | None" = None

    def free(self) -> bool:
        return not self.memory[_BUSY] and (self.view is None or self.view() is None)

    def send(self) -> Address:
        self.memory[_BUSY] = 1
        return self.address

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None


class Supply:
    """The worker's side."""

    def __init__(self) -> None:
        self._slabs: list[Slab] = []
        self._numbers = count()
        self._batch = 0
        self.name = os.readlink("/proc/self")

    def take(self, size: int) -> tuple[Slab, Any]:
        """A slab, and an array of ``size`` bytes in it that keeps it taken."""
        room = _HEADER + (1 << (size - 1).bit_length())  # pages that are never touched cost nothing
        slab = next((slab for slab in self._slabs if slab.address[2] == room and slab.free()), None)
        if slab is None:
            fd = memfd.create("lightning_data batch")
            os.fchmod(fd, 0o600)
            os.ftruncate(fd, room)
            path = f"/proc/{self.name}/fd/{fd}"
            self._slabs.append(slab := Slab((next(self._numbers), path, room), fd, _map(path, room)))
        view = slab.memory[_HEADER : _HEADER + size]
        slab.used, slab.view = self._batch, weakref.ref(view)
        return slab, view

    def end_batch(self) -> list[int]:
        """Returns the numbers of the slabs that will not come again."""
        self._batch += 1
        retired = []
        for slab in list(self._slabs):
            mapped = slab.memory[_MAPPED]
            if mapped:
                slab.close()
            if self._batch - slab.used > _IDLE_BATCHES and (mapped or not slab.memory[_BUSY]):
                slab.close()
                self._slabs = [other for other in self._slabs if other is not slab]
                retired.append(slab.address[0])
        return retired


class Receiver:
    """The consumer's side."""

    def __init__(self) -> None:
        self._mapped: dict[tuple[str, int], Any] = {}

    def lease(self, worker: str, address: Address) -> Any:
        """The slab's bytes. The worker gets it back when the array and all views of it are gone."""
        number, path, size = address
        memory = self._mapped.get((worker, number))
        if memory is None:
            memory = self._mapped[worker, number] = _map(path, size)
            memory[_MAPPED] = 1
        # NumPy lets a view of a view refer to the first owner; a memoryview in between makes this array the owner.
        view = np.frombuffer(memoryview(memory)[_HEADER:], np.uint8)
        weakref.finalize(view, _give_back, memory, _forks).atexit = False
        return view

    def forget(self, worker: str, numbers: list[int]) -> None:
        for number in numbers:
            self._mapped.pop((worker, number), None)


def _give_back(memory: Any, forks: int) -> None:
    if forks == _forks:  # otherwise a child may still hold the batch
        memory[_BUSY] = 0
