"""Starts all of a loader's workers with one fork of the rank. Each fork of a large process stops it for a while.

The rank's child, the launcher, forks the workers in turn while the first ones load, and then notes how each ends.
"""

import gc
import math
import mmap
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import numpy as np

from lightning_data.ranks.alarm import poll

_RUNNING = 2**16  # in place of an exit code


def end_with_parent() -> None:
    """torch's workers watch the process that forked them, which for one from a fork server is not the rank."""

    def watch(sentinel: int) -> None:
        wait([sentinel])
        os._exit(0)

    if parent := multiprocessing.parent_process():
        threading.Thread(target=watch, args=(parent.sentinel,), daemon=True).start()


class Launcher:
    """Its `process` stands for ``context.Process``. All start when the last of ``count`` does."""

    def __init__(self, context: Any, count: int) -> None:
        self._context = context
        self._jobs: list[dict[str, Any]] = []
        self.pids, self.codes = np.frombuffer(mmap.mmap(-1, 16 * count), np.int64).reshape(2, count)
        self.codes[:] = _RUNNING
        self.own: Any = None

    def process(self, target: Callable[..., None], args: tuple[Any, ...]) -> "LaunchedProcess":
        self._jobs.append({"target": target, "args": args})
        return LaunchedProcess(self, len(self._jobs) - 1)

    def start(self) -> None:
        if len(self._jobs) == len(self.pids):
            self.own = self._context.Process(target=self._run, daemon=True)
            self.own.start()
            self._jobs = []

    def _run(self) -> None:
        gc.freeze()
        vars(multiprocessing.current_process())["_config"]["daemon"] = False  # or it may have no children
        workers = [self._context.Process(**job, daemon=True) for job in self._jobs]
        for number, worker in enumerate(workers):
            worker.start()
            self.pids[number] = worker.pid
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # only now: workers inherit the rank's handlers, as in torch
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        end_with_parent()
        while True:
            self.codes[:] = [_RUNNING if worker.exitcode is None else worker.exitcode for worker in workers]
            if _RUNNING not in self.codes:
                return
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)


class LaunchedProcess:
    """What torch's pool and ours need of a ``Process``. If the launcher dies, its workers end with it."""

    daemon = True

    def __init__(self, launcher: Launcher, number: int) -> None:
        self._launcher, self._number = launcher, number

    def start(self) -> None:
        self._launcher.start()

    @property
    def pid(self) -> int:
        """The launcher's, until it has forked this one."""
        return int(self._launcher.pids[self._number]) or self._launcher.own.pid

    @property
    def exitcode(self) -> int | None:
        launchers, own = self._launcher.own.exitcode, int(self._launcher.codes[self._number])
        return launchers if own == _RUNNING else own

    def is_alive(self) -> bool:
        return self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        poll(lambda: not self.is_alive(), math.inf if timeout is None else timeout)
        if _RUNNING not in self._launcher.codes:
            self._launcher.own.join(timeout)

    def kill(self) -> None:
        launcher = self._launcher
        poll(lambda: bool(launcher.pids[self._number]) or not self.is_alive())
        if launcher.pids[self._number] and launcher.codes[self._number] == _RUNNING:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    terminate = kill  # torch's workers take SIGTERM only from their parent as a request to end
