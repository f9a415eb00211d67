"""The rank's end of the way from a pool's workers: it maps their slabs, and lends them to batches."""

import os
import secrets
import socket
import threading
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from lightning_data.workers.transport.slabs import HEADER, PageLocks, Slab
from lightning_data.workers.transport.store import SlabStore

_WORTH_HANDING_ON = 2**20  # bytes; the rank holds a descriptor for each such slab

SlabSizes = dict[int, list[int]]  # by worker

receivers: "weakref.WeakValueDictionary[str, Receiver]" = weakref.WeakValueDictionary()
_held_open: "weakref.WeakSet[Slab]" = weakref.WeakSet()
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


class Receiver:
    """Serves one pool. Its workers get slabs of these ``sizes`` from the store, and `hand_over` updates the sizes."""

    def __init__(self, locks: PageLocks | None = None, sizes: SlabSizes | None = None) -> None:
        self.store, self._sizes = SlabStore.of_this_process(locks), {} if sizes is None else sizes
        self.name = secrets.token_hex(8)  # batches addressed to it are decoded as they are unpickled
        self._slabs: dict[int, dict[int, Slab]] = {}  # by worker and number
        self._channels: dict[int, socket.socket] = {}  # by worker
        self._resting = False  # its workers wait for another pass
        self._quiet = threading.Event()
        weakref.finalize(self, _close, self._channels)
        receivers[self.name] = self

    def connect(self, worker: int) -> socket.socket:
        """Returns a new worker's end of its channel, at which slabs from the store wait."""
        own, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        own.setblocking(False)
        self._channels[worker], self._slabs[worker] = own, {}
        for slab in self.store.take(self._sizes.get(worker, [])):
            slab.give_back()  # its batch may never have been read
            with suppress(OSError):  # the worker makes another
                slab.send(own)
                self._slabs[worker][slab.number] = slab
        return theirs

    def lease(self, worker: int, number: int) -> Any:
        """Returns a slab's bytes. The worker gets the slab back when the array and all views of it are gone."""
        slabs, locks = self._slabs[worker], self.store.locks
        while number not in slabs:
            slab = Slab.receive(self._channels[worker])
            slabs[slab.number] = slab
            if len(slab.memory) < _WORTH_HANDING_ON or len(_held_open) > os.sysconf("SC_OPEN_MAX") // 8:
                slab.close()
            else:
                _held_open.add(slab)
        slab = slabs[number]
        slab.lent = True
        # NumPy lets a view of a view refer to the first owner; a memoryview in between makes this array the owner.
        view = np.frombuffer(memoryview(slab.memory)[HEADER:], np.uint8)
        weakref.finalize(view, _release, slab, locks, _forks).atexit = False
        return view

    def lock(self, worker: int, numbers: list[int], batch: Any) -> None:
        """Page-locks the slabs of a batch that has just arrived, or unlocks them if its step would see into them."""
        if (locks := self.store.locks) is None:
            return
        wanted = locks.takes(batch)
        for slab in filter(None, map(self._slabs.get(worker, {}).get, numbers)):
            if wanted:
                slab.locked = slab.locked or locks.lock(slab.memory)
            elif slab.locked:
                locks.unlock(slab.memory.ctypes.data)
                slab.locked = False

    def forget(self, worker: int, numbers: list[int]) -> None:
        for number in numbers:
            if (slab := self._slabs.get(worker, {}).pop(number, None)) is not None:
                slab.close()
                _held_open.discard(slab)

    def hand_over(self, quiet: bool) -> None:
        """Gives the slabs to the store, as the pool stops. They are used again after a call that says ``quiet``."""
        if self._slabs:
            self.store.note_use(self._bytes_of_all(resting=False))
            ended, self._slabs = self._slabs, {}
            self._sizes.clear()
            for worker, by_number in ended.items():
                slabs = list(by_number.values())
                self._sizes[worker] = [len(slab.memory) for slab in slabs]
                self.store.add(slabs, self._quiet)
            self.store.trim(self._bytes_of_all(resting=True))
        if quiet:
            self._quiet.set()

    def wake(self) -> None:
        self._resting = False

    def fits_at_rest(self) -> bool:
        """Counts the slabs as idle until `wake`, and returns whether the rank has room for them."""
        self.store.note_use(self._bytes_of_all(resting=False))
        self._resting = True
        if fits := self._bytes_of_all(resting=True) <= self.store.room:
            self.store.trim(self._bytes_of_all(resting=True))
        return fits

    def rest(self) -> bool:
        """Returns whether workers that have no request left may keep their slabs. If not, it has forgotten those."""
        if not (fits := self.fits_at_rest()):
            for worker, slabs in self._slabs.items():
                self.forget(worker, list(slabs))
        return fits

    def _bytes_of_all(self, resting: bool) -> int:
        """Returns the size of the slabs of all pools that share the store, and are at rest or not."""
        size = 0
        for each in filter(None, (ref() for ref in receivers.valuerefs())):
            if each.store is self.store and each._resting == resting:
                size += sum(len(slab.memory) for own in list(each._slabs.values()) for slab in list(own.values()))
        return size


def _release(slab: Slab, locks: PageLocks | None, forks: int) -> None:
    forked = forks != _forks

    def give_back() -> None:
        if not forked:  # otherwise a child may still hold the batch
            slab.give_back()

    if locks is not None and slab.locked:
        locks.after_reads(give_back)
    else:
        give_back()


def _close(channels: dict[int, socket.socket]) -> None:
    while channels:
        channels.popitem()[1].close()
