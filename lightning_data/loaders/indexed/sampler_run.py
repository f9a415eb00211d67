"""Runs a user's sampler so that its order depends on seeds alone, and so is the same on every rank."""

from collections.abc import Iterator, Sized
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch

from lightning_data.loaders.seeds import SamplerStart
from lightning_data.objects.parts import length_of
from lightning_data.randomness.generators import BorrowedGenerators
from lightning_data.randomness.global_rng import IsolatedRng, rng_lock


class SamplerRun:
    """Runs one pass of a sampler, under private states of the global generators and of those that it holds."""

    def __init__(self, sampler: Any, key: int, held: BorrowedGenerators) -> None:
        self._sampler, self._rng, self.held = sampler, IsolatedRng(key), held
        self.asked = 0  # calls of `next`, counting one that found the end
        self.finished = False

    def go_on_from(self, start: SamplerStart) -> None:
        """Takes over the random states that ``set_epoch`` has left in another run."""
        if start.random is not None:
            self._rng.continue_from(start.random)
            self.held.states = start.held

    def as_start(self, epoch: int) -> SamplerStart:
        return SamplerStart(epoch, random=self._rng.state, held=self.held.states)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        with rng_lock, self._rng, self.held:
            yield

    def length(self) -> int | None:
        with self.isolated():
            return length_of(self._sampler)

    def entries(self, chunk: int, most: int | None = None) -> Iterator[Any]:
        """Yields the sampler's entries up to its length. ``most`` bounds `asked`, to repeat an earlier pass."""
        length = self.length()
        source = self._counted_entries()
        while not self.finished and (most is None or self.asked < most):
            # At its length the sampler is asked once more, so that what follows its last `yield` runs.
            wanted = chunk if length is None else min(chunk, length + 1 - self.asked)
            wanted = wanted if most is None else min(wanted, most - self.asked)
            with self.isolated():
                drawn = list(islice(source, wanted))
            beyond = length is not None and self.asked > length
            self.finished = beyond or len(drawn) < wanted
            yield from drawn[: wanted - 1] if beyond else drawn

    def _counted_entries(self) -> Iterator[Any]:
        self.asked += 1
        for entry in self._sampler:
            yield entry if type(entry) is int else _snapshot(entry)
            self.asked += 1


def _snapshot(entry: Any) -> Any:
    """Copies an entry that could change while we look ahead: samplers may refill one list, or yield generators."""
    if type(entry) is list or (isinstance(entry, Iterator) and not isinstance(entry, Sized)):
        return list(entry)
    return entry.clone() if isinstance(entry, torch.Tensor) else entry  # a view would send its whole base to workers
