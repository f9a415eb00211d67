"""Defines `Layout` and `Tail`, which say how an order is dealt, and `BatchPlan`, which is the result."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple


class Tail(Enum):
    """Says what to do with a last step that has too few entries for equal batches."""

    PAD = auto()  # repeat the order's first entries, as torch's DistributedSampler does
    RAGGED = auto()  # leave the batches unequal
    EQUAL_STEPS = auto()  # as RAGGED, but all ranks take equally many steps, and the first has equal batches


class BatchPlan(NamedTuple):
    """Describes the batch that one rank loads in one step."""

    indices: Any  # what to ask the dataset for
    samples: int  # 0 if this rank has no batch in this step
    end: int  # entries of the global order that are used up after it
    repeats: int = 0  # samples in it that are padding
    last: bool = False
    dropped: int = 0  # entries that `drop_last` cuts off after it
    uneven: bool = False  # the ranks' batches differ in size in this step
    replay: bool = False  # the batch is another rank's, and must not count
    parts: Sequence[Sequence[Any]] = ()  # every rank's entries up to `end`, if it is uneven and can be cut again
    offset: int = 0  # this rank's samples in earlier steps that have the same `end`


@dataclass(frozen=True)
class Layout:
    """Says how the entries of an order become the batches of one rank."""

    rank: int = 0
    replicas: int = 1
    width: int = 1  # entries per rank and step
    batching: bool = True  # entries are indices that we batch; otherwise each is passed on as it is
    divisible: bool = False  # an entry is a batch sampler's batch, which can be cut
    drop_last: bool = False
    blocks: bool = False  # each rank takes `width` entries in a row, as one device would, instead of every n-th
    grouped: bool = False  # as `blocks`, but only in full steps, for a sampler that may group its indices on purpose

    @property
    def span(self) -> int:
        return self.replicas * self.width

    def slice(self, rank: int, full: bool = False) -> slice:
        """Returns the slice that picks a rank's entries from those of one step, which may be ``full``."""
        if self.blocks or (self.grouped and full):
            return slice(rank * self.width, (rank + 1) * self.width)
        return slice(rank, None, self.replicas)

    def takes_turns(self, end: int) -> bool:
        """Returns whether each rank takes every n-th sample of the step that ends at entry ``end``."""
        return self.batching and not self.blocks and not (self.grouped and end % self.span == 0)

    def usable(self, entries: int, tail: Tail) -> int:
        """Counts the entries that `drop_last` leaves: whole steps under `Tail.PAD`, and otherwise whole batches."""
        if not self.drop_last:
            return entries
        return entries - entries % (self.span if tail is Tail.PAD else self.width)

    def share(self, entries: int, tail: Tail) -> int:
        """Counts the entries that this rank gets when each rank takes every n-th."""
        usable = self.usable(entries, tail)
        return -(-usable // self.replicas) if tail is Tail.PAD else len(range(self.rank, usable, self.replicas))

    def holds_back(self, rest: int, tail: Tail) -> bool:
        """Returns whether the last full step is cut together with the final ``rest``, so each rank has a last batch."""
        return tail is Tail.EQUAL_STEPS and 0 < rest < self.replicas and self.width > 1 and not self.blocks

    def samples(self, part: Sequence[Any]) -> int:
        if self.batching:
            return len(part)
        return sum(max(len(entry), 1) if self.divisible or is_batch(entry) else 1 for entry in part)

    def step(self, part: Sequence[Any], end: int, **details: Any) -> BatchPlan:
        indices = part if self.batching or not part else part[0]
        return BatchPlan(indices, self.samples(part), end, **details)


def is_batch(entry: object) -> bool:
    """Returns whether an entry names many samples, as a list or an array does. A tuple or string is one key."""
    return isinstance(entry, Sized) and (isinstance(entry, list) or getattr(entry, "ndim", 0) > 0)
