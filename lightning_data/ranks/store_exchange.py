"""Exchanges values through torch.distributed's store, which works whatever collective the other ranks are in."""

import json
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch.distributed as dist

from lightning_data.order.keys import derive_seed
from lightning_data.ranks.polling import poll, watch_interval, watcher_thread


class StoreExchange:
    """Lets each rank post one small JSON value under a key, from any thread, and read which values were posted.

    Equal values are stored once, so what a rank reads does not grow with the number of ranks.
    """

    def __init__(self, store: "dist.Store", rank: int, size: int, timeout: float, check: Callable[[], None]) -> None:
        """``check`` is called while this rank waits, and raises if another rank has failed."""
        self._store, self.rank, self.size, self._timeout, self._check = store, rank, size, timeout, check
        self._looking, self._may_look = threading.Lock(), True

    def post(self, key: str, value: Any) -> None:
        line = json.dumps(value) + "\n"
        if self._store.add(f"{key}/{derive_seed(line)}", 1) == 1:
            self._store.append(key, line)  # type: ignore[attr-defined]
        self._store.append(f"{key}/ranks", f"{self.rank} ")  # type: ignore[attr-defined]
        self._store.add(f"{key}/count", 1)

    def first(self, key: str) -> Any:
        """Returns the value that was posted first under the key, or None if there is none yet."""
        return json.loads(self._store.get(key).splitlines()[0]) if self._store.check([key]) else None

    def read(self, key: str) -> list[Any]:
        """Waits until all ranks have posted, this one included, and returns each distinct value once."""

        def complete() -> bool:
            self._check()
            return self._store.add(f"{key}/count", 0) >= self.size

        if not poll(complete, self._timeout, self.size):
            absent = sorted(set(range(self.size)) - set(map(int, self._store.get(f"{key}/ranks").split())))
            raise RuntimeError(f"Ranks {absent} did not answer within {self._timeout:.0f} s. They may have ended.")
        return list(map(json.loads, self._store.get(key).splitlines()))

    def gather(self, key: str, value: Any) -> list[Any]:
        self.post(key, value)
        return self.read(key)

    def watching(self, look: Callable[[], None]) -> AbstractContextManager[None]:
        """Calls ``look`` now and then from a thread, since the main one may be waiting in a collective."""

        def watch(stop: threading.Event) -> None:
            with suppress(RuntimeError):  # the store has gone with its rank
                while not stop.wait(watch_interval(self.size)):
                    with self._looking:
                        if not self._may_look:
                            return
                        look()

        return watcher_thread("exchange", watch)

    def stop_watching(self) -> None:
        """Returns once no thread of `watching` is asking the store, or will ask it again."""
        with self._looking:
            self._may_look = False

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
        """Waits for all ranks, and returns each distinct answer once."""
        return self._exchange.read(f"{self._name}/{self.number}")

    def advance(self) -> None:
        self.number, self.answered = self.number + 1, False
