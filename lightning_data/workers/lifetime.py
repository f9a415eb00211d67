"""Decides how long a loader's workers live."""

from enum import Enum, auto
from typing import Any

from lightning_data.workers.torch_names import CACHED_ITERATOR, LoaderIterator


class Lifetime(Enum):
    ONE_PASS = auto()  # each pass has new workers
    RENEWED = auto()  # they last for the run, and begin each pass as new ones would
    PERSISTENT = auto()  # they last for the run, and keep their state, as the user has asked


def choose_lifetime(loader: Any, reuses_one_iterator: bool = False, static: bool = False) -> Lifetime:
    """Returns the lifetime of one iterator's workers. ``static`` says that kept workers would load what new ones do."""
    if getattr(loader, "persistent_workers", False) or reuses_one_iterator or held_iterators(loader):
        return Lifetime.PERSISTENT
    return Lifetime.RENEWED if static else Lifetime.ONE_PASS


def held_iterators(loader: object) -> dict[str, Any]:
    """Returns the iterators that a DataLoader subclass keeps from one epoch to the next, by their attribute."""
    attributes = getattr(loader, "__dict__", {}).items()
    return {name: held for name, held in attributes if isinstance(held, LoaderIterator) and name != CACHED_ITERATOR}


def stop_workers(iterator: object) -> None:
    """Stops the workers of torch's iterator or of ours, if it has any."""
    if stop := getattr(iterator, "_shutdown_workers", None):
        stop()
