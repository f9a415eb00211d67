"""The ways in which several loaders make one epoch. A subclass is found by its `name`."""

import math
from collections.abc import Sequence
from typing import ClassVar

from lightning_data.loaders.prepared import PreparedLoader


class Mode:
    name: ClassVar[str]
    restarts: ClassVar[bool] = False  # a loader that has ended starts over, instead of giving None
    in_turn: ClassVar[bool] = False  # the loaders are read one after the other, instead of in step

    def length(self, lengths: Sequence[float]) -> float:
        return max(lengths)

    def is_over(self, ended: Sequence[bool]) -> bool:
        """Whether the epoch is over, given which loaders have come to their end once."""
        return all(ended)


class MinSize(Mode):
    name = "min_size"

    def length(self, lengths: Sequence[float]) -> float:
        return min(lengths)

    def is_over(self, ended: Sequence[bool]) -> bool:
        return any(ended)


class MaxSize(Mode):
    name = "max_size"


class MaxSizeCycle(Mode):
    name = "max_size_cycle"
    restarts = True


class Sequential(Mode):
    name = "sequential"
    in_turn = True

    def length(self, lengths: Sequence[float]) -> float:
        return sum(lengths)


def modes() -> dict[str, type[Mode]]:
    return {kind.name: kind for kind in Mode.__subclasses__()}


def deciding(loaders: Sequence[PreparedLoader]) -> list[int]:
    """Returns the loaders that have a say in when the epoch ends, which an endless `CycleIterator` has not."""
    return [at for at, loader in enumerate(loaders) if loader.cycle_to != math.inf] or list(range(len(loaders)))


def epoch_length(loaders: Sequence[PreparedLoader], lengths: Sequence[float], mode: Mode) -> float:
    return mode.length([lengths[at] for at in deciding(loaders)])
