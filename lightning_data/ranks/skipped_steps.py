"""Finds out whether a step that one rank skips is skipped by all. A step that is taken costs no collective."""

import threading

from lightning_data.ranks.store import Board

_TAKEN = -1


class SkippedSteps:
    """Without a ``board`` it cannot tell, and takes all ranks to agree."""

    def __init__(self, board: Board | None = None) -> None:
        self._board, self._lock = board, threading.Lock()
        self._steps = self._round = 0
        self._answered = False

    def take(self) -> None:
        self._steps += 1

    def skip(self) -> bool:
        """Waits until every rank has come to this step. Returns whether all skip it."""
        if self._board is None:
            return True
        with self._lock:
            self._answer(self._board, self._steps)
            alike = set(self._board.read(f"skips/{self._round}")) == {self._steps}
            self._steps, self._round, self._answered = self._steps + 1, self._round + 1, False
        return alike

    def answer_others(self) -> None:
        """For the board's thread."""
        if self._board is not None and self._lock.acquire(blocking=False):
            try:
                if (skipped := self._board.first(f"skips/{self._round}")) is not None and self._steps > skipped:
                    self._answer(self._board, _TAKEN)
            finally:
                self._lock.release()

    def _answer(self, board: Board, step: int) -> None:
        if not self._answered:
            self._answered = True
            board.post(f"skips/{self._round}", step)
