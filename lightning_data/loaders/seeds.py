"""Derives a loader's seeds from the run's, and from the states that its generators have when an epoch starts.

Stored positions depend on how seeds are derived here, so a change needs a new `RunSeeds.version`.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from lightning_data.order.keys import derive_seed
from lightning_data.randomness import generators
from lightning_data.randomness.generators import BorrowedGenerators
from lightning_data.randomness.global_rng import RngState
from lightning_data.ranks.base import Ranks


class SamplerStart(NamedTuple):
    """Records the epoch that ``set_epoch`` gave a loader's sampler, and the random states after that call."""

    epoch: int = 0  # the loop's, unless the user has set another on the loader's sampler
    by_user: bool = False
    random: RngState | None = None  # of the global generators, as the sampler sees them
    held: Sequence[Any] | None = None  # the states of the generators that the sampler holds


@dataclass(frozen=True)
class EpochSeeds:
    """Holds the seeds and generator states from which one loader draws in one epoch."""

    seed: int
    states: Sequence[Any] = ()  # of the generators in `held`
    drawn: bool = False  # `seed` came from a generator, so it is new in each epoch unless the user wants it the same
    held: Sequence[Any] = field(default=(), compare=False)
    dataset_digests: Mapping[str, int] = field(default_factory=dict, compare=False)  # of the dataset's generators
    lasting: int = 0  # the same in every epoch, for orders that run on from one to the next
    sampler: SamplerStart = field(default=SamplerStart(), compare=False)

    def for_batches(self, rank: int, epoch: int, cycle: int) -> int:
        """Returns the key from which the seed of each batch of an indexable dataset is derived."""
        return derive_seed(self.for_lasting_workers(rank), epoch, cycle)

    def for_lasting_workers(self, rank: int) -> int:
        return derive_seed(self.seed, "fetch", rank)

    def for_workers(self, rank: int, epoch: int, cycle: int) -> int:
        return derive_seed(self.for_lasting_workers(rank), epoch, cycle, "workers")

    def for_dataset_generators(self, rank: int, epoch: int, cycle: int) -> dict[str, int]:
        return {path: derive_seed(each, epoch, cycle, rank) for path, each in self.dataset_digests.items()}

    def for_sampler(self, epoch: int, cycle: int) -> BorrowedGenerators:
        """Returns the scope in which a sampler's own generators have their states for one pass."""
        seeds = [derive_seed(str(state), cycle) for state in self.states] if cycle else []
        return BorrowedGenerators(self.held, None if cycle else self.states, seeds)

    def for_streams(self, epoch: int, cycle: int, stage: str) -> list[int]:
        """Returns a seed for each of the streams' generators. Separate ones that the user seeded alike stay alike."""
        return [
            derive_seed(str(state), use, cycle, stage)
            for state, use in zip(self.states, earlier_uses(self.held), strict=True)
        ]


def earlier_uses(held: Sequence[Any]) -> list[int]:
    """Counts, for each generator in the list, how often it has come before."""
    counts: Counter[int] = Counter()
    before = []
    for generator in held:
        before.append(counts[id(generator)])
        counts[id(generator)] += 1
    return before


@dataclass(frozen=True, eq=False)
class LoaderSeeds:
    """Owns one loader's seeds. `read` gives those of an epoch, which then travel in its `Position`."""

    seed: int
    shared: int  # the same on all ranks, even if `seed` is not
    generator: torch.Generator | None = None  # the loader's, or that of torch's shuffle
    held: Sequence[Any] = ()  # the generators that its sampler holds, or the streams that we split
    states: Sequence[Any] = ()  # of a sampler's generators, when it was first built
    counts: Sequence[int] = ()  # how many of `held` are in each stream
    spare: Sequence[int] = ()  # the streams that had the weight 0 in a mix when the run began, and are numbered last
    ranks: Ranks = field(default_factory=Ranks)  # the ranks that take rank 0's seed from `generator`
    held_ranks: Ranks = field(default_factory=Ranks)  # the ranks that take rank 0's states of `held`
    shuffle: Any = None  # a sampler whose order we compute

    @property
    def current_generator(self) -> torch.Generator | None:
        """The shuffle's generator. One that is assigned later counts on one rank, or if it replaces an earlier one."""
        assigned = getattr(self.shuffle, "generator", None)
        given = isinstance(assigned, torch.Generator) and assigned is not torch.default_generator
        return assigned if given and (self.generator is not None or self.ranks.size == 1) else self.generator

    def read(self) -> EpochSeeds:
        """Returns the seeds of an epoch that starts now. A collective, if there are generators."""
        generator = self.current_generator
        seed = self.seed if generator is None else self.ranks.broadcast(generators.next_seed(generator))
        states = self.held_ranks.broadcast(list(map(generators.encode, self.held))) if self.held else []
        return EpochSeeds(seed, states, generator is not None, self.held, lasting=self.seed)

    def after(self, epoch: EpochSeeds) -> EpochSeeds:
        """Predicts what `read` will return for the next epoch. That holds only if `held` is empty."""
        generator = self.current_generator if epoch.drawn else None
        return epoch if generator is None else replace(epoch, seed=generators.next_seed(generator))

    def as_if_built_now(self) -> "LoaderSeeds":
        """Returns the seeds for the state that the loader's generator has now. These read it in each epoch anyway."""
        return self

    def move_on(self) -> None:
        """Moves the user's generators on, so that neither the next epoch nor their own code repeats these draws."""
        seeds = [_seed_after(generators.encode(each)) for each in self.held]
        if (own := self.current_generator) is not None:
            generators.next_seed(own, move=True)
        for generator, seed in zip(self.held, seeds, strict=True):
            generators.reseed(generator, seed)

    def after_sampler(self, epoch: EpochSeeds, final: Sequence[Any]) -> None:
        """Leaves each generator as a whole pass has left it, as in torch, unless other code has used it meanwhile."""
        for generator, start, state in zip(self.held, epoch.states, final, strict=False):
            with generators.seeded([generator], [_seed_after(start)]):
                untouched = generators.digest(generator)
            if generators.digest(generator) == untouched:
                generators.set_state(generator, state)

    def after_streams(self, epoch: EpochSeeds) -> None:
        """Leaves the streams' generators in the same state whether the epoch was read here or in workers."""
        for generator, start in zip(self.held, epoch.states, strict=False):
            generators.reseed(generator, _seed_after(start))


def _seed_after(state: Any) -> int:
    return derive_seed(str(state), "next")
