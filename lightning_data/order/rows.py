"""Where the samples of a batch stand among those of all ranks, so that evaluation outputs can be put in order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

PADDING = -1  # the place of a sample that only fills a batch
_RUN = 2**32  # places that each rank has to itself, where ranks take runs of samples


class Rows(NamedTuple):
    """The samples of one batch. Sorting all ranks' samples by ``step`` and then by place gives one device's order."""

    step: int
    samples: int
    places: Sequence[int]  # one for each sample. Samples beyond its end are padding
    counted: bool = True  # False for a ready-made batch, whose number of samples is an estimate
    indices: Sequence[Any] | None = None  # given where a sampler of the user's pads, which shows only in these

    def sliced(self, which: slice, samples: int) -> "Rows":
        indices = None if self.indices is None else self.indices[which]
        return Rows(self.step, samples, self.places[which], self.counted, indices)


def in_turns(rank: int, replicas: int, samples: int, offset: int = 0) -> range:
    """Returns the places of a rank that takes every n-th sample of a step, after ``offset`` earlier ones."""
    return range(offset * replicas + rank, (offset + samples) * replicas, replicas)


def in_a_run(rank: int, samples: int, offset: int = 0) -> range:
    """Returns the places of a rank whose samples follow those of the rank before it."""
    return range(rank * _RUN + offset, rank * _RUN + offset + samples)
