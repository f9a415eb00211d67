"""Lets any rank ask for something, such as a stop, that all then do at one point. It costs a step no collective.

Every rank counts the points that it passes. One that has a request posts it with its count, and waits. The others
answer with theirs from a thread, since their main threads may be waiting for this one in a collective. A rank that has
answered passes no point until it knows all counts, and all act at the first point after the highest.
"""

import threading
from collections import Counter

from lightning_data.ranks.base import Ranks
from lightning_data.ranks.store_exchange import Rounds, StoreExchange

_NOTHING: frozenset[str] = frozenset()


class Requests:
    """One rank's requests. Without an ``exchange``, the ranks learn of each other's only when they `meet`."""

    def __init__(self, ranks: Ranks, exchange: StoreExchange | None = None) -> None:
        self._ranks = ranks
        self._rounds = Rounds(exchange, "requests") if exchange else None
        self._asked: Counter[str] = Counter()
        self._granted: Counter[str] = Counter()  # a signal that reaches the ranks at different times counts once
        self._lock = threading.Lock()
        self._passed = (0, 0)  # the points that all ranks pass, and this rank's own points since the last of those
        self._agreed: tuple[tuple[int, ...], frozenset[str]] | None = None

    def ask(self, what: str) -> None:
        """Makes a request. It takes no lock, so a signal handler may call it."""
        self._asked[what] += 1

    def _pending(self) -> list[str]:
        return [what for what, count in list(self._asked.items()) if count > self._granted[what]]

    def passing(self, by_all: bool = True) -> frozenset[str]:
        """Counts a point, and returns the requests that are due at it.

        Points that are not passed ``by_all`` must be followed by one that is, with no collective that only some begin.
        """
        point = (self._passed[0] + 1, 0) if by_all else (self._passed[0], self._passed[1] + 1)
        if self._rounds is None:
            return self._grant(frozenset(self._pending())) if self._asked and self._ranks.size == 1 else _NOTHING
        with self._lock:
            if self._asked and self._pending():
                self._rounds.answer([self._passed, self._pending()])
            if self._rounds.answered and self._agreed is None:
                counts, wishes = zip(*self._rounds.answers(), strict=True)
                self._agreed = tuple(max(counts)), frozenset().union(*wishes)
            self._passed = point
            if self._agreed is None or point <= self._agreed[0]:
                return _NOTHING
            due, self._agreed = self._agreed[1], None
            self._rounds.advance()
            return self._grant(due)

    def meet(self) -> frozenset[str]:
        """Returns every request that any rank has pending, so that none is left waiting. A collective."""
        if not self._ranks.all_reduce_max([bool(self._pending())])[0]:
            return _NOTHING
        asked = frozenset().union(*self._ranks.gather(self._pending()))
        if self._rounds is None:
            return self._grant(asked)
        with self._lock:
            self._rounds.answer([self._passed, self._pending()])
        due = self.passing()
        return due | self._grant(asked - due)

    def _grant(self, due: frozenset[str]) -> frozenset[str]:
        self._granted.update(due)
        return due

    def answer_others(self) -> None:
        """Posts this rank's count if another rank has made a request. The exchange's thread calls this."""
        if self._rounds is None:
            return
        seen = self._rounds.number
        if self._rounds.first_answer() is not None:
            with self._lock:
                if seen == self._rounds.number:
                    self._rounds.answer([self._passed, self._pending()])
