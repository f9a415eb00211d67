"""Tells the mixes in a stream which weights hold in a pass, and asks them how far they have come.

A resumed run reads some items again. It must draw those by the weights that they were first drawn by, in whichever
process reads them, so each pass is given the earlier weights with the turn at which each ended.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lightning_data.objects.parts import stages_in
from lightning_data.objects.stream_stage import StreamStage
from lightning_data.order.turns import Shares


class MixPlan(NamedTuple):
    """What one mix must know of a pass."""

    earlier: Sequence[tuple[Shares, Sequence[float]]] = ()  # shares, and each worker's turns at which they ended
    checked: bool = False  # if a loaded state cannot be exact, the mix raises, and the stream is read again instead
    lasts: bool = False  # this copy of the mix is read in later passes too, where a loaded state must not show


class MixCount(NamedTuple):
    """How far one mix has come in one worker."""

    turns: int  # in this pass, counting one in which it found its end
    rounds: int  # since this reading began. A round ends when every source has had a turn in it
    running: bool


MixCounts = tuple[MixCount, ...]  # for each mix in a stream


@dataclass(eq=False)
class MixPass:
    """Holds one mix's plan and counts for one pass, which may span several iterations of the mix."""

    plan: MixPlan | None = None  # None if no loader of ours reads it
    worker: int = 0
    turns: int = 0
    rounds: int = 0
    running: bool = False

    def earlier_shares(self) -> Shares | None:
        """Returns the earlier shares that hold for the next turn, or None if the mix's own do."""
        for shares, ends in self.plan.earlier if self.plan else ():
            if self.turns < ends[self.worker % len(ends)]:
                return shares
        return None


class WeightedStage(StreamStage):
    """A stage that draws from its sources by weights, which a resumed run may change."""

    shares: Shares
    current_pass: MixPass


def mixes_in(stream: object, dealt: bool = False) -> list[tuple[WeightedStage, bool]]:
    """Returns each mix in a stream, and whether `shard` deals out what it gives, so that all readers read all of it."""
    found: list[tuple[WeightedStage, bool]] = []
    for stage in stages_in(stream):
        if isinstance(stage, WeightedStage):
            found.append((stage, dealt))
        elif (inner := stage._dealt_stream()) is not None:
            found += mixes_in(inner, dealt=True)
    return found


class MixPasses:
    """Holds one reader's `MixPass` for each mix in a stream. It must be made where the stream runs."""

    def __init__(self, stream: object, plans: Sequence[MixPlan], worker: int = 0) -> None:
        found = zip(mixes_in(stream) if plans else (), plans, strict=False)
        self._passes = [(mix, MixPass(plan, worker)) for (mix, _), plan in found]

    def attach(self) -> None:
        """Gives each mix its pass. Call it before each batch, since another loader may read the same mix."""
        for mix, own in self._passes:
            mix.current_pass = own

    def counts(self) -> MixCounts:
        return tuple(MixCount(own.turns, own.rounds, own.running) for _, own in self._passes)
