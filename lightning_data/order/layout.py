"""The values that dealing takes and gives."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple


class Tail(Enum):
    """What to do with a last step that has too few entries for equal batches."""

    PAD = auto()  # repeat the order's first entries, as torch's DistributedSampler does
    RAGGED = auto()  # leave the batches unequal
    LEVEL = auto()  # as RAGGED, but cut so that ranks take the same number of steps, the first with equal batches


class BatchPlan(NamedTuple):
    """One step of one rank."""

    indices: Any  # what to ask the dataset for
    samples: int  # 0 if this rank has no batch in this step
    end: int  # entries of the global order that are used up after it
    repeats: int = 0  # samples in it that are padding
    last: bool = False
    dropped: int = 0  # entries that `drop_last` cuts off after it
    uneven: bool = False  # some rank has less to do in it than another
    replay: bool = False  # the batch is another rank's, and must not count
    parts: Sequence[Sequence[Any]] = ()  # every rank's entries up to `end`, if it is uneven and can be cut again
    offset: int = 0  # this rank's samples in earlier steps that have the same `end`


@dataclass(frozen=True)
class Layout:
    """How entries become the batches of one rank."""

    rank: int = 0
    replicas: int = 1
    width: int = 1  # entries per rank and step
    batching: bool = True  # entries are indices that we batch; otherwise each is passed on as it is
    divisible: bool = False  # an entry is a batch sampler's batch, which can be cut
    drop_last: bool = False
    blocks: bool = False  # ranks take runs of `width` entries, the batches of one device, instead of every n-th
    grouped: bool = False  # the same for full steps only: the sampler may have laid out its batches

    @property
    def span(self) -> int:
        return self.replicas * self.width

    def slice(self, rank: int, full: bool = False) -> slice:
        """A rank's entries of one step."""
        if self.blocks or (self.grouped and full):
            return slice(rank * self.width, (rank + 1) * self.width)
        return slice(rank, None, self.replicas)

    def takes_turns(self, end: int) -> bool:
        """Whether the ranks take every n-th sample of the step that ends at this entry, rather than a run each."""
        return self.batching and not self.blocks and not (self.grouped and end % self.span == 0)

    def usable(self, entries: int, tail: Tail) -> int:
        """What `drop_last` leaves: whole steps where ranks must stay level, else the whole batches of one device."""
        if not self.drop_last:
            return entries
        return entries - entries % (self.span if tail is Tail.PAD else self.width)

    def share(self, entries: int, tail: Tail) -> int:
        """How many entries this rank gets when ranks take every n-th."""
        usable = self.usable(entries, tail)
        return -(-usable // self.replicas) if tail is Tail.PAD else len(range(self.rank, usable, self.replicas))

    def held_back(self, rest: int, tail: Tail) -> int:
        """Full steps that are cut together with a final ``rest`` of entries, to give each rank a last batch."""
        return int(tail is Tail.LEVEL and 0 < rest < self.replicas and self.width > 1 and not self.blocks)

    def samples(self, part: Sequence[Any]) -> int:
        if self.batching:
            return len(part)
        return sum(max(len(entry), 1) if self.divisible or is_batch(entry) else 1 for entry in part)

    def step(self, part: Sequence[Any], end: int, **details: Any) -> BatchPlan:
        indices = part if self.batching or not part else part[0]
        return BatchPlan(indices, self.samples(part), end, **details)


def is_batch(entry: object) -> bool:
    """With ``batch_size=None``, a list asks the dataset for many samples, while a tuple or string is one key."""
    return isinstance(entry, Sized) and (isinstance(entry, list) or getattr(entry, "ndim", 0) > 0)
