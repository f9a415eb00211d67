"""Warns when a rank has waited long for a batch, before the others' collective times out and hides the cause."""

import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from time import perf_counter
from typing import NamedTuple

from lightning_data.ranks.polling import watcher_thread
from lightning_data.report.stats import LoaderStats

_PATIENCE = 60.0  # seconds, or a third of the collectives' time-out if that is less


class Awaited(NamedTuple):
    batch: str = "a batch"  # its name
    stuck: str = ""  # sentences and lines that show where its worker is


Watched = tuple[LoaderStats, Callable[[], Awaited]]  # a loader's counters, and a function that asks what is due


def warning_of_long_waits(
    loaders: Callable[[], Iterable[Watched]], rank: int, timeout: float | None, join: bool = True
) -> AbstractContextManager[None]:
    patience = min(_PATIENCE, timeout / 3) if timeout else _PATIENCE

    def watch(stop: threading.Event) -> None:
        told: dict[str, float] = {}
        while not stop.wait(patience / 4):
            for stats, waiting_for in loaders():
                since = stats.waiting_since
                if since is not None and since != told.get(stats.name) and perf_counter() - since > patience:
                    told[stats.name] = since
                    batch, stuck = waiting_for()
                    warnings.warn(
                        f"Rank {rank} has waited {perf_counter() - since:.0f} s for {batch} of {stats.name}."
                        " Look for stalled storage or a lock in the dataset. If such waits are normal, give the ranks a"
                        f" longer `timeout`.{stuck}",
                        stacklevel=1,
                    )

    return watcher_thread("waits", watch, join)
