"""Chooses a loader's number of workers and its look-ahead from what has been measured. It reads no clock.

Workers keep up with the loop if there are as many as steps fit into the loading of one batch. The look-ahead hides a
slow batch if it holds as many batches as steps fit into the loading of that one.
"""

import math
import sys
from collections import deque
from collections.abc import Callable
from statistics import fmean, median
from typing import NamedTuple

from lightning_data.report.stats import COMPUTES, SLOW_BATCH, Limit, Load

MOST_AHEAD = 256  # batches
_MOST_WORKERS = 64  # unless the rank has more cores
_WINDOW_STEPS, _WINDOW_SECONDS = 4, 0.1  # a decision needs both
_NOTICEABLE = 0.03  # share of a window's time
_WORTH_A_START = 0.1  # seconds of waiting
_START = 0.025  # seconds that starting and ending a worker cost
_SPARE = 1.5  # times the workers or batches that would just keep up
_GROWTH = 4  # times the workers at most, in one decision
_FASTEST_STEP = 0.0005  # seconds; receiving a batch takes about as long
_EVIDENCE = 8  # loads, before workers are taken away


class Room(NamedTuple):
    """What the rank's share of the memory allows, or whatever else ``limit`` names."""

    workers: int
    ahead_bytes: int
    limit: Limit = Limit.MEMORY


class Tuner:
    """Is told of each load and step of one loader, and sets ``workers`` and ``depth``."""

    def __init__(self, workers: int, cores: int) -> None:
        self.workers, self.cores = workers, cores
        self.depth = 0  # batches of look-ahead that uneven loads ask for
        self.limit: Limit | None = None  # why there are fewer workers than the wait asks for
        self._loads: deque[Load] = deque(maxlen=MOST_AHEAD)  # the latest, with this number of workers
        self._stale = 0  # loads to come that may have begun with another number
        self._steps, self._waited, self._stepped = 0, 0.0, 0.0  # of the open window
        self._lost = 0.0  # seconds waited beyond what goes unnoticed; windows without a wait wear it down
        self._given = workers
        self._mean_load = 0.0  # at the latest decision
        self._batches = self._longest = 0  # of this pass, and of the longest one after which the workers ended
        self._most_needed: int | None = None  # workers, in any window of this pass
        self._useless_from = math.inf  # a typical load this long shows that the latest workers have added nothing

    def begin_pass(self, new_workers: bool) -> None:
        """If the workers start anew, it leaves out those that the last pass was far from needing or repaying."""
        self._longest = max(self._longest, self._batches) if new_workers else 0
        most_needed, self._most_needed, self._batches = self._most_needed, None, 0
        if new_workers and most_needed is not None:
            if (enough := min(2 * most_needed, self._worth_starting())) < self.workers:
                self._change_to(enough)

    def _worth_starting(self) -> int:
        """Returns the count at which starts and loading together take least, once a pass's length is known."""
        if not self._longest:
            return sys.maxsize
        loading = max(self._longest, 2 * self._batches) * self._mean_load
        return max(math.ceil(math.sqrt(loading / _START)), self._given, 1)

    def loaded(self, load: Load) -> None:
        if self._stale:
            self._stale -= 1
        elif not load.first:  # or new workers would seem to call for yet more
            self._loads.append(load)

    def stepped(self, waited: float, step: float, room: Callable[[], Room]) -> bool:
        """Notes the wait for a batch, and the loop's own time before it. Returns whether it has decided anew."""
        self._steps, self._waited, self._stepped = self._steps + 1, self._waited + waited, self._stepped + step
        self._batches += 1
        seconds = self._waited + self._stepped
        if self._steps < _WINDOW_STEPS or seconds < _WINDOW_SECONDS or not self._loads:
            return False
        excess = self._waited - max(_NOTICEABLE * seconds, _FASTEST_STEP * self._steps)
        self._lost = max(self._lost + excess, 0.0)
        step = max(self._stepped / self._steps, _FASTEST_STEP)
        self._decide(step, excess > 0, room)
        self._steps, self._waited, self._stepped = 0, 0.0, 0.0
        return True

    def _decide(self, step: float, has_waited: bool, room: Callable[[], Room]) -> None:
        load = self._mean_load = fmean(each.seconds for each in self._loads)
        needed = max(math.ceil(_SPARE * load / step), 1)
        self._most_needed = max(self._most_needed or 0, needed)
        waits = has_waited and load >= SLOW_BATCH
        wants_more = waits and self._lost >= _WORTH_A_START and needed > self.workers
        if not wants_more and not self.workers:
            return
        if waits:
            slowest = max(each.seconds for each in self._loads)
            pace = max(step, load / max(self.workers, 1))
            self.depth = max(self.depth, math.ceil(_SPARE * slowest / pace))
        memory = room()
        self.depth = min(self.depth, MOST_AHEAD, memory.ahead_bytes // max(1, *(each.size for each in self._loads)))
        if self.workers > max(1.2 * memory.workers, 1):  # with a margin, or the count would swing
            self.limit = Limit.MEMORY
            self._change_to(max(memory.workers, 1))
        elif self.workers > self.cores and len(self._loads) >= _EVIDENCE and self._computing_share() >= COMPUTES:
            self.limit = Limit.CORES
            self._change_to(self.cores)
        elif wants_more:
            self._grow(needed, memory)

    def _grow(self, needed: int, memory: Room) -> None:
        share, typical = self._computing_share(), median(each.seconds for each in self._loads)
        bounds = {
            Limit.CORES: self.cores if share >= COMPUTES else int(self.cores / max(share, 0.001)),
            memory.limit: memory.workers,
            Limit.STARTS: self._worth_starting(),
            Limit.COUNT: max(_MOST_WORKERS, self.cores),
        }
        if self._useless_from <= typical < 3 * self._useless_from:  # beyond that, the data has changed
            bounds[Limit.STORAGE] = self.workers
        tightest = min(bounds, key=bounds.__getitem__)
        self.limit = tightest if bounds[tightest] < needed else None
        # At least by half, so that few forks stop the rank, and so that the gain can be told from noise.
        wanted = min(max(needed, math.ceil(1.5 * self.workers)), _GROWTH * max(self.workers, 1), bounds[tightest])
        if wanted > (before := self.workers) and len(self._loads) >= before:
            self._change_to(wanted)
            if before:
                self._useless_from = typical * (1 + 0.8 * (wanted / before - 1))

    def _computing_share(self) -> float:
        return sum(each.computing for each in self._loads) / (sum(each.seconds for each in self._loads) or 1.0)

    def _change_to(self, workers: int) -> None:
        self._stale, self._lost, self._useless_from = 2 * self.workers, 0.0, math.inf
        self.workers = workers
        self._loads.clear()
