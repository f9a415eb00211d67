"""Sends loaders and datasets to new processes."""

import os
import pickle
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_data.memory.views import reduce_view
from lightning_data.objects.pickling import Pickler
from lightning_data.workers.torch_names import LoaderIterator


class Shipper(Pickler):
    """A pickler that sends shared data by reference, and a live iterator as one that starts again on arrival."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, LoaderIterator) and not isinstance(obj, Restarted):
            return Restarted, (), vars(Restarted.like(obj))
        reduced = reduce_view(obj)
        return super().reducer_override(obj) if reduced is NotImplemented else reduced


class Restarted(LoaderIterator):
    """Stands for an iterator whose workers are gone, and starts new ones if it is used."""

    def __init__(self, settings: dict[str, Any] | None = None, done: int = 0) -> None:
        self._settings, self._done = settings or {}, done
        self._live: Iterator[Any] | None = None

    @classmethod
    def like(cls, iterator: Any) -> "Restarted":
        settings = {
            "dataset": iterator._dataset,
            "collate_fn": iterator._collate_fn,
            "num_workers": iterator._num_workers,
            "pin_memory": iterator._pin_memory,
            "worker_init_fn": getattr(iterator, "_worker_init_fn", None),
        }
        source = iterator._index_sampler
        if isinstance(iterator._dataset, IterableDataset):
            settings.update(batch_size=getattr(source, "batch_size", None), drop_last=iterator._drop_last)
        else:
            settings.update(
                {"batch_sampler": source} if iterator._auto_collation else {"sampler": source, "batch_size": None}
            )
        return cls(settings, iterator._num_yielded)

    def __next__(self) -> Any:
        if self._live is None:
            self._live = islice(DataLoader(**self._settings), self._done, None)
        return next(self._live)

    def __len__(self) -> int:
        return len(DataLoader(**self._settings))

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._live, self._done = None, 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_live": None}


def arrive(data: bytes, environment: dict[str, str]) -> Any:
    """Unpickles in a worker, under the rank's environment. A fork server's is as old as the server."""
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)
    return pickle.loads(data)
