"""`shard`: splits a stream over ranks and workers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_data.loaders.streams.splitter import Splitter
from lightning_data.loaders.streams.striding import WatchedInfo
from lightning_data.objects.parts import datasets_in, has_state, is_torch_loader
from lightning_data.objects.stream_stage import StreamStage

T = TypeVar("T")


def shard(iterable_dataset: Iterable[T]) -> IterableDataset[T]:
    """Splits a stream over ranks and workers, so that each item comes once per epoch.

    The result forwards ``set_epoch`` and other attributes. Its length, if the stream has one, is this rank's share.

    Args:
        iterable_dataset: An ``IterableDataset``, or any other iterable.

    Example:
        >>> loader = DataLoader(shard(stream), batch_size=32, num_workers=4)
    """
    stream: Any = iterable_dataset
    if isinstance(stream, DataLoader):
        raise TypeError("`shard` takes the dataset, not its loader. Write `DataLoader(shard(dataset), ...)`.")
    if isinstance(stream, str | bytes):
        raise TypeError(
            f"`shard` takes a stream of samples, and would deal out the characters of {brief(stream)}. If that is a"
            " path, pass a dataset that reads the file, or a list of paths."
        )
    if not isinstance(iterable_dataset, Iterable):
        raise TypeError(
            f"`shard` takes an `IterableDataset` or another iterable, and a `{type(stream).__name__}` has no"
            " `__iter__`. An indexable dataset is split without it: write `DataLoader(dataset, ...)`."
        )
    if isinstance(stream, StreamStage):
        return stream._split_with(shard)
    if hasattr(type(stream), "set_num_workers") and hasattr(type(stream), "set_batch_size"):
        return stream  # as in litdata: its loader tells it the shape, it splits itself, and it cannot be wrapped
    return _KINDS[hasattr(stream, "__len__"), has_state(stream)](stream)


class ShardedStream(IterableDataset[T], StreamStage):
    """The wrapper that `shard` returns. It forwards reads and writes of attributes to the user's stream."""

    _splitter: Splitter

    def __init__(self, source: Iterable[T]) -> None:
        vars(self)["_splitter"] = Splitter(source)

    def __iter__(self) -> Iterator[T]:
        return self._splitter.items()

    def set_epoch(self, epoch: int) -> None:
        self._splitter.set_epoch(epoch)

    def _source_streams(self) -> Sequence[Any]:
        return ()  # only the splitter reads the source, and tells it the epoch

    def _split_with(self, shard: Callable[[Any], Any]) -> "ShardedStream[T]":
        return self

    def _dealt_stream(self) -> Any:
        return None if self._splitter.is_native else self._splitter.source

    def __getattr__(self, name: str) -> Any:
        if name == "_splitter" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._splitter.source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._splitter.writes += 1
        setattr(self._splitter.source, name, value)


class SizedShardedStream(ShardedStream[T]):
    def __len__(self) -> int:
        return self._splitter.length()


class StatefulShardedStream(ShardedStream[T]):
    """Defines the state's methods itself, as torchdata does not see through ``__getattr__`` from Python 3.12 on."""

    def state_dict(self) -> dict[str, Any]:
        return self._splitter.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._splitter.load_state_dict(state)

    def _is_own_state(self, state: Any) -> bool:
        return isinstance(state, dict) and state.keys() >= {"source", "by_rank"}

    def _without_counts(self, state: Any) -> Any:
        return state["source"] if state.get("part") is None else [state["source"], state["part"]]

    def _with_counts_reset(self, state: Any) -> Any:
        return {**state, "random": None, "part": None}  # without a random state, the splitter begins a new pass

    def _forget_loaded_counts(self) -> None:
        self._splitter.forget_load()


class SizedStatefulShardedStream(SizedShardedStream[T], StatefulShardedStream[T]):
    pass


_KINDS: dict[tuple[bool, bool], type[ShardedStream[Any]]] = {
    (False, False): ShardedStream,
    (True, False): SizedShardedStream,
    (False, True): StatefulShardedStream,
    (True, True): SizedStatefulShardedStream,
}


def unsharded(stream: Any) -> Any:
    return stream._splitter.source if isinstance(stream, ShardedStream) else stream


def stream_of(loader: Any) -> Any:
    return loader.dataset if is_torch_loader(loader) else loader


def sharded_in(loader: Any) -> list[tuple[Splitter, ShardedStream[Any]]]:
    return [(part._splitter, part) for part in datasets_in(stream_of(loader)) if isinstance(part, ShardedStream)]


def splitters_of(loader: Any) -> list[Splitter]:
    return [splitter for splitter, _ in sharded_in(loader)]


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
            splitter.split_by_init = info.read_num_workers and splitter.writes > before
