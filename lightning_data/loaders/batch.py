"""The contract between a loader and a loop: an iterator of batches that carry the position after them."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_data.loaders.position import Position
from lightning_data.order.layout import BatchPlan, Tail
from lightning_data.order.rows import Rows
from lightning_data.order.tails import Cut
from lightning_data.ranks.base import Ranks


class Batch(NamedTuple):
    data: Any
    samples: int
    position: Position  # once it is consumed
    last: bool = False  # known to be the last of its pass; an iterator may also end unannounced
    repeats: int = 0  # samples in it that are padding
    plan: BatchPlan | None = None  # has its indices, where they are known
    sources: Sequence[int] = ()  # for each sample, the number of the source that it comes from, if there are several
    rows: Rows | None = None  # in evaluation


@dataclass(frozen=True)
class ReadOptions:
    """How a loop wants one pass read."""

    ranks: Ranks = field(default_factory=Ranks)  # that open it at the same time, and may compare what they get
    most: int | None = None  # batches that will be taken, so that no more need be loaded
    foresee: bool = False  # the last batch must be known as such, even if a sampler is shorter than it says
    tail: Tail | None = None  # how the last step is cut, if not in the loader's own way


class BatchIterator(Iterator[Batch]):
    """One pass over one loader."""

    reads_ahead = False  # it knows its last batch only by reading on
    equal_steps = False  # it ends at the same step on every rank

    @abstractmethod
    def drop_rest(self, read_on: bool) -> None:
        """Counts what is left as dropped. It may ``read_on`` a little to find out how much that is."""

    @abstractmethod
    def close(self) -> Position:
        """Ends the pass, and returns the start of the next one. Further calls return the same."""

    def set_loading(self, loads: bool) -> None:
        """Says whether the data of the next batches is wanted. If it is not, they may come with None for it."""

    # Exact evaluation steers a pass by its plans, if the loader has a `PreparedLoader.step_layout`.

    def upcoming(self) -> BatchPlan | None:
        """Returns the plan of the next step, also of one in which only other ranks have a batch."""
        raise NotImplementedError

    def skip(self) -> BatchPlan:
        """Passes over the upcoming step without loading it."""
        raise NotImplementedError

    def recut(self, cut: Cut) -> None:
        """Cuts the remaining uneven steps again. What was prefetched is fetched anew."""
        raise NotImplementedError


class Wrapper(BatchIterator):
    """An iterator around another. A subclass writes ``__next__``, and reads ahead only if `may_read_ahead` allows."""

    def __init__(self, inner: BatchIterator) -> None:
        self.inner, self.reads_ahead, self.equal_steps = inner, inner.reads_ahead, inner.equal_steps

    def drop_rest(self, read_on: bool) -> None:
        self.inner.drop_rest(read_on)

    def close(self) -> Position:
        return self.inner.close()

    def set_loading(self, loads: bool) -> None:
        self.inner.set_loading(loads)

    def upcoming(self) -> BatchPlan | None:
        return self.inner.upcoming()

    def skip(self) -> BatchPlan:
        return self.inner.skip()

    def recut(self, cut: Cut) -> None:
        self.inner.recut(cut)


class EmptyLoaderError(RuntimeError):
    """A training loader has no batch."""
