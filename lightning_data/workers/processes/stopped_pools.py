"""Lets a loader's workers stop in the background, and hands their slabs to its next workers."""

from collections.abc import Callable
from typing import Any

from lightning_data.workers.transport.slabs import Receiver


class StoppedPools:
    def __init__(self) -> None:
        self._stops: list[Callable[[], Receiver | None]] = []

    def add(self, stop: Callable[[], Receiver | None]) -> None:
        """Remembers the `Pool.stop` of a pool that has begun to stop."""
        self._stops.append(stop)

    def wait(self) -> Receiver | None:
        """Waits for the workers to end, so that a port or lock of theirs is free. Returns the last pool's receiver."""
        stops, self._stops = self._stops, []
        receivers = [stop() for stop in stops]
        return receivers[-1] if receivers else None

    def clear(self) -> None:
        if (receiver := self.wait()) is not None:
            receiver.close()

    def __reduce__(self) -> Any:
        return StoppedPools, ()
