"""A loader's seeds. They follow the run's, and the generators that the loader was given as of each epoch's start.

Stored positions depend on how seeds are derived here, so a change needs a new `RunSeeds.version`.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lightning_data.order.keys import derive_seed
from lightning_data.randomness import generators
from lightning_data.randomness.generators import BorrowedGenerators
from lightning_data.ranks.base import Ranks


@dataclass(frozen=True)
class EpochSeeds:
    """What one epoch of one loader draws from."""

    seed: int
    states: Sequence[Any] = ()  # of `held`
    drawn: bool = False  # `seed` came from a generator, so it is new in each epoch unless the user wants it the same
    held: Sequence[Any] = field(default=(), compare=False)
    dataset_digests: Mapping[str, int] = field(default_factory=dict, compare=False)  # of the dataset's generators
    lasting: int = 0  # the same in every epoch, for orders that run on from one to the next

    def for_sampler(self, epoch: int, cycle: int) -> BorrowedGenerators:
        seeds = [derive_seed(str(state), cycle) for state in self.states] if cycle else []
        return BorrowedGenerators(self.held, None if cycle else self.states, seeds)

    def for_streams(self, epoch: int, cycle: int, stage: str) -> list[int]:
        """Generators that the user seeded alike stay alike, as for zipped streams. One that is used twice does not."""
        return [
            derive_seed(str(state), use, cycle, stage) for state, use in zip(self.states, uses(self.held), strict=True)
        ]


def uses(held: Sequence[Any]) -> list[int]:
    """For each generator, how often it has come before."""
    counts: Counter[int] = Counter()
    before = []
    for generator in held:
        before.append(counts[id(generator)])
        counts[id(generator)] += 1
    return before


@dataclass(frozen=True, eq=False)
class LoaderSeeds:
    seed: int
    shared: int  # the same on all ranks, even if `seed` is not
    generator: torch.Generator | None = None  # the loader's, or that of torch's shuffle
    held: Sequence[Any] = ()  # by its sampler, or by the streams that we split
    states: Sequence[Any] = ()  # of a sampler's, when it was first built
    counts: Sequence[int] = ()  # how many of those are in each stream
    ranks: Ranks = field(default_factory=Ranks)  # which all follow rank 0's `generator`
    held_ranks: Ranks = field(default_factory=Ranks)  # the same for `held`
    shuffle: Any = None  # a sampler whose order we compute

    @property
    def current_generator(self) -> torch.Generator | None:
        """Follows one that is assigned to the sampler, unless ranks would have to find out who has one."""
        assigned = getattr(self.shuffle, "generator", None)
        given = isinstance(assigned, torch.Generator) and assigned is not torch.default_generator
        return assigned if given and (self.generator is not None or self.ranks.size == 1) else self.generator

    def read(self) -> EpochSeeds:
        """A collective, if there are generators."""
        generator = self.current_generator
        seed = self.seed if generator is None else self.ranks.broadcast(generators.next_seed(generator))
        states = self.held_ranks.broadcast(list(map(generators.encode, self.held))) if self.held else []
        return EpochSeeds(seed, states, generator is not None, self.held, lasting=self.seed)

    def after(self, epoch: EpochSeeds) -> EpochSeeds:
        """What this rank expects `read` to give next, if no generators are held."""
        generator = self.current_generator if epoch.drawn else None
        return epoch if generator is None else replace(epoch, seed=generators.next_seed(generator))

    def move_on(self) -> None:
        """The next epoch gets new draws, and code that shares a generator does not repeat this epoch's."""
        seeds = [_following(generators.encode(each)) for each in self.held]
        if (own := self.current_generator) is not None:
            generators.next_seed(own, move=True)
        for generator, seed in zip(self.held, seeds, strict=True):
            generators.reseed(generator, seed)

    def after_sampler(self, epoch: EpochSeeds, final: Sequence[Any]) -> None:
        """Leaves each generator as a whole pass has left it, as in torch, unless other code has used it meanwhile."""
        for generator, start, state in zip(self.held, epoch.states, final, strict=False):
            with generators.seeded([generator], [_following(start)]):
                untouched = generators.digest(generator)
            if generators.digest(generator) == untouched:
                generators.set_state(generator, state)

    def after_streams(self, epoch: EpochSeeds) -> None:
        """The next epoch does not depend on whether this one was read here or in workers."""
        for generator, start in zip(self.held, epoch.states, strict=False):
            generators.reseed(generator, _following(start))


def _following(state: Any) -> int:
    return derive_seed(str(state), "next")
