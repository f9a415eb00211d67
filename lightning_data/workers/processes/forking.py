"""Starts all of a loader's workers with one fork of the rank. Each fork of a large process stops it for a while.

The rank's child, the launcher, forks the workers while the first ones load, and then notes how each ends. For many
workers it first forks a few more launchers, which take turns with it.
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

from lightning_data.ranks.polling import poll

_RUNNING = 2**16  # in place of an exit code
_LOOK_EVERY = 1.0  # seconds


def end_with_parent() -> None:
    """torch's workers watch the process that forked them, which may be a launcher or a fork server."""

    def watch(sentinel: int, forked_by: int) -> None:
        while not wait([sentinel], _LOOK_EVERY) and os.getppid() == forked_by:
            pass  # the sentinel stays open for as long as any later fork of the parent lives
        os._exit(0)

    if parent := multiprocessing.parent_process():
        threading.Thread(target=watch, args=(parent.sentinel, os.getppid()), daemon=True).start()


class Launcher:
    """Its `process` stands for ``context.Process``. All start when the last of ``count`` does."""

    def __init__(self, context: Any, count: int) -> None:
        self._context = context
        self._jobs: list[dict[str, Any]] = []
        self.pids, self.codes = np.frombuffer(mmap.mmap(-1, 16 * count), np.int64).reshape(2, count)
        self.codes[:] = _RUNNING
        self._launchers = min(math.isqrt(count), len(os.sched_getaffinity(0)))
        self.own: Any = None

    def process(self, target: Callable[..., None], args: tuple[Any, ...]) -> "LaunchedProcess":
        self._jobs.append({"target": target, "args": args})
        return LaunchedProcess(self, len(self._jobs) - 1)

    def start(self) -> None:
        if len(self._jobs) == len(self.pids):
            self.own = self._context.Process(target=self._run, args=(0,), daemon=True)
            self.own.start()
            self._jobs = []

    def _run(self, own: int) -> None:
        gc.freeze()
        vars(multiprocessing.current_process())["_config"]["daemon"] = False  # or it may have no children
        jobs = [([number], self._jobs[number]) for number in self._share_of(own)]
        for other in range(1, self._launchers) if own == 0 else ():
            jobs.insert(other, (self._share_of(other), {"target": self._run, "args": (other,)}))
        children = []
        for numbers, job in jobs:
            children.append((numbers, child := self._context.Process(**job, daemon=True)))
            child.start()
            if job["target"] != self._run:
                self.pids[numbers] = child.pid
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # only now: workers inherit the rank's handlers, as in torch
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        end_with_parent()
        while children := [each for each in children if not self._has_ended(*each)]:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)

    def _share_of(self, launcher: int) -> list[int]:
        return list(range(launcher, len(self.pids), self._launchers))

    def _has_ended(self, numbers: list[int], child: Any) -> bool:
        if (code := child.exitcode) is not None:
            self.codes[[number for number in numbers if self.codes[number] == _RUNNING]] = code
        return code is not None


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

    terminate = kill  # workers outlive SIGTERM
