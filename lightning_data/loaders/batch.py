"""The contract between a loader and a loop: an iterator of batches that carry the position after them."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lightning_data.loaders.position import Position
from lightning_data.order.layout import BatchPlan


class Batch(NamedTuple):
    data: Any
    samples: int
    position: Position  # once it is consumed
    last: bool = False  # known to be the last of its pass; an iterator may also end unannounced
    repeats: int = 0  # samples in it that are padding
    plan: BatchPlan | None = None  # has its indices, where they are known
    sources: Sequence[int] = ()  # of the items that a mix of streams gave for it


class BatchIterator(Iterator[Batch]):
    """One pass over one loader."""

    reads_ahead = False  # it knows its last batch only by reading on, and that is safe
    equal_steps = False  # it ends at the same step on every rank

    def limit(self, batches: int) -> None:
        """Before the first: no more than these will be taken, so no more need be loaded."""

    @abstractmethod
    def drop_rest(self, read_on: bool) -> None:
        """Counts what is left as dropped. It may ``read_on`` a little to find out how much that is."""

    @abstractmethod
    def close(self) -> Position:
        """Ends the pass, and returns the start of the next one. Further calls return the same."""


class Wrapper(BatchIterator):
    """An iterator around another."""

    def __init__(self, inner: BatchIterator) -> None:
        self.inner = inner

    def drop_rest(self, read_on: bool) -> None:
        self.inner.drop_rest(read_on)

    def close(self) -> Position:
        return self.inner.close()


class EmptyLoaderError(RuntimeError):
    """A training loader has no batch."""
