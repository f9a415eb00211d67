"""The loaders of one stage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_data.iteration.modes import Mode
from lightning_data.loaders.position import Position
from lightning_data.loaders.prepared import PreparedLoader


@dataclass(eq=False)
class LoaderGroup:
    """Owns where each loader's next pass starts."""

    loaders: list[PreparedLoader]
    mode: Mode
    starts: list[Position]

    def set_epoch(self, epoch: int, datasets: bool = True) -> None:
        for loader in self.loaders:
            loader.set_epoch(epoch, datasets)

    def seed_epoch(self, positions: Sequence[Position]) -> list[Position]:
        return [loader.seed_epoch(position) for loader, position in zip(self.loaders, positions, strict=True)]

    def in_epoch(self, epoch: int) -> list[Position]:
        return [start.in_epoch(epoch) for start in self.starts]

    def generators(self) -> dict[str, Any]:
        found = enumerate(loader.generators() for loader in self.loaders)
        return {f"{number}/{path}": each for number, own in found for path, each in own.items()}

    def release(self) -> None:
        for loader in self.loaders:
            loader.release()


def deciding(loaders: Sequence[PreparedLoader]) -> list[int]:
    """The loaders that have a say in when the epoch ends. An endless `CycleIterator` lasts as long as the others."""
    return [at for at, loader in enumerate(loaders) if loader.cycle_to != math.inf] or list(range(len(loaders)))


def epoch_length(loaders: Sequence[PreparedLoader], lengths: Sequence[float], mode: Mode) -> float:
    return mode.length([lengths[at] for at in deciding(loaders)])
