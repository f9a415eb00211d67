"""`shard`: split a stream over ranks and workers."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_data.loaders.native_splits import is_split_throughout
from lightning_data.loaders.splitter import Splitter, WatchedInfo
from lightning_data.objects.parts import Stateful, datasets_in, is_torch_loader

T = TypeVar("T")


def shard(iterable_dataset: Iterable[T]) -> IterableDataset[T]:
    """Splits a stream over ranks and workers, so that each item comes once per epoch.

    The result forwards ``set_epoch`` and other attributes. Its length, if the stream has one, is this rank's share.
    """
    stream: Any = iterable_dataset
    if isinstance(stream, DataLoader):
        raise TypeError("`shard` takes the dataset, not its loader. Write `DataLoader(shard(dataset), ...)`.")
    if not isinstance(stream, Iterable):
        raise TypeError(
            f"`shard` takes an `IterableDataset` or another iterable, and a `{type(stream).__name__}` has no"
            " `__iter__`. An indexable dataset is split without it: write `DataLoader(dataset, ...)`."
        )
    if isinstance(stream, ShardedStream) or is_split_throughout(stream):
        return stream  # type: ignore[return-value]
    return SizedShardedStream(stream) if hasattr(stream, "__len__") else ShardedStream(stream)


class ShardedStream(IterableDataset[T]):
    _splitter: Splitter

    def __init__(self, source: Iterable[T]) -> None:
        vars(self)["_splitter"] = Splitter(source)

    def __iter__(self) -> Iterator[T]:
        return self._splitter.items()

    def set_epoch(self, epoch: int) -> None:
        self._splitter.set_epoch(epoch)

    def __getattr__(self, name: str) -> Any:
        if name == "_splitter" or name.startswith("__"):
            raise AttributeError(name)
        keeps_state = name in ("state_dict", "load_state_dict") and isinstance(self._splitter.source, Stateful)
        return getattr(self._splitter if keeps_state else self._splitter.source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._splitter.writes += 1
        setattr(self._splitter.source, name, value)


class SizedShardedStream(ShardedStream[T]):
    def __len__(self) -> int:
        return self._splitter.length()


def splitters_of(loader: Any) -> list[Splitter]:
    dataset = loader.dataset if is_torch_loader(loader) else loader
    return [part._splitter for part in datasets_in(dataset) if isinstance(part, ShardedStream)]


def tie_generators(splitters: list[Splitter], origins: list[list[int]]) -> None:
    """Generators that the user seeded alike stay alike, as for zipped streams. One that is used twice does not."""
    digests = [digest for origin in origins for digest in origin]
    uses: Counter[int] = Counter()
    for splitter, origin in zip(splitters, origins, strict=False):
        held = splitter.held()
        splitter.ties = [(digests.index(digest), uses[id(each)]) for each, digest in zip(held, origin, strict=False)]
        uses.update(map(id, held))


@dataclass
class WatchedInit:
    """Notices a ``worker_init_fn`` that narrows the stream to its worker, as the example in torch's manual does."""

    splitters: list[Splitter]
    worker_init_fn: Callable[[int], None]

    def __call__(self, worker: int) -> None:
        info, writes = WatchedInfo(get_worker_info()), [splitter.writes for splitter in self.splitters]
        with info.shown():
            self.worker_init_fn(worker)
        for splitter, before in zip(self.splitters, writes, strict=True):
            splitter.split_by_init = info.counted and splitter.writes > before
