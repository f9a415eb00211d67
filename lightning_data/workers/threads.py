"""Loads a batch's samples on threads, and starts on the next batch while this one is collated and sent."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, NamedTuple

from lightning_data.objects.fingerprint import fingerprint
from lightning_data.workers.turns import Turns


class _Loading(NamedTuple):
    key: int
    samples: list[Any]
    tasks: list[Future[None]]


class Threads:
    """Calls ``load`` for each index of a batch, on ``count`` threads."""

    def __init__(self, count: int, load: Callable[[Any], Any]) -> None:
        self._count, self._load = count, load
        self._pool = ThreadPoolExecutor(count, "lightning_data fetch")
        self._ahead: _Loading | None = None
        self._turns = Turns()

    def load(self, indices: Any, following: Any) -> list[Any]:
        """Returns the samples of ``indices``, and starts on those of ``following``."""
        if self._ahead is not None and self._ahead.key != fingerprint(indices):
            self.forget()
        current = self._ahead or self._start(indices)
        self._ahead = None if following is None else self._start(following)
        with self._turns.waiting():
            for task in current.tasks:
                task.result()
        return current.samples

    def forget(self) -> None:
        """Drops what was started for a pass that has been left."""
        ahead, self._ahead = self._ahead, None
        with self._turns.waiting():
            wait(ahead.tasks if ahead else ())

    def close(self) -> None:
        self._turns.give_up()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _start(self, indices: Any) -> _Loading:
        samples, todo = [None] * len(indices), deque(enumerate(indices))

        def work() -> None:  # a task for each sample would cost more than a fast read
            with self._turns.loading():
                for place, index in _drained(todo):
                    samples[place] = self._load(index)

        return _Loading(
            fingerprint(indices), samples, [self._pool.submit(work) for _ in range(min(self._count, len(todo)))]
        )


def _drained(todo: deque[Any]) -> Iterator[Any]:
    with suppress(IndexError):
        while True:
            yield todo.popleft()
