"""Says when a rank has waited long for a batch, before the others' collective times out and hides the cause."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter

from lightning_data.loaders.feed import Feed

_PATIENCE = 60.0  # seconds, or a third of the collectives' time-out if that is less


@contextmanager
def watching_waits(feeds: Callable[[], Iterable[Feed]], timeout: float | None) -> Iterator[None]:
    patience = min(_PATIENCE, timeout / 3) if timeout else _PATIENCE
    stop = threading.Event()

    def watch() -> None:
        told: dict[str, float] = {}
        while not stop.wait(patience / 4):
            for feed in feeds():
                since = feed.waiting_since
                if since is not None and since != told.get(feed.name) and perf_counter() - since > patience:
                    told[feed.name] = since
                    warnings.warn(
                        f"Rank {feed.context.ranks.rank} has waited {perf_counter() - since:.0f} s for"
                        f" {feed.waiting_for()} of {feed.name}. Look for stalled storage or a lock in the dataset. If"
                        " such waits are normal, raise the strategy's `timeout`.",
                        stacklevel=1,
                    )

    watcher = threading.Thread(target=watch, name="lightning_data waits", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()
