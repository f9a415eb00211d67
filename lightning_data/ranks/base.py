"""The interface through which ranks agree, and its form for a rank that is alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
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
    exchange: "StoreExchange | None" = None

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        return [value]

    def broadcast(self, value: T, source: int = 0) -> T:
        return value

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        """The maximum of each value over the ranks. Cheap enough for every step."""
        return list(values)

    def wait(self) -> None:
        """A barrier without a time limit."""

    def collect(self, key: str, value: T, patience: float) -> list[T | None]:
        """Gives rank 0 the values of the ranks that call with this key in time. Any subset of ranks may call."""
        return [value]

    def all_came(self, key: str, patience: float) -> bool:
        """Whether all ranks call with this key in time. Any subset may call, and all get the same answer."""
        return True

    def tally(self, key: str, member: str) -> int | None:
        """Local. Adds to a set that ranks with a store have in common. Returns its size, unless it had this member."""
        members = vars(self).setdefault("_tallies", {}).setdefault(key, set())
        return None if member in members else members.add(member) or len(members)

    @contextmanager
    def watching_collectives(self, listener: Callable[[int | None], None]) -> Iterator[bool]:
        """Local. Tells the listener before user code communicates. Yields whether that can be seen."""
        yield False

    @contextmanager
    def together(self, doing: str) -> Iterator[None]:
        """Runs the block on every rank and waits for all. If one fails, all raise."""
        yield

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The scope of a run, in which a rank learns of another's failure."""
        yield

    def setting_up(self, doing: str | None) -> None:
        """Local. Until called with None, a failure of this rank stops the others at once."""

    def close(self) -> None:
        """Local. Ends the run's agreements."""

    def __reduce__(self) -> tuple[type["Ranks"], tuple[()]]:
        """A copy takes no part in the run."""
        return Ranks, ()
