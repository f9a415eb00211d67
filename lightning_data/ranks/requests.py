"""Lets any rank ask for something, such as a stop, that all then do at one point. It costs a step no collective.

Every rank counts the points that it passes. One that has a request posts it with its count, and waits. The others
answer with theirs from a thread, since their main threads may be waiting for this one in a collective. A rank that has
answered passes no point until it knows all counts, and all act at the first point after the highest.
"""

import threading
from collections import Counter

from lightning_data.ranks.base import Ranks
from lightning_data.ranks.store_exchange import StoreExchange

_NOTHING: frozenset[str] = frozenset()


class Requests:
    """Ranks without a ``exchange`` agree only where they `meet`."""

    def __init__(self, ranks: Ranks, exchange: StoreExchange | None = None) -> None:
        self._ranks, self._exchange = ranks, exchange
        self._asked: Counter[str] = Counter()
        self._granted: Counter[str] = Counter()  # a signal that reaches the ranks at different times counts once
        self._lock = threading.Lock()
        self._passed = (0, 0)
        self._round, self._answered = 0, False
        self._agreed: tuple[tuple[int, ...], frozenset[str]] | None = None

    def ask(self, what: str) -> None:
        """Safe in a signal handler."""
        self._asked[what] += 1

    def _open(self) -> list[str]:
        return [what for what, count in list(self._asked.items()) if count > self._granted[what]]

    def passing(self, by_all: bool = True) -> frozenset[str]:
        """What is due at this point.

        Points that are not passed ``by_all`` must be followed by one that is, with no collective that only some begin.
        """
        point = (self._passed[0] + 1, 0) if by_all else (self._passed[0], self._passed[1] + 1)
        if self._exchange is None:
            return self._grant(frozenset(self._open())) if self._asked and self._ranks.size == 1 else _NOTHING
        with self._lock:
            if self._asked and self._open():
                self._answer(self._exchange)
            if self._answered and self._agreed is None:
                counts, wishes = zip(*self._exchange.read(f"requests/{self._round}"), strict=True)
                self._agreed = tuple(max(counts)), frozenset().union(*wishes)
            self._passed = point
            if self._agreed is None or point <= self._agreed[0]:
                return _NOTHING
            return self._end_round(self._agreed[1])

    def meet(self) -> frozenset[str]:
        """A collective, for a point at which nothing that has been asked for may be left waiting."""
        if not self._ranks.all_reduce_max([bool(self._open())])[0]:
            return _NOTHING
        asked = frozenset().union(*self._ranks.gather(self._open()))
        if self._exchange is None:
            return self._grant(asked)
        with self._lock:
            self._answer(self._exchange)
        due = self.passing()
        return due | self._grant(asked - due)

    def _end_round(self, due: frozenset[str]) -> frozenset[str]:
        self._round, self._answered, self._agreed = self._round + 1, False, None
        return self._grant(due)

    def _grant(self, due: frozenset[str]) -> frozenset[str]:
        self._granted.update(due)
        return due

    def _answer(self, exchange: StoreExchange) -> None:
        if not self._answered:
            self._answered = True
            exchange.post(f"requests/{self._round}", [self._passed, self._open()])

    def answer_others(self) -> None:
        """For the exchange's thread."""
        if self._exchange is not None and self._exchange.first(f"requests/{(seen := self._round)}") is not None:
            with self._lock:
                if seen == self._round:
                    self._answer(self._exchange)
