"""Exchanges through the process group's store, which needs no connection between ranks and pairs with no collective."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from lightning_data.ranks.alarm import Alarm, poll, watch_interval


class StoreExchange:
    """Each rank posts one plain value under a key, from any thread, and can read all once all have."""

    def __init__(self, store: "dist.Store", rank: int, size: int, timeout: float, alarm: Alarm) -> None:
        self._store, self.rank, self.size, self._timeout, self._alarm = store, rank, size, timeout, alarm

    def post(self, key: str, value: Any) -> None:
        self._store.append(key, json.dumps([self.rank, value]) + "\n")  # type: ignore[attr-defined]
        self._store.add(f"{key}/count", 1)

    def first(self, key: str) -> Any:
        """What the first rank has posted, or None."""
        return json.loads(self._store.get(key).splitlines()[0])[1] if self._store.check([key]) else None

    def read(self, key: str) -> list[Any]:
        """After this rank's own `post`. By rank."""

        def complete() -> bool:
            self._alarm.raise_if_heard()
            return self._store.add(f"{key}/count", 0) >= self.size

        poll(complete, self._timeout)
        values = dict(map(json.loads, self._store.get(key).splitlines()))
        if absent := [rank for rank in range(self.size) if rank not in values]:
            raise RuntimeError(f"Ranks {absent} did not answer within {self._timeout:.0f} s. They may have ended.")
        return [values[rank] for rank in range(self.size)]

    def exchange(self, key: str, value: Any) -> list[Any]:
        self.post(key, value)
        return self.read(key)

    @contextmanager
    def watching(self, look: Callable[[], None]) -> Iterator[None]:
        """Calls ``look`` now and then from a thread, since the main one may be waiting in a collective."""
        over = threading.Event()

        def watch() -> None:
            with suppress(RuntimeError):  # the store has gone with its rank
                while not over.wait(watch_interval(self.size)):
                    look()

        thread = threading.Thread(target=watch, name="lightning_data exchange", daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()
