"""Lets any rank ask for something, such as a stop, that all then do at one point. It costs a step no collective.

Every rank counts the points that it passes. One that has a request opens a `Ballot` with its count. The others vote
from a thread, since their main threads may be in a collective. All act at the first point after the furthest.

A rank waits only briefly for the votes: a compiled step may keep another rank's thread from running until this one
has taken its own step. It then goes on, and votes again for each point before it passes it.
"""

import threading
from collections import Counter
from enum import Flag, auto

from lightning_data.ranks.ballot import Ballot, Count
from lightning_data.ranks.base import Ranks
from lightning_data.ranks.polling import poll, watch_interval
from lightning_data.ranks.store_exchange import StoreExchange

_PATIENCE = 2.0  # seconds that a rank waits for votes, beyond the time between two looks of the others' threads


class Request(Flag):
    TERMINATE = auto()
    INTERRUPT = auto()
    REQUEUE = auto()


_KINDS = list(Request)
_NOTHING = Request(0)


class Requests:
    """One rank's requests. Without an ``exchange``, the ranks learn of each other's only when they `meet`."""

    def __init__(self, ranks: Ranks, exchange: StoreExchange | None = None) -> None:
        self._ranks, self._exchange = ranks, exchange
        self._asked: Counter[Request] = Counter()
        self._granted: Counter[Request] = Counter()  # a signal that reaches the ranks at different times counts once
        self._lock = threading.Lock()
        self._passed = (0, 0)  # the points that all ranks pass, and this rank's own points since the last of those
        self._ballots = 0
        self._ballot = self._next_ballot()

    def _next_ballot(self) -> Ballot | None:
        if self._exchange is None:
            return None
        self._ballots += 1
        return Ballot(self._exchange.store, f"requests/{self._ballots}", self._ranks.size)

    def ask(self, what: Request) -> None:
        """Makes a request. It takes no lock, so a signal handler may call it."""
        self._asked[what] += 1

    def pending(self) -> Request:
        if not self._asked:
            return _NOTHING
        return Request(sum(what.value for what in _KINDS if self._asked[what] > self._granted[what]))

    def passing(self, by_all: bool = True) -> Request:
        """Counts a point, and returns the requests that are due at it.

        Points that are not passed ``by_all`` must be followed by one that is, with no collective that only some begin.
        """
        point = (self._passed[0] + 1, 0) if by_all else (self._passed[0], self._passed[1] + 1)
        if self._ballot is None:
            return self._grant(self.pending()) if self._asked and self._ranks.size == 1 else _NOTHING
        with self._lock:
            ballot = self._ballot
            if (ballot.voted or self.pending()) and point > self._vote(ballot).furthest:
                poll(lambda: self._ends_wait(ballot), _PATIENCE + watch_interval(self._ranks.size), self._ranks.size)
                ballot.vote(Count(point, hurried=True))
            self._passed = point
            if ballot.count.final and point > ballot.count.furthest:
                return self._grant(Request(ballot.count.requests))
            return _NOTHING

    def _vote(self, ballot: Ballot) -> Count:
        return ballot.vote(Count(self._passed, self.pending().value))

    def _ends_wait(self, ballot: Ballot) -> bool:
        return ballot.count.hurried or self._vote(ballot).final

    def meet(self) -> Request:
        """Returns every request that any rank has pending, so that none is left waiting. A collective."""
        pending = self.pending()
        asked = self._ranks.all_reduce_max([what in pending for what in _KINDS])
        with self._lock:
            return self._grant(Request(sum(what.value for what, due in zip(_KINDS, asked, strict=True) if due)))

    def _grant(self, due: Request) -> Request:
        if due:
            self._granted.update(what for what in _KINDS if what in due)
            self._ballot = self._next_ballot()
        return due

    def answer_others(self) -> None:
        """Votes if this rank or another has made a request. The exchange's thread calls this."""
        ballot = self._ballot
        if ballot is not None and not ballot.voted and (self.pending() or ballot.is_open()):
            with self._lock:
                if ballot is self._ballot:
                    self._vote(ballot)
