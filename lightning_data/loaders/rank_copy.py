"""A rank's copy of a DataLoader: the user's class and attributes, with iterators of ours.

No ``__init__`` runs again and no class is patched. ``DataLoader.__iter__`` asks ``self._get_iterator()``, which the
copy answers from its own ``__dict__``, so a subclass's ``__iter__`` works unchanged on top.
"""

import os
import weakref
from collections.abc import Sequence
from typing import Any

from torch.utils.data import DataLoader

from lightning_data.loaders.passes import Passes
from lightning_data.objects.copies import shallow_copy
from lightning_data.objects.parts import epoch_setters_in, overrides_iter
from lightning_data.report.long_waits import Awaited
from lightning_data.workers.config import WorkerConfig
from lightning_data.workers.lifetime import held_iterators, stop_workers
from lightning_data.workers.loader_iter import RankLoaderIter
from lightning_data.workers.processes.shipping import Restarted
from lightning_data.workers.static.kept import KeptIterator
from lightning_data.workers.streamed import StreamLoaderIter
from lightning_data.workers.torch_names import CACHED_ITERATOR, MAKE_ITERATOR, LoaderIterator

_SAMPLERS = ("sampler", "batch_sampler")
_ORIGINAL = "_lightning_data_original"


def original_of(loader: Any) -> Any:
    """Returns the user's loader for a rank's copy, so that a copy that is handed back to us is not split twice."""
    return getattr(loader, "__dict__", {}).get(_ORIGINAL, loader)


def overrides_get_iterator(loader: object) -> bool:
    return getattr(type(loader), MAKE_ITERATOR) is not getattr(DataLoader, MAKE_ITERATOR)


def retire_iterators(loader: object) -> None:
    """Stops the workers that a reusable loader started in ``__init__``. It starts new ones if it is used itself."""
    for name, held in held_iterators(loader).items():
        if not isinstance(held, Restarted | RankLoaderIter) and _started_here(held):
            vars(loader)[name] = Restarted.like(held)
            stop_workers(held)


def _started_here(iterator: Any) -> bool:
    """Returns whether an iterator's workers are this process's, and not those of one that it was forked from."""
    # multiprocessing tells a process's parent only by this attribute.
    return all(getattr(worker, "_parent_pid", None) == os.getpid() for worker in getattr(iterator, "_workers", ()))


class RankCopy:
    """A rank's copy of a loader over a stream. It owns the iterators that it hands out, and so their workers."""

    def __init__(
        self, original: DataLoader[Any], config: WorkerConfig, passes: Passes, sharded: Sequence[Any] = ()
    ) -> None:
        self._sharded = sharded  # the streams inside `shard`, which a search does not enter
        self.original, self.config, self.passes = original, config, passes
        self.loader = shallow_copy(original)
        self._seen = dict(vars(original))
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()
        self._latest: weakref.ref[Any] | None = None
        self._kept = KeptIterator()
        own = vars(self.loader)  # DataLoader refuses to have most of these set
        own.update({MAKE_ITERATOR: self._start_iterator, CACHED_ITERATOR: None, _ORIGINAL: original})
        self._replace_samplers()
        for name in held_iterators(original):
            own[name] = self._remember(self._new_iterator())

    def _replace_samplers(self) -> None:
        pass

    def _new_iterator(self, static: bool = False) -> RankLoaderIter:
        return StreamLoaderIter(self.loader, self.config, self.passes.take, static)

    def _start_iterator(self) -> Any:
        iterator = None
        if self.config.static and self.passes.armed is not None:  # code that iterates by itself gets new workers
            iterator = self._kept.get(self.loader, self.passes.listeners.made_every_call(), self._new_static_iterator)
        if iterator is None:
            iterator = self._new_iterator()
        self._remember(iterator).start()
        return iterator

    def _new_static_iterator(self) -> RankLoaderIter | None:
        """Returns an iterator to keep for the run, unless a part has a ``set_epoch`` whose calls we would not see."""
        setters = epoch_setters_in((self.loader.dataset, self.loader.collate_fn, *self._sharded))
        return self._new_iterator_to_keep() if self.passes.listeners.covers(setters) else None

    def _new_iterator_to_keep(self) -> RankLoaderIter | None:
        return self._new_iterator(static=True) if self.loader.num_workers or self.config.tuning else None

    def _remember(self, iterator: Any) -> Any:
        self._made.add(iterator)
        self._latest = weakref.ref(iterator)
        return iterator

    def latest(self) -> Any:
        """Returns the iterator that was handed out last, if it still exists."""
        return None if self._latest is None else self._latest()

    def waiting_for(self) -> Awaited:
        return latest.waiting_for() if isinstance(latest := self.latest(), RankLoaderIter) else Awaited()

    @property
    def looks_alike(self) -> bool:
        """Whether the copy has the original's samplers, and no code of a subclass keeps a state in it."""
        own, theirs = vars(self.loader), vars(self.original)
        return not overrides_iter(self.loader) and all(own.get(name) is theirs.get(name) for name in _SAMPLERS)

    def follow_original(self) -> None:
        """Takes over what the user has set on the original since."""
        now = vars(self.original)
        changed = {name: value for name, value in now.items() if self._seen.get(name, self) is not value}
        self._seen = dict(now)
        for name, value in changed.items():
            if name not in (CACHED_ITERATOR, MAKE_ITERATOR, *_SAMPLERS) and not isinstance(value, LoaderIterator):
                vars(self.loader)[name] = value

    def rewind(self) -> None:
        """Makes a reusable loader's next batch the first of a new pass."""
        for held in held_iterators(self.loader).values():
            if isinstance(held, RankLoaderIter):
                held.rewind()

    def stop_workers(self) -> None:
        for iterator in list(self._made):
            if not getattr(iterator, "_shutdown", False):
                stop_workers(iterator)
        vars(self.loader)[CACHED_ITERATOR], self._kept = None, KeptIterator()
        self.config.stopped_pools.clear()

    def release(self) -> None:
        """Leaves a loader that still works, but holds no processes and no cycle that would keep its dataset alive."""
        self.stop_workers()
        self.passes.release()
        vars(self.loader).pop(MAKE_ITERATOR, None)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_made": None, "_latest": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _made=weakref.WeakSet())
