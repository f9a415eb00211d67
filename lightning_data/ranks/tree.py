"""Runs every collective in one way: values are combined on their way up a tree to rank 0, and a result comes down."""

import pickle
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch.distributed as dist

T = TypeVar("T")
_Pickles = dict[bytes, list[int]]  # each distinct value, with the ranks that have it
_ENDLESS = 24 * 86400.0  # seconds, about the most that a socket takes


class Link(Protocol):
    """One rank's end of a connection. The two ranks take turns, and begin each collective with `expect`."""

    def expect(self, timeout: float) -> None: ...

    def send(self, data: bytes) -> None: ...

    def receive(self) -> bytes: ...

    def close(self) -> None: ...


@dataclass
class Tree:
    """One rank's links. If a collective fails, it closes them all, and so the failure spreads to every rank."""

    name: str  # the same on all ranks, and for no other tree
    rank: int
    timeout: float
    parent: Link | None = None
    children: list[Link] = field(default_factory=list)
    closed: bool = False

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        return self._reduce(len(values), list(map(int, values)), _maxima)

    def wait(self) -> None:
        """Waits for all ranks for as long as they live."""
        usual, self.timeout = self.timeout, _ENDLESS
        try:
            self.all_reduce_max([])
        finally:
            self.timeout = usual

    def broadcast(self, value: T, source: int) -> T:
        (data,) = self._reduce(f"from {source}", self._own(value) if self.rank == source else {}, _united)
        return value if self.rank == source else pickle.loads(data)

    def gather(self, value: T, everywhere: bool = True) -> dict[int, T]:
        """Returns the values by rank. Without ``everywhere``, the ranks other than 0 get none."""
        pickles = self._reduce(f"gather {everywhere}", self._own(value), _united, None if everywhere else {})
        return {rank: pickle.loads(data) for data, ranks in pickles.items() for rank in ranks}

    def _own(self, value: object) -> _Pickles:
        return {pickle.dumps(value): [self.rank]}

    def _reduce(self, kind: object, value: T, combine: Callable[[T, T], T], answer: T | None = None) -> T:
        """Returns all ranks' values combined. If there is an ``answer``, the ranks other than 0 get that instead.

        Each message carries the ``kind`` of the collective, so that a rank that is in another is noticed.
        """
        if self.closed:
            raise dist.DistNetworkError("This rank waited to agree with the others, and their connection is closed.")
        started = time.monotonic()
        try:
            for link in self._links():
                link.expect(self.timeout)
            for child in self.children:
                value = combine(value, _read(child.receive(), kind))
            if self.parent is None:
                message = pickle.dumps((kind, value if answer is None else answer))
            else:
                self.parent.send(pickle.dumps((kind, value)))
                value = _read(message := self.parent.receive(), kind)
            for child in self.children:
                child.send(message)
        except BaseException as error:
            self.close()
            if not isinstance(error, OSError) and type(error) is not RuntimeError:  # gloo raises plain ones
                raise
            late = time.monotonic() - started >= self.timeout
            what = "did not come in time" if late else "has ended, or is at another point"
            raise dist.DistNetworkError(f"This rank waited to agree with the others, and one {what}.") from error
        return value

    def _links(self) -> list[Link]:
        return self.children if self.parent is None else [self.parent, *self.children]

    def close(self) -> None:
        self.closed = True
        for link in self._links():
            link.close()


def _read(message: bytes, kind: object) -> Any:
    theirs, value = pickle.loads(message)
    if theirs != kind:
        raise ConnectionAbortedError(theirs, kind)
    return value


def _maxima(first: list[int], second: list[int]) -> list[int]:
    return list(map(max, first, second))


def _united(first: _Pickles, second: _Pickles) -> _Pickles:
    for data, ranks in second.items():
        first.setdefault(data, []).extend(ranks)
    return first
