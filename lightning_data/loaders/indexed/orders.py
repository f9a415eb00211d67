"""Computes samplers' orders from a seed, which takes constant memory and reaches any position at once."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import RandomSampler, Sampler, SequentialSampler

from lightning_data.order.computed import Computed, Indices, Order
from lightning_data.order.keys import derive_seed


class ComputedSampler(Sampler[int], ABC):
    """A sampler that computes its order. It is split, sought and resumed as torch's shuffle is."""

    in_runs = False  # in training, each rank takes a batch of neighbouring indices rather than every n-th

    @property
    def in_groups(self) -> bool:
        """Whether neighbours belong together, so that evaluation keeps the batches of one device too."""
        return False

    @abstractmethod
    def order(self, seed: int, epoch: int, cycle: int) -> Order:
        """Returns the indices of one pass. ``cycle`` counts the passes before it in the epoch."""


def order_key(seed: int, epoch: int, cycle: int) -> int:
    return derive_seed(seed, "order", epoch, cycle)


def computed_order(sampler: Any, seed: int = 0, epoch: int = 0, cycle: int = 0) -> Order | None:
    """Returns the sampler's order, or None for a sampler that must be run."""
    if isinstance(sampler, ComputedSampler):
        first = next(kind for kind in type(sampler).__mro__ if vars(kind).keys() & {"order", "__iter__", "__len__"})
        return sampler.order(seed, epoch, cycle) if "order" in vars(first) else None  # a subclass yields its own
    iterate, measure = getattr(type(sampler), "__iter__", None), getattr(type(sampler), "__len__", None)
    if iterate is SequentialSampler.__iter__ and measure is SequentialSampler.__len__:
        return Computed(len(sampler), len(sampler))
    if iterate is RandomSampler.__iter__ and measure is RandomSampler.__len__:
        size = len(sampler.data_source)
        return Computed(size, len(sampler) if size else 0, order_key(seed, epoch, cycle), sampler.replacement)
    return None


def chunks_of(order: Order, size: int = 2**13) -> Iterator[Indices]:
    return (
        order.at(np.arange(at, min(at + size, order.length), dtype=np.int64)) for at in range(0, order.length, size)
    )


def has_torch_iter(sampler: object) -> bool:
    """Returns whether a sampler's ``__iter__`` is torch's, which groups no indices and has independent passes."""
    return str(getattr(getattr(type(sampler), "__iter__", None), "__module__", "")).startswith("torch.utils.data.")
