"""Finds out whether a step that one rank skips is skipped by all. A step that is taken costs no collective."""

import threading

from lightning_data.ranks.store_exchange import Rounds, StoreExchange

_TAKEN = -1


class SkippedSteps:
    """Counts this rank's steps. Without an ``exchange`` it cannot ask the other ranks, and assumes that they agree."""

    def __init__(self, exchange: StoreExchange | None = None) -> None:
        self._rounds = Rounds(exchange, "skips") if exchange else None
        self._lock = threading.Lock()
        self._steps = 0

    def take(self) -> None:
        self._steps += 1

    def skip(self) -> bool:
        """Waits until every rank has come to this step, and returns whether all skip it."""
        if self._rounds is None:
            return True
        with self._lock:
            self._rounds.answer(self._steps)
            all_skip = set(self._rounds.answers()) == {self._steps}
            self._rounds.advance()
            self._steps += 1
        return all_skip

    def answer_others(self) -> None:
        """Tells a rank that skips a step if this rank has taken it. The exchange's thread calls this."""
        if self._rounds is not None and self._lock.acquire(blocking=False):
            try:
                if (skipped := self._rounds.first_answer()) is not None and self._steps > skipped:
                    self._rounds.answer(_TAKEN)
            finally:
                self._lock.release()
