"""Lets a loader's workers stop in the background, and gives its next workers slabs like theirs."""

import weakref
from collections.abc import Callable
from typing import Any

from lightning_data.workers.transport.receiver import Receiver, SlabSizes
from lightning_data.workers.transport.slabs import PageLocks
from lightning_data.workers.transport.store import SlabStore

# The `Pool.stop` of each pool that has begun to stop in this process, oldest first, with its loader's mark. A pool is
# freed, and its descriptors with it, as soon as its workers have ended.
_stopping: dict["weakref.WeakMethod[Callable[[], None]]", object] = {}


class StoppedPools:
    def __init__(self) -> None:
        self._mark = object()
        self._sizes: SlabSizes = {}
        self._store: SlabStore | None = None  # keeps it alive between passes

    def add(self, stop: Callable[[], None]) -> None:
        """Remembers the `Pool.stop` of a pool that has begun to stop."""
        _stopping[weakref.WeakMethod(stop)] = self._mark

    def wait(self) -> None:
        """Waits for the loader's workers to end, so that a port or lock of theirs is free.

        It also waits for those of other loaders, but for the latest, so that they do not pile up.
        """
        pools = list(_stopping.copy().items())
        for number, (ref, mark) in enumerate(pools, 1):
            if mark is self._mark or number < len(pools):
                if (stop := ref()) is not None:
                    stop()
                _stopping.pop(ref, None)

    def new_receiver(self, locks: PageLocks | None) -> Receiver:
        receiver = Receiver(locks, self._sizes)
        self._store = receiver.store
        return receiver

    def clear(self) -> None:
        self.wait()
        self._store = None

    def __reduce__(self) -> Any:
        return StoppedPools, ()
