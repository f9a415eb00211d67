"""Seeds that read a loader's generators once, and derive every epoch from that.

Runs that began under format version 1 go on with these. They also serve where the order must not change, and where
ranks cannot reach each other.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lightning_data.loaders.seeds import EpochSeeds, LoaderSeeds, earlier_uses
from lightning_data.order.keys import derive_seed
from lightning_data.randomness.generators import BorrowedGenerators
from lightning_data.ranks.base import Ranks


def seed_from(generator: torch.Generator, salt: str) -> int:
    return derive_seed(generator.initial_seed(), salt, 0)


@dataclass(frozen=True, eq=False)
class FixedSeeds(LoaderSeeds):
    salt: str = ""  # set if it shares a generator with an earlier loader
    seed_ranks: Ranks = field(default_factory=Ranks)  # those that have taken rank 0's `seed`
    stream_seed: int = 0
    twins: Sequence[int] = ()  # for each generator of a stream, the first that began in the same state

    def read(self) -> EpochSeeds:
        return _FixedEpochSeeds(self.seed, self.states, held=self.held, lasting=self.seed, fixed=self)

    def as_if_built_now(self) -> LoaderSeeds:
        if self.generator is None:
            return self
        return replace(self, seed=self.seed_ranks.broadcast(seed_from(self.generator, self.salt)))

    def move_on(self) -> None:
        pass

    def after_sampler(self, epoch: EpochSeeds, final: Sequence[Any]) -> None:
        pass

    def after_streams(self, epoch: EpochSeeds) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class _FixedEpochSeeds(EpochSeeds):
    fixed: FixedSeeds

    def for_sampler(self, epoch: int, cycle: int) -> BorrowedGenerators:
        states = [*self.states, *[None] * len(self.held)][: len(self.held)]
        seeds = [derive_seed(str(state), self.fixed.salt, epoch, cycle) for state in states]
        return BorrowedGenerators(self.held, None if epoch or cycle or self.fixed.salt else self.states, seeds)

    def for_streams(self, epoch: int, cycle: int, stage: str) -> list[int]:
        seed = derive_seed(self.fixed.stream_seed, epoch, cycle)
        return [
            derive_seed(seed, twin, use) for twin, use in zip(self.fixed.twins, earlier_uses(self.held), strict=False)
        ]
