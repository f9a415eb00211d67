"""Says when a rank has waited long for a batch, before the others' collective times out and hides the cause."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter

from lightning_data.report.stats import LoaderStats

_PATIENCE = 60.0  # seconds, or a third of the collectives' time-out if that is less

Watched = tuple[LoaderStats, Callable[[], str]]  # a loader's counters, and what names the batch that is due


@contextmanager
def warning_of_long_waits(loaders: Callable[[], Iterable[Watched]], rank: int, timeout: float | None) -> Iterator[None]:
    patience = min(_PATIENCE, timeout / 3) if timeout else _PATIENCE
    stop = threading.Event()

    def watch() -> None:
        told: dict[str, float] = {}
        while not stop.wait(patience / 4):
            for stats, waiting_for in loaders():
                since = stats.waiting_since
                if since is not None and since != told.get(stats.name) and perf_counter() - since > patience:
                    told[stats.name] = since
                    warnings.warn(
                        f"Rank {rank} has waited {perf_counter() - since:.0f} s for {waiting_for()} of {stats.name}."
                        " Look for stalled storage or a lock in the dataset. If such waits are normal, raise the"
                        " strategy's `timeout`.",
                        stacklevel=1,
                    )

    watcher = threading.Thread(target=watch, name="lightning_data waits", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()
