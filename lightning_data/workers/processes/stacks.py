"""Asks a worker for its Python stack. faulthandler answers a signal even while the worker holds the GIL in C code."""

import faulthandler
import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress
from typing import Any

import psutil

_ASK = getattr(signal, "SIGURG", None)  # a process without a handler ignores it
_PATIENCE = 3.0  # seconds
_WORKER = os.path.join("workers", "processes", "worker.py")  # the frames beyond it are the rank's, at the fork
_HELPERS = (" in _feed\n", os.path.join("workers", "processes", "forking.py"))  # threads that every worker has

FORK_ADVICE = (
    "The workers were forked, and libraries with threads, such as polars, can deadlock after a fork: give the loader"
    ' `multiprocessing_context="spawn"`.'
)


def answer_with_stacks(pipe: Any) -> None:
    """Makes this worker write its stacks to the pipe when it is asked."""
    if pipe is not None and _ASK is not None:
        faulthandler.unregister(_ASK)  # a fork inherits the note that it is registered, whatever the handler is now
        faulthandler.register(_ASK, pipe.fileno())


class StackPipe:
    """The pipe through which a pool's workers answer, one at a time."""

    def __init__(self) -> None:
        ends: tuple[Any, Any] = (None, None) if _ASK is None else multiprocessing.Pipe(duplex=False)
        self._reader, self.writer = ends
        self._lock = threading.Lock()  # the thread that warns of long waits asks too

    def ask(self, worker: int, pid: int) -> str:
        """Returns lines that show where a worker is, or nothing if it does not answer."""
        with self._lock, suppress(OSError, psutil.Error):  # the pipe is closed, or the worker has ended
            if pid and self._reader is not None and _ASK is not None:
                self._read(0)  # a late answer to an earlier question
                os.kill(pid, _ASK)
                if stacks := _tidy(self._answer(psutil.Process(pid))):
                    return f"\nWorker {worker} is here (most recent call last):\n{stacks}"
        return ""

    def _answer(self, process: psutil.Process) -> str:
        text, deadline = "", time.monotonic() + _PATIENCE
        while time.monotonic() < deadline and process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
            text += (more := self._read(0.05))
            if not more and _WORKER in text:  # the main thread comes last
                break
        return text

    def _read(self, timeout: float) -> str:
        assert self._reader is not None
        return os.read(self._reader.fileno(), 2**16).decode(errors="replace") if self._reader.poll(timeout) else ""

    def close(self) -> None:
        with self._lock:
            for end in (self._reader, self.writer):
                if end is not None:
                    end.close()


def _tidy(dump: str) -> str:
    """Turns faulthandler's text into each distinct stack, the main thread's first, in the order of a traceback."""
    stacks = []
    for thread in reversed(dump.split("\n\n")):
        frames = [line for line in thread.splitlines() if line.startswith("  File")]
        own = [at for at, frame in enumerate(frames) if _WORKER in frame]
        if own or not any(helper in thread for helper in _HELPERS):
            stacks.append("\n".join(reversed(frames[: own[0] + 1] if own else frames)))
    return "\nAnother of its threads:\n".join(dict.fromkeys(filter(None, stacks)))
