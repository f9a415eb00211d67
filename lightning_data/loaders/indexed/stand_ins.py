"""Defines the stand-ins for the user's samplers in a rank's copy. They answer as stock Lightning's samplers would."""

import math
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from lightning_data.loaders.indexed.index_passes import IndexPasses
from lightning_data.loaders.rank_copy import overrides_get_iterator
from lightning_data.objects.copies import shallow_copy
from lightning_data.objects.parts import overrides_iter
from lightning_data.workers.config import Delivery
from lightning_data.workers.fetchers import SeededIndices


class StandIn:
    """Yields this rank's share of the loader's indices. It has the attributes of the user's sampler."""

    _original: Any
    _passes: IndexPasses

    def __init__(self, original: Any, passes: IndexPasses, **own: Any) -> None:
        vars(self).update(own, _original=original, _passes=passes)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_original", "_passes"):
            raise AttributeError(name)
        if name in ("state_dict", "load_state_dict") and self._passes.hides_states:
            raise AttributeError(name)
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, value)

    def set_epoch(self, epoch: int) -> None:
        self._passes.set_users_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        loader_pass = self._passes.take()  # in a generator, because torch makes iterators that it never reads
        for request in loader_pass.requests(False) if loader_pass.requests else ():
            loader_pass.results.add(Delivery(None))
            yield request.indices

    def __len__(self) -> int:
        return self._sized(self._passes.steps())

    def _sized(self, length: int | None) -> int:
        if length is None:
            raise TypeError(f"`{type(self._passes.order.sampler).__name__}` has no length.")
        return length


class RankBatchSampler(StandIn, BatchSampler):
    """Stands in for one of torch's batch samplers."""


class RankSampler(StandIn, DistributedSampler[Any]):
    """Yields the rank's indices one by one. It has the user's sampler's attributes, and those of a distributed one."""

    rank = property(lambda self: self._passes.order.rank)
    num_replicas = property(lambda self: self._passes.order.replicas)
    num_samples = property(len)
    total_size = property(lambda self: len(self) * self.num_replicas)

    def __getattr__(self, name: str) -> Any:
        if name in ("dataset", "epoch", "shuffle", "seed", "drop_last") and not hasattr(self._original, name):
            sampler, seeds = self._original, self._passes.seeds
            dataset = sampler.data_source if isinstance(sampler, RandomSampler | SequentialSampler) else sampler
            shuffle = isinstance(sampler, RandomSampler)
            stock = {"epoch": seeds.sampler.epoch, "seed": seeds.seed % 2**32, "drop_last": False}
            return {"dataset": dataset, "shuffle": shuffle, **stock}[name]
        return super().__getattr__(name)

    def __iter__(self) -> Iterator[Any]:
        batches = super().__iter__()
        return (index for batch in batches for index in batch) if self._yields_batches else batches

    @property
    def _yields_batches(self) -> bool:
        return self._passes.order.source.slot == "batch_sampler"

    def __len__(self) -> int:
        if (layout := self._passes.order.layout).batching:
            return layout.share(self._sized(self._passes.entries()), self._passes.tail)
        return math.ceil(len(self._original) / self.num_replicas) if self._yields_batches else super().__len__()


class SeededBatches(StandIn):
    """Yields batches of indices that carry their seeds, for a loader that brings its own worker pool."""

    def __iter__(self) -> Iterator[Any]:
        loader_pass = self._passes.take()
        for request in loader_pass.requests(False) if loader_pass.requests else ():
            indices = SeededIndices(request.indices)
            indices.request = request._replace(indices=None, settings=loader_pass.settings)
            yield indices

    def state_dict(self) -> dict[str, Any]:
        """Says that we keep the position, so that a stateful iterator does not skip as well."""
        return {}

    def load_state_dict(self, state: Any) -> None:
        pass


def put_in_stand_ins(loader: DataLoader[Any], passes: IndexPasses) -> None:
    """Replaces the samplers of a rank's copy, where its own code or the user's may read them."""
    order, own = passes.order, vars(loader)
    source = order.source
    if own.get("sampler") is source.sampler:
        own["sampler"] = order.sampler
    if not order.dealt and not overrides_iter(loader) and not overrides_get_iterator(loader):
        if not order.split_on_stock:
            return  # only our iterator reads them
        if source.batcher is not None:  # all batches are this rank's, so the user's class can make them
            own["batch_sampler"] = order.batcher
            order.batcher.sampler = RankSampler(order.sampler, passes)
            own["sampler"] = order.batcher.sampler if own["sampler"] is order.sampler else own["sampler"]
            return
    whole: StandIn
    if source.slot == "sampler":
        whole = RankSampler(order.sampler, passes)
    else:
        inner = order.sampler if source.batcher is not None else getattr(source.whole, "sampler", None)
        parts = {} if inner is None else {"sampler": RankSampler(inner, passes)}
        kind = RankBatchSampler if isinstance(source.whole, BatchSampler) else StandIn
        whole = kind(source.whole, passes, **parts)
        if parts and own.get("sampler") is inner:
            own["sampler"] = parts["sampler"]
    own[source.slot] = whole
    if source.repeater is not None:  # the loader reads its length through it
        wrapper, name = source.repeater
        endless = own[source.slot] = shallow_copy(wrapper)
        vars(endless)[name] = whole
