"""Lets ranks agree through ``torch.distributed``.

Collectives go through a tree of our own, which costs no GPU synchronisation. Whatever must not hang goes through the
store instead.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from lightning_data.order.keys import derive_seed
from lightning_data.ranks.alarm import Alarm
from lightning_data.ranks.base import Ranks
from lightning_data.ranks.collectives import Listener, watching_collectives
from lightning_data.ranks.polling import poll
from lightning_data.ranks.store import default_store, hand_in, own_store, take_in
from lightning_data.ranks.store_exchange import StoreExchange
from lightning_data.ranks.topology import keep_tree, take_tree
from lightning_data.ranks.tree import Tree

T = TypeVar("T")


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


class DistributedRanks(Ranks):
    exchange: StoreExchange

    def __init__(self, name: str, timeout: timedelta | None = None, group: "dist.ProcessGroup | None" = None) -> None:
        """Connects the members of ``group``. ``name`` is the same on all of them, and new to the store."""
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        seconds = (timeout or dist.default_pg_timeout).total_seconds()
        self._pid, self._failed = os.getpid(), False
        self._server = default_store()  # which lives on through this if the world is destroyed
        self._store = dist.PrefixStore(f"lightning_data/{name}", own_store())
        self._alarm = Alarm(self._store, self.rank, self.size)
        self.exchange = StoreExchange(self._store, self.rank, self.size, seconds, self._alarm.raise_if_heard)
        members = dist.get_process_group_ranks(group or dist.group.WORLD)
        self._group = self._pid, self.rank, seconds, tuple(members)
        self._tree = take_tree(self._group, name, self._store, self.exchange, seconds)

    def gather(self, value: T) -> list[T]:
        values = self._tree.gather(value)
        return [values[rank] for rank in range(self.size)]

    def gather_on_first(self, value: T) -> list[T | None]:
        return self._by_rank(value, self._tree.gather(value, everywhere=False))

    def _by_rank(self, own: T, others: dict[int, T]) -> list[T | None]:
        return [others.get(rank, own if rank == self.rank else None) for rank in range(self.size)]

    def broadcast(self, value: T, source: int = 0) -> T:
        return self._tree.broadcast(value, source)

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        return self._tree.all_reduce_max(values)

    def wait(self) -> None:
        self._alarm.raise_if_urgent()
        self._tree.wait()

    def collect(self, key: str, value: T, patience: float) -> list[T | None]:
        if self.rank:
            hand_in(self._store, key, self.rank, value)
            return self._by_rank(value, {})
        patience *= 1 + self.size / 256  # the more ranks there are, the later is the last
        return self._by_rank(value, take_in(self._store, key, range(1, self.size), patience))

    def all_came(self, key: str, patience: float) -> bool:
        verdict = f"{key}/verdict"
        everyone = self._store.add(key, 1) == self.size
        if not everyone:
            poll(lambda: self._store.check([verdict]), patience, self.size)
        return self._store.compare_set(verdict, "", "yes" if everyone else "no") == b"yes"

    def tally(self, key: str, member: str) -> int | None:
        own = super().tally(key, member)
        try:  # the store takes no long keys
            return self._store.add(key, 1) if self._store.add(f"{key}/{derive_seed(member)}", 1) == 1 else None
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

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with self._alarm.armed(self.exchange.stop_watching):
                yield
        except BaseException:
            self._failed = True
            raise

    def setting_up(self, doing: str | None) -> None:
        self._alarm.doing = doing

    def close(self) -> None:
        """Keeps the tree for the next run. After a failure it closes it, which ends the other ranks' collectives."""
        if os.getpid() == self._pid:
            tree, self._tree = self._tree, Tree("", self.rank, 0, closed=True)
            if self._failed:
                tree.close()
            keep_tree(self._group, tree)
