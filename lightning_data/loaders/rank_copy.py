"""A rank's copy of a DataLoader: the user's class and attributes, with iterators of ours.

No ``__init__`` runs again and no class is patched. ``DataLoader.__iter__`` asks ``self._get_iterator()``, which the
copy answers from its own ``__dict__``, so a subclass's ``__iter__`` works unchanged on top.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torch.utils.data import DataLoader

from lightning_data.loaders.passes import Passes
from lightning_data.objects.copies import shallow_copy
from lightning_data.objects.parts import epoch_setters_in, overrides_iter
from lightning_data.workers.config import WorkerConfig
from lightning_data.workers.loader_iter import RankLoaderIter
from lightning_data.workers.processes.pool import started_here, stop_workers
from lightning_data.workers.processes.shipping import LoaderIterator, Restarted
from lightning_data.workers.streamed import StreamLoaderIter

MAKE_ITERATOR = "_get_iterator"  # private, but the one seam between a loader's `__iter__` and its workers
_CACHE = "_iterator"  # where torch and its subclasses keep a persistent iterator
_SAMPLERS = ("sampler", "batch_sampler")
_ORIGINAL = "_lightning_data_original"


def original_of(loader: Any) -> Any:
    """So that a rank's copy, handed back to us, is not split twice."""
    return getattr(loader, "__dict__", {}).get(_ORIGINAL, loader)


def overrides_get_iterator(loader: object) -> bool:
    return getattr(type(loader), MAKE_ITERATOR) is not getattr(DataLoader, MAKE_ITERATOR)


def held_iterators(loader: object) -> dict[str, Any]:
    """Iterators that a reusable loader keeps from one epoch to the next."""
    return {name: held for name, held in vars(loader).items() if isinstance(held, LoaderIterator) and name != _CACHE}


def retire_iterators(loader: object) -> None:
    """Stops the workers that a reusable loader started in ``__init__``. It starts new ones if it is used itself."""
    for name, held in held_iterators(loader).items():
        if not isinstance(held, Restarted | RankLoaderIter) and started_here(held):
            vars(loader)[name] = Restarted.like(held)
            stop_workers(held)


class RankCopy:
    """Of a loader over a stream. Owns the iterators that it hands out, and so their workers."""

    def __init__(
        self, original: DataLoader[Any], config: WorkerConfig, passes: Passes, sharded: Sequence[Any] = ()
    ) -> None:
        self._sharded = sharded  # the streams inside `shard`, which a search does not enter
        self.original, self.config, self.passes = original, config, passes
        self.loader = shallow_copy(original)
        self._seen = dict(vars(original))
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()
        self._latest: weakref.ref[Any] | None = None
        self._kept: tuple[RankLoaderIter, dict[str, Any]] | None = None  # and the loader's settings for it
        own = vars(self.loader)  # DataLoader refuses to have most of these set
        own.update({MAKE_ITERATOR: self._start_iterator, _CACHE: None, _ORIGINAL: original})
        self._replace_samplers()
        for name in held_iterators(original):
            own[name] = self._remember(self._new_iterator())

    def _replace_samplers(self) -> None:
        pass

    def _new_iterator(self) -> RankLoaderIter:
        return StreamLoaderIter(self.loader, self.config, self.passes.take)

    def _new_kept_iterator(self) -> RankLoaderIter | None:
        keeps = self.loader.num_workers and not self.loader.persistent_workers
        return StreamLoaderIter(self.loader, self.config, self.passes.take, kept=True) if keeps else None

    def _start_iterator(self) -> Any:
        kept = self._kept_iterator() if self.config.static and self.passes.armed is not None else None
        iterator = self._remember(self._new_iterator() if kept is None else kept)
        iterator.start()
        return iterator

    def _kept_iterator(self) -> RankLoaderIter | None:
        """It serves the Trainer's passes while nothing is set on the loader, and workers can repeat each epoch call."""
        listeners = self.passes.listeners
        settings = {name: value for name, value in vars(self.loader).items() if not name.startswith("_")}
        if self._kept is not None:
            iterator, before = self._kept
            if listeners.made_every_call() and all(before.get(name) is value for name, value in settings.items()):
                return iterator
            stop_workers(iterator)
        setters = epoch_setters_in((self.loader.dataset, self.loader.collate_fn, *self._sharded))
        new = self._new_kept_iterator() if listeners.made_every_call() and listeners.covers(setters) else None
        self._kept = None if new is None else (new, settings)
        return new

    def keeps(self, iterator: object) -> bool:
        return self.config.keep_workers or (self._kept is not None and self._kept[0] is iterator)

    def _remember(self, iterator: Any) -> Any:
        self._made.add(iterator)
        self._latest = weakref.ref(iterator)
        return iterator

    def latest(self) -> Any:
        return None if self._latest is None else self._latest()

    def waiting_for(self) -> str:
        return latest.waiting_for() if isinstance(latest := self.latest(), RankLoaderIter) else "a batch"

    @property
    def looks_alike(self) -> bool:
        """It has the original's samplers, and no code of a subclass keeps a state in it."""
        own, theirs = vars(self.loader), vars(self.original)
        return not overrides_iter(self.loader) and all(own.get(name) is theirs.get(name) for name in _SAMPLERS)

    def follow_original(self) -> None:
        """Takes over what the user has set on the original since."""
        now = vars(self.original)
        changed = {name: value for name, value in now.items() if self._seen.get(name, self) is not value}
        self._seen = dict(now)
        for name, value in changed.items():
            if name not in (_CACHE, MAKE_ITERATOR, *_SAMPLERS) and not isinstance(value, LoaderIterator):
                vars(self.loader)[name] = value

    def rewind(self) -> None:
        """A reusable loader's next batch is the first of a new pass."""
        for held in held_iterators(self.loader).values():
            if isinstance(held, RankLoaderIter):
                held.rewind()

    def stop_workers(self) -> None:
        for iterator in list(self._made):
            if isinstance(iterator, RankLoaderIter) or not getattr(iterator, "_shutdown", False):  # torch's own note
                stop_workers(iterator)
        vars(self.loader)[_CACHE] = self._kept = None
        self.config.handover.clear()

    def release(self) -> None:
        """Leaves a loader that still works, but holds no processes and no cycle that would keep its dataset alive."""
        self.stop_workers()
        self.passes.release()
        vars(self.loader).pop(MAKE_ITERATOR, None)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_made": None, "_latest": None, "_kept": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _made=weakref.WeakSet())
