"""The ways in which several loaders make one epoch. A subclass is found by its `name`."""

from collections.abc import Sequence
from typing import ClassVar


class Mode:
    name: ClassVar[str]
    restarts: ClassVar[bool] = False  # a loader that has ended starts over, instead of giving None
    in_turn: ClassVar[bool] = False  # the loaders are read one after the other, instead of in step

    def length(self, lengths: Sequence[float]) -> float:
        return max(lengths)

    def is_over(self, ended: Sequence[bool]) -> bool:
        """Given which loaders have come to their end once."""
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
