"""Measures whether loading computes or waits. Time spent waiting for a core counts as computing.

Only Linux tells of that time. Elsewhere a busy machine makes samples seem to wait.
"""

import os
from time import perf_counter, process_time, thread_time

from lightning_data.report.stats import Load, LoaderStats

_RARELY = 500  # times as long as a measurement takes lies between two of them
_WORTH_A_LOOK = 0.002  # seconds from one batch to the next; a look takes a hundredth of that
_RECENT = 1.0  # seconds that workers have had a core and that can still have held the rank up


def runnable_seconds(task: str = "thread-self") -> float:
    """Returns how long a thread has been ready to run without having a core."""
    try:
        fd = os.open(f"/proc/{task}/schedstat", os.O_RDONLY)
        try:
            return int(os.read(fd, 128).split()[1]) / 1e9
        finally:
            os.close(fd)
    except (OSError, IndexError, ValueError):  # another system, a sandbox, or the thread has ended
        return 0.0


def _computed(all_threads: bool) -> float:
    """Returns the seconds spent so far on a core or waiting for one, with those of the programs that were run."""
    children = sum(os.times()[2:4])
    if not all_threads:
        return thread_time() + runnable_seconds() + children
    try:
        threads = os.listdir("/proc/self/task")
    except OSError:
        threads = []
    return process_time() + sum(runnable_seconds(f"self/task/{each}") for each in threads) + children


class Stopwatch:
    """Times the loading of a batch. Its user asks `is_due` first, which keeps the cost under a 500th of the time."""

    def __init__(self, all_threads: bool) -> None:
        self._all_threads, self._before = all_threads, 0.0
        self._due = self._started = 0.0

    def is_due(self) -> bool:
        return perf_counter() >= self._due

    def start(self) -> None:
        used = thread_time()
        self._before = _computed(self._all_threads)
        cost, self._started = thread_time() - used, perf_counter()
        self._due = self._started + _RARELY * 2 * min(cost, 0.001)  # some systems count in ticks

    def stop(self) -> Load:
        seconds = perf_counter() - self._started
        return Load(seconds, min(max(_computed(self._all_threads) - self._before, 0.0), seconds))


class Crowding:
    """Counts as a wait the time for which a step had no core, up to the time that the loader's workers had one.

    Otherwise workers or threads that crowd the rank out would lower the wait share of a run that is no faster.
    """

    def __init__(self, stats: LoaderStats) -> None:
        self._stats, self._explained = stats, stats.on_core
        self._before: float | None = None
        self._began = 0.0

    def step_begins(self) -> None:
        last, self._began = self._began, perf_counter()
        if self._began - last > _WORTH_A_LOOK and self._stats.on_core > self._explained:
            self._before = runnable_seconds()

    def step_ended(self) -> None:
        if self._before is not None:
            stats, lost, self._before = self._stats, max(runnable_seconds() - self._before, 0.0), None
            self._explained = max(self._explained, stats.on_core - _RECENT)
            lost = min(lost, stats.on_core - self._explained)
            stats.waited, self._explained = stats.waited + lost, self._explained + lost

    def forget(self) -> None:
        """Leaves out the time between two passes."""
        self._before, self._explained = None, self._stats.on_core
