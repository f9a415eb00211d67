"""Passes the first SIGTERM on, and ends a rank that is stuck when it gets a second.

A thread does both, since Python's handlers do not run during a backward pass or a collective. A compiled step may
hold the GIL, and then the thread reads a signal late. That counts as no second, and is not passed on to become one.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from subprocess import Popen

_GAP = 5.0  # seconds; a scheduler and a launcher may each send the signal at about the same time
_LATE = 3.0  # seconds after which a signal is read late
_LOOK = 0.25  # seconds between the thread's looks, by which it knows how old a signal may be
_listening: list[object] = []  # the handler of SIGTERM beside which a thread watches


def _forget_in_child() -> None:
    if _listening:
        signal.set_wakeup_fd(-1)
        _listening.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


def thread_watches_sigterm() -> bool:
    return signal.getsignal(signal.SIGTERM) in _listening


@contextmanager
def watching_sigterm(rank: int, started: Sequence[Popen[bytes]], pass_on: Callable[[], None]) -> Iterator[None]:
    """Within the block, SIGTERM calls ``pass_on``. A second ends this rank, and the ranks that it has ``started``."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        if (earlier := signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(earlier)  # an event loop has it
            yield
            return
        _listening.append(handler := signal.getsignal(signal.SIGTERM))
        watched = reader, rank, started, pass_on, handler
        thread = threading.Thread(target=_watch, args=watched, name="lightning_data signals", daemon=True)
        thread.start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(-1)
            _listening.clear()
            writer.shutdown(socket.SHUT_RDWR)  # forked workers hold the socket too
            thread.join()


def _arrivals(reader: socket.socket) -> Iterator[tuple[bytes, float]]:
    """Yields the numbers of the signals that come, with the most seconds that may have passed since."""
    reader.settimeout(_LOOK)
    earliest = time.monotonic()
    while True:
        asked = time.monotonic()
        with suppress(TimeoutError):
            if not (numbers := reader.recv(64)):
                return
            yield numbers, time.monotonic() - earliest
        earliest = asked


def _watch(
    reader: socket.socket, rank: int, started: Sequence[Popen[bytes]], pass_on: Callable[[], None], handler: object
) -> None:
    first = None
    for numbers, age in _arrivals(reader):
        if signal.SIGTERM in numbers and signal.getsignal(signal.SIGTERM) is handler:  # or the user has taken over
            first = first or time.monotonic()
            if age >= _LATE:  # the other ranks still learn of it, by this rank's request to stop
                continue
            pass_on()
            if time.monotonic() - first >= _GAP:
                print(f"Rank {rank} got SIGTERM again, and ends without a checkpoint.", file=sys.stderr, flush=True)
                for process in started:
                    process.kill()
                os._exit(128 + signal.SIGTERM)
