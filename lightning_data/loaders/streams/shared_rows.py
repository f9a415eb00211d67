"""Gives each of a loader's sharded streams a row of one shared tensor, since each such tensor costs a descriptor."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class SharedRow:
    """Holds the whole tensor and not a view, so that it is sent to a spawned worker once for all rows."""

    table: torch.Tensor
    number: int

    @property
    def tensor(self) -> torch.Tensor:
        with torch.inference_mode(False):
            return self.table[self.number]


def shared_rows(count: int, shape: Sequence[int]) -> list[SharedRow]:
    """Returns rows of integers, all zero, that workers see and write."""
    with torch.inference_mode(False):  # the tensor is also written to outside that mode
        table = torch.zeros(count, *shape, dtype=torch.int64, device="cpu").share_memory_()
    return [SharedRow(table, number) for number in range(count)]
