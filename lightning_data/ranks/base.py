"""Defines how ranks agree. The base class is a rank that is alone."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TypeVar

from lightning_data.ranks.store_exchange import StoreExchange

T = TypeVar("T")


class RankFailedError(RuntimeError):
    """Another rank failed. The message names it and the cause."""


def describe_failure(rank: int, doing: str, error: BaseException) -> str:
    details = "\n".join([str(error), *getattr(error, "__notes__", [])])
    return f"Rank {rank} failed in {doing} with {type(error).__name__}: {details[:4000]}"


class Ranks:
    """The processes, or threads, of one run. All of them must make the same calls, unless a method says otherwise."""

    rank = 0
    size = 1
    exchange: StoreExchange | None = None

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, in the order of the ranks."""
        return [value]

    def gather_on_first(self, value: T) -> list[T | None]:
        """Returns every rank's value on rank 0. The other ranks may get None in place of all but their own."""
        return list(self.gather(value))

    def broadcast(self, value: T, source: int = 0) -> T:
        return value

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        """Returns the maximum of each value over the ranks. It is cheap enough for every step."""
        return list(values)

    def wait(self) -> None:
        """Waits for all ranks, without a time limit."""

    def collect(self, key: str, value: T, patience: float) -> list[T | None]:
        """Gives rank 0 the values of the ranks that call with this key. Any subset of ranks may call.

        Rank 0 waits while values arrive. It gives up after a silence of ``patience`` seconds, or more in a large job.
        """
        return [value]

    def all_came(self, key: str, patience: float) -> bool:
        """Returns whether all ranks call with this key in time. Any subset may call, and all get the same answer."""
        return True

    def tally(self, key: str, member: str) -> int | None:
        """Adds to a set that ranks with a store share, and returns its size, or None if it already had the member.

        A rank may call this alone.
        """
        members = self._tallies[key]
        if member in members:
            return None
        members.add(member)
        return len(members)

    @cached_property
    def _tallies(self) -> dict[str, set[str]]:
        return defaultdict(set)

    @contextmanager
    def watching_collectives(self, listener: Callable[[int | None], None]) -> Iterator[bool]:
        """Calls the listener before user code on this rank communicates. Yields whether it can see that."""
        yield False

    @contextmanager
    def together(self, doing: str) -> Iterator[None]:
        """Runs the block on every rank and waits for all. If one fails, all raise."""
        yield

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Within the block, tells the other ranks if this one fails, and learns of their failures."""
        yield

    def setting_up(self, doing: str | None) -> None:
        """Makes a failure of this rank stop the others at once, until it is called with None. It is no collective."""

    def close(self) -> None:
        """Frees this rank's connections. It waits for no other rank, and does nothing in a forked child."""

    def __reduce__(self) -> tuple[type["Ranks"], tuple[()]]:
        """Pickles as a rank that is alone, since a copy takes no part in the run."""
        return Ranks, ()
