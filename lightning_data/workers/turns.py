"""Lets one of a loader's threads run alone for a moment, so that it can tell its own random draws from the others'."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PATIENCE = 5.0  # seconds. The others may be waiting for a lock of the user's that this thread holds.
_own = threading.local()


class Turns:
    """Counts the threads that may be running users' code: the loading ones, and the one that takes their batches."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running, self._alone, self._given_up = 1, False, False

    def _enter(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._alone)
            self._running += 1

    def _leave(self) -> None:
        with self._changed:
            self._running -= 1
            if not self._running:
                self._changed.notify_all()

    @contextmanager
    def loading(self) -> Iterator[None]:
        self._enter()
        _own.turns = self
        try:
            yield
        finally:
            self._leave()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._leave()
        try:
            yield
        finally:
            self._enter()

    def give_up(self) -> None:
        """Ends all waiting for a turn alone, for good."""
        with self._changed:
            self._given_up = True
            self._changed.notify_all()

    @contextmanager
    def alone(self, needed: Callable[[], bool]) -> Iterator[bool]:
        """Waits until no other thread runs, for as long as that is ``needed``. Yields whether the block runs alone."""
        if self._given_up or not needed() or not self._wait_for_turn(needed):
            yield False
            return
        _own.turns = None
        try:
            yield True
        finally:
            with self._changed:
                _own.turns, self._alone = self, False
                self._changed.notify_all()

    def _wait_for_turn(self, needed: Callable[[], bool]) -> bool:
        def may_go_on() -> bool:
            return not self._alone and (not self._running or self._given_up or not needed())

        with self._changed:
            with self.waiting():
                if not self._changed.wait_for(may_go_on, _PATIENCE) and not self._alone:
                    self.give_up()
            self._alone = self._running == 1 and needed()
            return self._alone


def own_turns() -> Turns | None:
    """Returns None unless this thread is one of a loader's, and others may be running."""
    return getattr(_own, "turns", None)
