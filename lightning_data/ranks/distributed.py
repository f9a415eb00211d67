"""Lets ranks agree through ``torch.distributed``.

Collectives go through a gloo group of our own, which costs no GPU synchronisation. Whatever must not hang goes through
the store instead.
"""

import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from lightning_data.ranks.alarm import Alarm
from lightning_data.ranks.base import Ranks
from lightning_data.ranks.collectives import Listener, watching_collectives
from lightning_data.ranks.gloo import GlooGroup
from lightning_data.ranks.local_all_reduce import LocalAllReduce, connect_locally
from lightning_data.ranks.network import reachable_interface
from lightning_data.ranks.polling import poll
from lightning_data.ranks.store_exchange import StoreExchange

T = TypeVar("T")


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def default_store() -> "dist.Store":
    return dist.distributed_c10d._get_default_store()  # torch has no public way to the store


class DistributedRanks(Ranks):
    _local: LocalAllReduce | None = None

    def __init__(self, name: str, timeout: timedelta | None = None, group: "dist.ProcessGroup | None" = None) -> None:
        """Connects the members of ``group``. ``name`` is the same on all of them, and new to the store."""
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        timeout = timeout or dist.default_pg_timeout
        seconds = timeout.total_seconds()
        self._pid = os.getpid()
        self._store = dist.PrefixStore(f"lightning_data/{name}", default_store())
        self._alarm = Alarm(self._store, self.rank, self.size)
        self.exchange = StoreExchange(self._store, self.rank, self.size, seconds, self._alarm.raise_if_heard)
        with reachable_interface(self.exchange):
            self._gloo = GlooGroup(dist.PrefixStore("gloo", self._store), self.rank, self.size, timeout)
        self._waits = 0
        self._local = connect_locally(self, seconds)

    def gather(self, value: T) -> list[T]:
        return self._gloo.gather(value)

    def broadcast(self, value: T, source: int = 0) -> T:
        return self._gloo.broadcast(value, source)

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        return (self._local or self._gloo).all_reduce_max(values)

    def wait(self) -> None:
        self._waits += 1
        self._store.add("waits", 1)

        def all_arrived() -> bool:
            self._alarm.raise_if_urgent()
            return self._store.add("waits", 0) >= self._waits * self.size

        poll(all_arrived)
        self.all_reduce_max([0])  # the store's rank must not leave while others still ask it

    def collect(self, key: str, value: T, patience: float) -> list[T | None]:
        values: list[T | None] = [None] * self.size
        values[self.rank] = value
        if self.rank:
            self._store.set(f"{key}/{self.rank}", pickle.dumps(value))  # type: ignore[arg-type]
            return values
        keys = {rank: f"{key}/{rank}" for rank in range(1, self.size)}
        poll(lambda: self._store.check(list(keys.values())), patience)
        for rank, name in keys.items():
            if self._store.check([name]):
                values[rank] = pickle.loads(self._store.get(name))
                self._store.delete_key(name)
        return values

    def all_came(self, key: str, patience: float) -> bool:
        verdict = f"{key}/verdict"
        everyone = self._store.add(key, 1) == self.size
        if not everyone:
            poll(lambda: self._store.check([verdict]), patience)
        return self._store.compare_set(verdict, "", "yes" if everyone else "no") == b"yes"

    def tally(self, key: str, member: str) -> int | None:
        own = super().tally(key, member)
        try:
            return self._store.add(key, 1) if self._store.add(f"{key}/{member}", 1) == 1 else None
        except RuntimeError:  # in a loop of the user's, the store's rank may have finished and left
            return own

    @contextmanager
    def watching_collectives(self, listener: Listener) -> Iterator[bool]:
        with watching_collectives(listener):
            yield True

    @contextmanager
    def together(self, doing: str) -> Iterator[None]:
        outer, self._alarm.doing = self._alarm.doing, doing
        yield
        self.wait()
        self._alarm.doing = outer

    def watching(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self._alarm.armed()

    def setting_up(self, doing: str | None) -> None:
        self._alarm.doing = doing

    def close(self) -> None:
        if self._local is not None and os.getpid() == self._pid:
            self._local.close()
        self._gloo.close()
