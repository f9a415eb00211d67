"""Waits for a condition by asking again and again, in the caller's thread or in one beside it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def poll(ready: Callable[[], bool], patience: float = float("inf"), ranks: int = 1) -> bool:
    """Returns whether ``ready`` became true within ``patience`` seconds. It waits in Python, where signals work.

    If many ``ranks`` ask the store in this way, they pause for longer, and together ask 20,000 times a second at most.
    """
    started = time.monotonic()
    while not ready():
        waited = time.monotonic() - started
        if waited >= patience:
            return False
        time.sleep(max(min(0.0005 + waited / 10, 0.25), ranks / 20_000))
    return True


def watch_interval(ranks: int) -> float:
    """Returns the seconds between a thread's looks at the store. They grow with the ranks, to bound its load."""
    return 0.2 + ranks / 2000


@contextmanager
def watcher_thread(name: str, watch: Callable[[threading.Event], None], join: bool = True) -> Iterator[None]:
    """Runs ``watch`` in a thread beside the block. It must return once the event that it is given is set.

    Do not ``join`` it in a generator, which the garbage collector may close in any thread, or at the exit.
    """
    stop = threading.Event()
    thread = threading.Thread(target=watch, args=(stop,), name=f"lightning_data {name}", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        if join:
            thread.join()
