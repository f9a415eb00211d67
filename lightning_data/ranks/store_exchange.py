"""Exchanges values through torch.distributed's store, which works whatever collective the other ranks are in."""

import json
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch.distributed as dist

from lightning_data.ranks.polling import poll, watch_interval, watcher_thread


class StoreExchange:
    """Lets each rank post one JSON value under a key, from any thread, and read those of all ranks."""

    def __init__(self, store: "dist.Store", rank: int, size: int, timeout: float, check: Callable[[], None]) -> None:
        """``check`` is called while this rank waits, and raises if another rank has failed."""
        self._store, self.rank, self.size, self._timeout, self._check = store, rank, size, timeout, check

    def post(self, key: str, value: Any) -> None:
        self._store.append(key, json.dumps([self.rank, value]) + "\n")  # type: ignore[attr-defined]
        self._store.add(f"{key}/count", 1)

    def first(self, key: str) -> Any:
        """Returns the value that was posted first under the key, or None if there is none yet."""
        return json.loads(self._store.get(key).splitlines()[0])[1] if self._store.check([key]) else None

    def read(self, key: str) -> list[Any]:
        """Waits until all ranks have posted, this one included, and returns their values in the order of the ranks."""

        def complete() -> bool:
            self._check()
            return self._store.add(f"{key}/count", 0) >= self.size

        poll(complete, self._timeout)
        values = dict(map(json.loads, self._store.get(key).splitlines()))
        if absent := [rank for rank in range(self.size) if rank not in values]:
            raise RuntimeError(f"Ranks {absent} did not answer within {self._timeout:.0f} s. They may have ended.")
        return [values[rank] for rank in range(self.size)]

    def gather(self, key: str, value: Any) -> list[Any]:
        self.post(key, value)
        return self.read(key)

    def watching(self, look: Callable[[], None]) -> AbstractContextManager[None]:
        """Calls ``look`` now and then from a thread, since the main one may be waiting in a collective."""

        def watch(stop: threading.Event) -> None:
            with suppress(RuntimeError):  # the store has gone with its rank
                while not stop.wait(watch_interval(self.size)):
                    look()

        return watcher_thread("exchange", watch)

    @property
    def store(self) -> "dist.Store":
        return self._store


class Rounds:
    """A series of exchanges. Any rank opens the current round by answering it, and each rank answers it once."""

    def __init__(self, exchange: StoreExchange, name: str) -> None:
        self._exchange, self._name = exchange, name
        self.number = 0
        self.answered = False

    def answer(self, value: Any) -> None:
        if not self.answered:
            self.answered = True
            self._exchange.post(f"{self._name}/{self.number}", value)

    def first_answer(self) -> Any:
        return self._exchange.first(f"{self._name}/{self.number}")

    def answers(self) -> list[Any]:
        return self._exchange.read(f"{self._name}/{self.number}")

    def advance(self) -> None:
        self.number, self.answered = self.number + 1, False
