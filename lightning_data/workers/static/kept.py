"""Keeps one iterator, and so its workers, for as long as they would load what new ones do."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from lightning_data.workers.lifetime import stop_workers
from lightning_data.workers.loader_iter import RankLoaderIter


class KeptIterator:
    def __init__(self) -> None:
        self._iterator: RankLoaderIter | None = None
        self._settings: dict[str, Any] = {}  # the loader's, when the iterator was made

    def get(
        self, loader: DataLoader[Any], repeatable: bool, make: Callable[[], RankLoaderIter | None]
    ) -> RankLoaderIter | None:
        """Returns the kept iterator, or a new one if anything has been set on the loader since.

        It returns None unless the calls of ``set_epoch`` so far are ``repeatable`` in workers.
        """
        settings = {name: value for name, value in vars(loader).items() if not name.startswith("_")}
        changed = any(self._settings.get(name) is not value for name, value in settings.items())
        if self._iterator is None or changed or not repeatable:
            stop_workers(self._iterator)
            self._iterator, self._settings = make() if repeatable else None, settings
        return self._iterator

    def __reduce__(self) -> Any:
        return KeptIterator, ()
