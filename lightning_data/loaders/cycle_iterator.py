"""`CycleIterator`: a loader that starts over when it ends."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from numbers import Integral
from typing import Generic, TypeVar

from torch.utils.data import IterableDataset

from lightning_data.objects.walk import attributes

T = TypeVar("T")
_LOOKED_AT = 8  # members of a list, which may hold very many batches


class CycleIterator(Generic[T]):
    """Repeats a loader for ``length`` batches per rank and epoch, or without end.

    Once it is prepared, the loader is split, and reshuffled on each pass. Beside other loaders, an endless one lasts as
    long as they do.
    """

    def __init__(self, loader: Iterable[T], length: int | None = None) -> None:
        if isinstance(loader, Mapping | CycleIterator) or holds_loaders(loader):
            raise TypeError(
                f"`CycleIterator` takes one loader, not a `{type(loader).__name__}`. Wrap each loader by itself, as in"
                " `[CycleIterator(first), CycleIterator(second)]`."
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


def holds_loaders(value: object, depth: int = 3) -> bool:
    """Returns whether a list, tuple or dict holds loaders or streams, also nested, and so is no list of batches."""
    members = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    first = islice(members, _LOOKED_AT if depth else 0)
    return any(_is_loader(member) or holds_loaders(member, depth - 1) for member in first)


def _is_loader(value: object) -> bool:
    if isinstance(value, CycleIterator | IterableDataset):
        return True
    if hasattr(type(value), "flattened") or hasattr(type(value), "data_report"):  # a combined or a prepared loader
        return isinstance(value, Iterable)
    return isinstance(value, Iterable) and "collate_fn" in attributes(value)  # Fabric's wrapper has that too
