"""Passes the first SIGTERM on, and ends a rank that is stuck when it gets a second.

A thread does both, since Python's handlers do not run during a backward pass or a collective.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from subprocess import Popen

_GAP = 5.0  # seconds; a scheduler and a launcher may each send the signal at about the same time
_listening: list[socket.socket] = []


def _forget_in_child() -> None:
    if _listening:
        signal.set_wakeup_fd(-1)
        _listening.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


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
        _listening.append(writer)
        watched = reader, rank, started, pass_on, signal.getsignal(signal.SIGTERM)
        thread = threading.Thread(target=_watch, args=watched, name="lightning_data signals", daemon=True)
        thread.start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(-1)
            _listening.clear()
            writer.shutdown(socket.SHUT_RDWR)  # forked workers hold the socket too
            thread.join()


def _watch(
    reader: socket.socket, rank: int, started: Sequence[Popen[bytes]], pass_on: Callable[[], None], handler: object
) -> None:
    first = None
    reader.settimeout(None)
    while numbers := reader.recv(64):
        if signal.SIGTERM in numbers and signal.getsignal(signal.SIGTERM) is handler:  # or the user has taken over
            first = first or time.monotonic()
            pass_on()
            if time.monotonic() - first >= _GAP:
                print(f"Rank {rank} got SIGTERM again, and ends without a checkpoint.", file=sys.stderr, flush=True)
                for process in started:
                    process.kill()
                os._exit(128 + signal.SIGTERM)
