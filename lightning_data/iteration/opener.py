"""Opens a loader's pass, and puts the iterators around it that the loop needs. Every pass of every loop begins here."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from lightning_data.iteration.wrappers import EndTogether, Limited, LookAhead
from lightning_data.loaders.batch import BatchIterator, ReadOptions
from lightning_data.loaders.position import Position
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.order.layout import Tail
from lightning_data.ranks.base import Ranks

# A feature that sees or changes each batch is a `Wrapper`, and a line here. They go directly around the loader's pass.
FEATURES: list[Callable[[BatchIterator, PreparedLoader], BatchIterator]] = []


@dataclass(frozen=True)
class Opener:
    """How a loop wants its loaders read."""

    ranks: Ranks = field(default_factory=Ranks)  # that read at the same time
    together: bool = True  # they must end at the same step
    look_ahead: bool = True
    foresee: bool = False  # see `ReadOptions`
    tail: Tail | None = None
    stops_at_most: bool = True  # or the loop counts the steps itself, and `most` only bounds what is loaded ahead

    def __call__(self, loader: PreparedLoader, position: Position, most: float = math.inf) -> BatchIterator:
        compares = loader.comparable and (self.together or not position.cycle)
        limit = None if most == math.inf else max(int(most), 0)
        batches = loader.open(
            position, ReadOptions(self.ranks if compares else Ranks(), limit, self.foresee, self.tail)
        )
        for feature in FEATURES:
            batches = feature(batches, loader)
        if limit is not None and self.stops_at_most:
            batches = Limited(batches, limit)
        if self.look_ahead and batches.reads_ahead:
            batches = LookAhead(batches, loader)
        if self.together and self.ranks.size > 1 and not (batches.equal_steps and compares):
            batches = EndTogether(batches, loader, self.ranks, at_start=not position.batches)
        return batches
