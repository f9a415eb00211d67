"""Runs a user's sampler so that its order depends on a seed alone, and so is the same on every rank."""

from collections.abc import Iterator, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
from torch.utils.data import RandomSampler, SequentialSampler

from lightning_data.objects.parts import follows_epochs, generators_in, length_of, samplers_in
from lightning_data.order.computed import Computed
from lightning_data.randomness.generators import BorrowedGenerators
from lightning_data.randomness.global_rng import IsolatedRng, rng_lock


def computed_order(sampler: Any, key: int) -> Computed | None:
    """The order of one of torch's plain samplers, without running it."""
    iterate, measure = getattr(type(sampler), "__iter__", None), getattr(type(sampler), "__len__", None)
    if iterate is SequentialSampler.__iter__ and measure is SequentialSampler.__len__:
        return Computed(len(sampler), len(sampler))
    if iterate is RandomSampler.__iter__ and measure is RandomSampler.__len__:
        size = len(sampler.data_source)
        return Computed(size, len(sampler) if size else 0, key, sampler.replacement)
    return None


class Draw:
    """One pass of a sampler, under private states of the global generators and of those that it holds."""

    def __init__(self, sampler: Any, key: int, generator_states: list[Any] | None, generator_keys: list[int]) -> None:
        self._sampler = sampler
        parts = samplers_in(sampler)
        self._scopes: list[AbstractContextManager[Any]] = [
            rng_lock,
            IsolatedRng(key),
            BorrowedGenerators(generators_in(parts), generator_states, generator_keys),
        ]
        self.asked = 0  # calls of `next`, counting one that found the end

    @contextmanager
    def private(self) -> Iterator[None]:
        with ExitStack() as stack:
            for scope in self._scopes:
                stack.enter_context(scope)
            yield

    def set_epoch(self, samplers: list[Any], epoch: int) -> None:
        if listeners := [sampler for sampler in samplers if follows_epochs(sampler)]:
            with self.private():
                for listener in listeners:
                    listener.set_epoch(epoch)

    def length(self) -> int | None:
        with self.private():
            return length_of(self._sampler)

    def entries(self, chunk: int, most: int | None = None) -> Iterator[Any]:
        """Up to the sampler's length. ``most`` bounds `asked`, to repeat an earlier pass."""
        length = self.length()
        source = self._asking()
        while most is None or self.asked < most:
            # At its length the sampler is asked once more, so that what follows its last `yield` runs.
            wanted = chunk if length is None else min(chunk, length + 1 - self.asked)
            wanted = wanted if most is None else min(wanted, most - self.asked)
            with self.private():
                drawn = list(islice(source, wanted))
            beyond = length is not None and self.asked > length
            yield from drawn[: wanted - 1] if beyond else drawn
            if beyond or len(drawn) < wanted:
                return

    def _asking(self) -> Iterator[Any]:
        self.asked += 1
        for entry in self._sampler:
            yield entry if type(entry) is int else _settled(entry)
            self.asked += 1


def _settled(entry: Any) -> Any:
    """An entry that stays as it is while we look ahead: samplers may refill one list, or yield generators."""
    if type(entry) is list or (isinstance(entry, Iterator) and not isinstance(entry, Sized)):
        return list(entry)
    return entry.clone() if isinstance(entry, torch.Tensor) else entry  # a view would send its whole base to workers
