"""A rank's copy of a DataLoader: the user's class and attributes, with indices and iterators of ours.

No ``__init__`` runs again and no class is patched. ``DataLoader.__iter__`` asks ``self._get_iterator()``, which the
copy answers from its own ``__dict__``, so a subclass's ``__iter__`` works unchanged on top.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from lightning_data.loaders.ordering import Ordering
from lightning_data.objects.copies import shallow_copy
from lightning_data.objects.parts import has_own_iter
from lightning_data.workers.batches import Batches
from lightning_data.workers.indexed import IndexedBatches
from lightning_data.workers.jobs import SampleJob, SeededIndices
from lightning_data.workers.plan import Plan
from lightning_data.workers.pool import started_here, stop_workers
from lightning_data.workers.shipping import LoaderIterator, Restarted
from lightning_data.workers.streamed import StreamBatches

_HOOK = "_get_iterator"  # private, but the one seam between a loader's `__iter__` and its workers
_CACHE = "_iterator"  # where torch and its subclasses keep a persistent iterator
_SAMPLERS = ("sampler", "batch_sampler")
_ORIGINAL = "_lightning_data_original"


def original_of(loader: Any) -> Any:
    """So that a rank's copy, handed back to us, is not split twice."""
    return getattr(loader, "__dict__", {}).get(_ORIGINAL, loader)


def has_own_iterator(loader: object) -> bool:
    return getattr(type(loader), _HOOK) is not getattr(DataLoader, _HOOK)


def held_iterators(loader: object) -> dict[str, Any]:
    """Iterators that a reusable loader keeps from one epoch to the next."""
    return {name: held for name, held in vars(loader).items() if isinstance(held, LoaderIterator) and name != _CACHE}


def retire_iterators(loader: object) -> None:
    """Stops the workers that a reusable loader started in ``__init__``. It starts new ones if it is used itself."""
    for name, held in held_iterators(loader).items():
        if not isinstance(held, Restarted | Batches) and started_here(held):
            vars(loader)[name] = Restarted.like(held)
            stop_workers(held)


class _StandIn:
    """Takes the place of one of the user's samplers, whose attributes it shares."""

    _original: Any
    _ordering: Ordering
    _plan: Plan

    def __init__(self, original: Any, ordering: Ordering, plan: Plan) -> None:
        vars(self).update(_original=original, _ordering=ordering, _plan=plan)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_original":
            raise AttributeError(name)
        if name in ("state_dict", "load_state_dict") and self._plan.own_iterator:
            raise AttributeError(name)
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, value)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._ordering.epoch:
            self._ordering.set_epoch(epoch)

    def _batches(self) -> Iterator[Any]:
        for ticket in self._ordering.tickets():
            if self._plan.delivered is not None:
                self._plan.delivered.append((None, None))
            yield ticket.indices

    def _unsized(self) -> TypeError:
        return TypeError(f"`{type(self._ordering.sampler).__name__}` has no length.")


class RankBatchSampler(_StandIn):
    """This rank's share of what the loader's index source yields."""

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    def __len__(self) -> int:
        if (steps := self._ordering.steps()) is None:
            raise self._unsized()
        return steps + self._ordering.shows_opening


class RankSampler(_StandIn):
    """The same indices one by one, for code that batches ``loader.sampler`` or takes it for a distributed one."""

    rank = property(lambda self: self._ordering.rank)
    num_replicas = property(lambda self: self._ordering.replicas)
    epoch = property(lambda self: getattr(self._original, "epoch", self._ordering.epoch))
    shuffle = property(lambda self: getattr(self._original, "shuffle", isinstance(self._original, RandomSampler)))
    num_samples = property(len)
    total_size = property(lambda self: len(self) * self._ordering.replicas)

    def __iter__(self) -> Iterator[Any]:
        return (index for batch in self._batches() for index in batch)

    def __len__(self) -> int:
        if (entries := self._ordering.entries()) is None:
            raise self._unsized()
        return self._ordering.layout.share(entries, self._ordering.tail)


class _SeededBatches(RankBatchSampler):
    def __iter__(self) -> Iterator[Any]:
        for ticket in self._ordering.tickets():
            indices = SeededIndices(ticket.indices)
            indices.seed, indices.epoch = ticket.seed, ticket.epoch
            yield indices

    def state_dict(self) -> dict[str, Any]:
        """Says that we keep the position, so that a stateful iterator does not skip as well."""
        return {}

    def load_state_dict(self, state: Any) -> None:
        pass


class RankCopy:
    def __init__(self, original: DataLoader[Any], ordering: Ordering | None, plan: Plan) -> None:
        self.original, self.ordering, self.plan = original, ordering, plan
        self.loader = shallow_copy(original)
        self._seen = dict(vars(original))
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()
        self.latest: weakref.ref[Any] | None = None
        own = vars(self.loader)  # DataLoader refuses to have most of these set
        own.update({_HOOK: self.new_iterator, _CACHE: None, _ORIGINAL: original})
        if ordering is not None:
            self._replace_samplers(ordering)
        for name in held_iterators(original):
            own[name] = self._batches()

    def _replace_samplers(self, ordering: Ordering) -> None:
        source, own = ordering.source, vars(self.loader)
        if own.get("sampler") is source.sampler:
            own["sampler"] = ordering.sampler
        if ordering.replicas == 1 and not has_own_iter(self.loader) and not has_own_iterator(self.loader):
            return  # only our iterator reads them
        if source.batcher is not None and own.get("sampler") is ordering.sampler:
            own["sampler"] = RankSampler(ordering.sampler, ordering, self.plan)
        own[source.slot] = RankBatchSampler(source.whole, ordering, self.plan)
        if source.repeater is not None:  # the loader reads its length through it
            wrapper, name = source.repeater
            endless = shallow_copy(wrapper)
            vars(endless)[name], own[source.slot] = own[source.slot], endless

    def _batches(self) -> Batches:
        kind = StreamBatches if isinstance(self.loader.dataset, IterableDataset) else IndexedBatches
        batches = kind(self.loader, self.plan)
        self._made.add(batches)
        self.latest = weakref.ref(batches)
        return batches

    def new_iterator(self) -> Any:
        if not has_own_iterator(self.loader):
            batches = self._batches()
            batches.start()
            return batches
        view = self._view_for_own_iterator()
        iterator = getattr(type(view), _HOOK)(view)
        self._made.add(iterator)
        self.latest = weakref.ref(iterator)
        return iterator

    def _view_for_own_iterator(self) -> Any:
        assert self.ordering is not None
        view, job = shallow_copy(self.loader), SampleJob(**self.plan.job_fields(self.loader))
        vars(view).update(dataset=job, collate_fn=job.collate, worker_init_fn=job.start)
        vars(view)["generator"] = torch.Generator().manual_seed(self.plan.pass_seed)
        if view.batch_sampler is not None:
            vars(view)["batch_sampler"] = _SeededBatches(self.ordering.source.whole, self.ordering, self.plan)
        if view.num_workers:
            view.multiprocessing_context = self.plan.context(view)
        return view

    @property
    def looks_alike(self) -> bool:
        """It has the original's samplers, and no code of a subclass keeps a state in it."""
        own, theirs = vars(self.loader), vars(self.original)
        return not has_own_iter(self.loader) and all(own.get(name) is theirs.get(name) for name in _SAMPLERS)

    def follow_original(self) -> None:
        """Takes over what the user has set on the original since."""
        now = vars(self.original)
        changed = {name: value for name, value in now.items() if self._seen.get(name, self) is not value}
        self._seen = dict(now)
        for name, value in changed.items():
            if name not in (_CACHE, *_SAMPLERS) and not isinstance(value, LoaderIterator):
                vars(self.loader)[name] = value

    def begin_pass(self, rewind: bool) -> None:
        self.follow_original()
        for held in held_iterators(self.loader).values():
            if rewind and isinstance(held, Batches):
                held.rewind()

    def stop_workers(self) -> None:
        for iterator in list(self._made):
            stop_workers(iterator)
        vars(self.loader)[_CACHE] = None

    def release(self) -> None:
        """Leaves a loader that still works, but holds no processes and no cycle that would keep its dataset alive."""
        self.stop_workers()
        vars(self.loader).pop(_HOOK, None)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_made": None, "latest": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _made=weakref.WeakSet())
