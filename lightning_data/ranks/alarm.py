"""Tells every rank that one has failed, without a collective: the others may be inside a different one.

The failing rank posts its error to the process group's store and stays until the others' watcher threads have read
it, because the store may live in its process.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch.distributed as dist

from lightning_data.objects.notes import add_note
from lightning_data.ranks.base import RankFailedError, describe_failure
from lightning_data.ranks.polling import poll, watch_interval, watcher_thread
from lightning_data.ranks.store import default_store

_GRACE = 2.0  # seconds in which a rank may run into the same error by itself
_STUCK = 8.0  # seconds after which a rank that could not be interrupted ends its process
_INTERRUPT = getattr(signal, "SIGURG", None)  # nothing else uses this signal, and a late one is harmless
_ENDED = "ended"  # what rank 0 posts in place of a failure


class Alarm:
    """Posts this rank's failure, and watches for that of another rank."""

    def __init__(self, store: "dist.Store", rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._interval = watch_interval(size)
        self._heard: str | None = None  # the first failure that any rank has posted
        self._urgent = False  # that failure interrupts this rank
        self._interruptible = False
        self.doing: str | None = None  # while set, a failure here interrupts the others

    def raise_if_urgent(self) -> None:
        if self._urgent:
            raise RankFailedError(self._heard)

    def raise_if_heard(self) -> None:
        if self._heard is not None:
            raise RankFailedError(self._heard)

    @contextmanager
    def armed(self, leave_store: Callable[[], None]) -> Iterator[None]:
        """Calls ``leave_store`` once rank 0 has come through the block, after which the store may go at any time."""
        ended = threading.Event()
        try:
            with watcher_thread("alarm", partial(self._watch, ended, leave_store)), self._interrupts():
                yield
        except Exception as error:
            if not ended.is_set():
                self._explain(error)
            raise
        if self._heard is None and not ended.is_set():
            leave_store()
            self._end()

    def _end(self) -> None:
        """Keeps rank 0 until no rank watches any more, since torch prints a stack if a rank finds the store gone."""
        with suppress(RuntimeError):
            self._store.add("heard", 1)
            if self._rank == 0:
                self._store.compare_set("failure", "", _ENDED)
                self._wait_until_heard()

    def _wait_until_heard(self) -> None:
        poll(lambda: self._store.add("heard", 0) >= self._size, 3 + 2 * self._interval, self._size)

    @contextmanager
    def _interrupts(self) -> Iterator[None]:
        if _INTERRUPT is None or threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(_INTERRUPT, lambda *_: self.raise_if_urgent())
        self._interruptible = True
        try:
            yield
        finally:
            self._interruptible = False
            signal.signal(_INTERRUPT, previous)

    def _explain(self, error: Exception) -> None:
        """Posts this rank's error. If it is only the consequence of another rank's failure, raises that instead."""
        if isinstance(error, RankFailedError):
            _leave()
            return
        if self._heard and (isinstance(error, dist.DistError) or type(error) is RuntimeError):  # gloo raises plain ones
            _leave()
            raise RankFailedError(self._heard) from error
        if isinstance(error, dist.DistError):
            return  # another rank died before it could post its failure
        text = describe_failure(self._rank, self.doing or "its run", error)
        add_note(error, f"Raised on rank {self._rank}.")
        with suppress(RuntimeError):  # the store has gone with its rank
            self._store.compare_set("failure", "", ("!" if self.doing else " ") + text)
            self._store.add("failed", 1)
            if self._heard is None:
                self._store.add("heard", 1)
            self._wait_until_heard()
            if self.doing and not poll(lambda: self._store.add("failed", 0) >= self._size, _GRACE, self._size):
                _leave()

    def _watch(self, ended: threading.Event, leave_store: Callable[[], None], stop: threading.Event) -> None:
        with suppress(RuntimeError):  # the store has gone with its rank
            while not self._store.check(["failure"]):
                if stop.wait(self._interval):
                    return
            message = self._store.get("failure").decode()
            if message == _ENDED:
                ended.set()
                leave_store()
            else:
                self._heard = message[1:]
            self._store.add("heard", 1)
            if ended.is_set() or stop.wait(_GRACE):
                return
            if self._interrupt_fails(stop) if message[0] == "!" else _stays_in_the_store(stop):
                print(f"RankFailedError: {self._heard}", file=sys.stderr, flush=True)
                os._exit(1)

    def _interrupt_fails(self, stop: threading.Event) -> bool:
        """Interrupts this rank. That fails inside a call that does not notice a lost peer, as NCCL's or the store's."""
        self._urgent = True
        if self._interruptible and _INTERRUPT is not None:
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
        return not stop.wait(_STUCK)


def _stays_in_the_store(stop: threading.Event) -> bool:
    """Returns true once this rank has long been waiting in the default store, which answers no other thread then."""

    def ask() -> None:
        with suppress(RuntimeError, ValueError):  # the store has gone, or the world
            default_store().check(["lightning_data"])
            answered.set()

    while True:
        answered = threading.Event()
        (asking := threading.Thread(target=ask, name="lightning_data store", daemon=True)).start()
        if stop.wait(_STUCK):
            return False
        if not answered.is_set():
            return asking.is_alive()


def _leave() -> None:
    """Closes this rank's connections, so that the others' collectives end even if this process lives on."""
    if dist.is_initialized() and dist.get_backend() == "gloo":
        dist.destroy_process_group()
