"""The iterators between one loader and the loop, in their order."""

import math
from dataclasses import dataclass, field

from lightning_data.iteration.agreement import EndTogether
from lightning_data.iteration.limited import Limited
from lightning_data.iteration.look_ahead import LookAhead
from lightning_data.loaders.batch import BatchIterator
from lightning_data.loaders.position import Position
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.ranks.base import Ranks


@dataclass(frozen=True)
class Opener:
    """How a loop wants its loaders read."""

    ranks: Ranks = field(default_factory=Ranks)  # that read at the same time
    together: bool = True  # they must end at the same step
    look_ahead: bool = True
    foresee: bool = False  # the last batch must be known as such, even if a sampler is shorter than it says

    def __call__(self, loader: PreparedLoader, position: Position, most: float = math.inf) -> BatchIterator:
        compares = loader.comparable and (self.together or not position.cycle)
        batches = source = loader.open(position, self.ranks if compares else Ranks(), self.foresee)
        if most < math.inf:
            batches = Limited(batches, int(most))
        if self.look_ahead and source.reads_ahead:
            batches = LookAhead(batches, loader.context.stats)
        if self.together and self.ranks.size > 1 and not (source.equal_steps and compares):
            batches = EndTogether(batches, loader, self.ranks, at_start=not position.batches)
        return batches
