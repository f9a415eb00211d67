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
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import numpy as np

from lightning_data.ranks.polling import poll

_RUNNING = 2**16  # in place of an exit code
_LOOK_EVERY = 1.0  # seconds


def end_with_parent() -> None:
    """Ends this process when its parent ends, or the process that forked it: a launcher, or a fork server."""

    def watch(sentinels: list[int], forked_by: int) -> None:
        while not wait(sentinels, _LOOK_EVERY) and os.getppid() == forked_by:
            pass  # the sentinel stays open for as long as any later fork of the parent lives
        os._exit(0)

    sentinel = getattr(multiprocessing.parent_process(), "sentinel", None)
    threading.Thread(target=watch, args=([] if sentinel is None else [sentinel], os.getppid()), daemon=True).start()


class Launcher:
    """Runs each target in a worker, and keeps their process ids and exit codes in memory that the rank shares."""

    def __init__(self, context: Any, targets: list[Callable[[], None]]) -> None:
        self._context, self._targets = context, targets
        self.pids, self.codes = np.frombuffer(mmap.mmap(-1, 16 * len(targets)), np.int64).reshape(2, -1)
        self.codes[:] = _RUNNING
        self._launchers = min(math.isqrt(len(targets)), len(os.sched_getaffinity(0)))

    def start(self) -> list["LaunchedProcess"]:
        self.own = self._context.Process(target=self._run, args=(0,), daemon=True)
        self.own.start()
        return [LaunchedProcess(self, number) for number in range(len(self.pids))]

    def _run(self, launcher: int) -> None:
        gc.freeze()
        vars(multiprocessing.current_process())["_config"]["daemon"] = False  # or it may have no children
        first, *rest = self._share_of(launcher)
        children = [self._fork_worker(first)]
        for other in range(1, self._launchers) if launcher == 0 else ():
            children.append((self._share_of(other), self._fork(partial(self._run, other))))
        children += map(self._fork_worker, rest)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # only now: workers inherit the rank's handlers, as in torch
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        end_with_parent()
        while children := [each for each in children if not self._has_ended(*each)]:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)

    def _fork(self, target: Callable[[], None]) -> Any:
        child = self._context.Process(target=target, daemon=True)
        child.start()
        return child

    def _fork_worker(self, number: int) -> tuple[list[int], Any]:
        child = self._fork(self._targets[number])
        self.pids[number] = child.pid
        return [number], child

    def _share_of(self, launcher: int) -> list[int]:
        return list(range(launcher, len(self.pids), self._launchers))

    def _has_ended(self, numbers: list[int], child: Any) -> bool:
        if (code := child.exitcode) is not None:
            self.codes[[number for number in numbers if self.codes[number] == _RUNNING]] = code
        return code is not None


class LaunchedProcess:
    """Stands for the ``Process`` of a launcher's worker. If the launcher dies, its workers end with it."""

    def __init__(self, launcher: Launcher, number: int) -> None:
        self._launcher, self._number = launcher, number

    @property
    def pid(self) -> int:
        """The worker's process id, or the launcher's until it has forked the worker."""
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
