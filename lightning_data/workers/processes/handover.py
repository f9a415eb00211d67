"""Passes what one set of workers leaves to the next set of the same loader."""

import os
from typing import Any

from lightning_data.workers.processes.pool import Pool
from lightning_data.workers.transport.slabs import Receiver


class Handover:
    def __init__(self) -> None:
        self._left: list[tuple[Pool, Receiver | None]] = []
        self._pid = os.getpid()

    def leave(self, pool: Pool, receiver: Receiver | None) -> None:
        """The workers stop in the background."""
        pool.stop_soon()
        self._left.append((pool, receiver))

    def take(self) -> Receiver | None:
        """Waits for the earlier workers, so that what they held, such as a port or a lock, is free."""
        left, self._left = self._left, []
        for pool, _ in left:
            pool.stop()
        return left[-1][1] if left and os.getpid() == self._pid and not left[-1][0].abandoned else None

    def clear(self) -> None:
        if (receiver := self.take()) is not None:
            receiver.close()

    def __reduce__(self) -> Any:
        return Handover, ()
