"""Finds out whether a step that one rank skips is skipped by all. A step that is taken costs no collective."""

import threading

from lightning_data.ranks.store_exchange import StoreExchange

_TAKEN = -1


class SkippedSteps:
    """Without a ``exchange`` it cannot tell, and takes all ranks to agree."""

    def __init__(self, exchange: StoreExchange | None = None) -> None:
        self._exchange, self._lock = exchange, threading.Lock()
        self._steps = self._round = 0
        self._answered = False

    def take(self) -> None:
        self._steps += 1

    def skip(self) -> bool:
        """Waits until every rank has come to this step. Returns whether all skip it."""
        if self._exchange is None:
            return True
        with self._lock:
            self._answer(self._exchange, self._steps)
            alike = set(self._exchange.read(f"skips/{self._round}")) == {self._steps}
            self._steps, self._round, self._answered = self._steps + 1, self._round + 1, False
        return alike

    def answer_others(self) -> None:
        """For the exchange's thread."""
        if self._exchange is not None and self._lock.acquire(blocking=False):
            try:
                if (skipped := self._exchange.first(f"skips/{self._round}")) is not None and self._steps > skipped:
                    self._answer(self._exchange, _TAKEN)
            finally:
                self._lock.release()

    def _answer(self, exchange: StoreExchange, step: int) -> None:
        if not self._answered:
            self._answered = True
            exchange.post(f"skips/{self._round}", step)
