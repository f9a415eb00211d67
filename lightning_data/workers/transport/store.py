"""Keeps the slabs of a rank's finished loaders for the workers that come next, within one bound for all loaders.

The bound is twice the most that running loaders have used at once, so training and validation each find theirs again.
"""

import os
import threading
import weakref

from lightning_data.workers.transport.slabs import PageLocks, Slab


class SlabStore:
    """It needs no lock, which a finalizer could wait for: whoever pops a slab has it."""

    def __init__(self, locks: PageLocks | None) -> None:
        self.locks = locks
        self.room = 0  # bytes
        self._slabs: dict[Slab, threading.Event] = {}  # the oldest first

    @classmethod
    def of_this_process(cls, locks: PageLocks | None) -> "SlabStore":
        """Returns the store for slabs under these locks. It lives for as long as a loader refers to it."""
        return _stores.setdefault((os.getpid(), locks), cls(locks))

    def note_use(self, size: int) -> None:
        """Takes note of the bytes that running loaders hold now."""
        self.room = max(self.room, 2 * size)

    def add(self, slabs: list[Slab], quiet: threading.Event) -> None:
        """Keeps slabs that may be used again once ``quiet`` is set, which says that their workers write no more."""
        self._slabs.update({slab: quiet for slab in slabs if slab.fd is not None})

    def trim(self, kept_elsewhere: int) -> None:
        """Gives up the oldest slabs, until the rest fit beside the bytes that idle workers have kept."""
        size = kept_elsewhere
        for slab in reversed(self._slabs.copy()):
            size += len(slab.memory)
            if size > self.room:
                self._drop(slab)

    def take(self, sizes: list[int]) -> list[Slab]:
        """Returns a free slab for as many of the sizes as it can. Call it when a worker is about to start."""
        wanted, taken = list(sizes), []
        for slab, quiet in self._slabs.copy().items():
            if slab.lent:  # a forked worker inherits the batch, so the slab would never come back
                self._drop(slab)
            elif len(slab.memory) in wanted and quiet.is_set() and self._slabs.pop(slab, None) is not None:
                wanted.remove(len(slab.memory))
                taken.append(slab)
        return taken

    def _drop(self, slab: Slab) -> None:
        if self._slabs.pop(slab, None):
            slab.close()


_stores: "weakref.WeakValueDictionary[tuple[int, PageLocks | None], SlabStore]" = weakref.WeakValueDictionary()
