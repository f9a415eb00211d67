"""Chooses the seeds of each stage of a Trainer's run."""

from contextlib import AbstractContextManager

import torch

from lightning_data.loaders.context import Stage
from lightning_data.order.keys import derive_seed
from lightning_data.randomness.generators import next_seed
from lightning_data.randomness.run_seeds import CallState, RunSeeds, UsersSeed
from lightning_data.ranks.base import Ranks


class SeedSource:
    """Owns each stage's seeds, which are settled when its loaders are first built."""

    def __init__(self, call: CallState) -> None:
        self._call, self._at_call = call, RunSeeds(call.seed, call.seed)
        self._by_user = UsersSeed()
        self._undone: CallState | None = None  # rank 0's state at the call, if the strategy has reset the generator
        self.settled: dict[Stage, RunSeeds] = {}

    def connect(self, ranks: Ranks) -> None:
        """Compares the ranks' generators once they have started. Those that agree keep agreeing. A collective."""
        calls, states = zip(*ranks.gather((self._call.seed, next_seed(torch.default_generator))), strict=True)
        self._at_call = RunSeeds(calls[0], calls[0] if len(set(states)) == 1 else self._call.seed)
        self._undone = ranks.broadcast(self._call) if calls != states else None
        self._by_user = UsersSeed()

    def noting(self) -> AbstractContextManager[None]:
        return self._by_user.noting()

    def latest(self) -> RunSeeds:
        """Returns the seeds of the call, or of the user's later seeding, as far as this rank knows."""
        number = self._by_user.latest()
        return self._at_call if number is None else RunSeeds(derive_seed(number), derive_seed(number))

    def of(self, stage: Stage, ranks: Ranks) -> RunSeeds:
        """Returns a stage's seeds, of which the shared one is rank 0's. A collective."""
        if stage in self.settled:
            return self.settled[stage]
        latest = self.latest()
        return latest._replace(shared=ranks.broadcast(latest.shared))

    def close(self) -> None:
        """Puts torch's generator back to its state at the call, if the strategy reset it and the user did not."""
        if self._undone is not None and self._by_user.number is None:
            self._undone.restore()
