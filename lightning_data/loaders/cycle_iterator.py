"""`CycleIterator`: a loader that starts over when it ends."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from numbers import Integral
from typing import Generic, TypeVar

T = TypeVar("T")


class CycleIterator(Generic[T]):
    """Repeats a loader for ``length`` batches per rank and epoch, or without end.

    Once it is prepared, the loader is split, and reshuffled on each pass. Beside other loaders, an endless one lasts as
    long as they do.
    """

    def __init__(self, loader: Iterable[T], length: int | None = None) -> None:
        if isinstance(loader, Mapping | CycleIterator):
            raise TypeError(
                f"`CycleIterator` takes one loader, not a `{type(loader).__name__}`. Wrap each loader by itself."
            )
        if length is not None and (not isinstance(length, Integral) or length < 1):
            raise ValueError(f"`CycleIterator(length={length!r})` must be a positive integer, or None for no end.")
        self.loader, self.length = loader, None if length is None else int(length)

    def __iter__(self) -> Iterator[T]:
        return islice(self._cycle(), self.length)

    def _cycle(self) -> Iterator[T]:
        while True:
            empty = True
            for batch in self.loader:
                empty = False
                yield batch
            if empty:
                raise RuntimeError("The loader in a `CycleIterator` gave no batch. It must be iterable more than once.")

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("An endless `CycleIterator` has no length.")
        return self.length
