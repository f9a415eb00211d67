"""Exchanges through the process group's store, which needs no connection between ranks and pairs with no collective."""

import json
from typing import Any

import torch.distributed as dist

from lightning_data.ranks.alarm import Alarm, poll


class Board:
    """Each rank posts one plain value under a key, from any thread, and can read all once all have."""

    def __init__(self, store: "dist.Store", rank: int, size: int, timeout: float, alarm: Alarm) -> None:
        self._store, self.rank, self.size, self._timeout, self._alarm = store, rank, size, timeout, alarm

    def post(self, key: str, value: Any) -> None:
        self._store.append(key, json.dumps([self.rank, value]) + "\n")  # type: ignore[attr-defined]
        self._store.add(f"{key}/count", 1)

    def has(self, key: str) -> bool:
        """Whether any rank has posted."""
        return self._store.check([key])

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
