"""`mix`: takes the items of several streams in fixed proportions."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_data.loaders.streams.sharding import unsharded
from lightning_data.loaders.weights import shares_of
from lightning_data.objects.parts import follows_epochs, has_state, length_of
from lightning_data.objects.stream_stage import StreamStage
from lightning_data.order.turns import Shares, take_turns
from lightning_data.workers.stream_states import with_counts_reset, without_counts

T = TypeVar("T")

_OVER: Any = object()


def mix(
    streams: Sequence[Iterable[T]] | Mapping[Any, Iterable[T]], weights: Sequence[float] | Mapping[Any, float]
) -> IterableDataset[T]:
    """Returns one stream of the items of several, in fixed proportions. It ends with the first that ends.

    After any number of items, each stream has given its share, off by less than one. Under `shard`, each is split by
    itself, and every rank and worker mixes its own parts.

    Args:
        streams: A list or dict of ``IterableDataset`` objects or other iterables. The report uses a dict's keys.
        weights: One for each stream, in a list or under the same keys. They need not add up to 1.

    Example:
        >>> loader = DataLoader(shard(mix({"web": web, "code": code}, [3, 1])), batch_size=32, num_workers=4)
    """
    if not isinstance(streams, Sequence | Mapping):
        raise TypeError(f"`mix` takes a list or dict of streams, not a `{type(streams).__name__}`.")
    named = dict(streams) if isinstance(streams, Mapping) else dict(enumerate(streams))
    for name, stream in named.items():
        if isinstance(stream, DataLoader | str) or not isinstance(stream, Iterable):
            raise TypeError(
                f"`mix` takes streams of samples, and source {name!r} is a `{type(stream).__name__}`. Give it the"
                " datasets, not their loaders. For indexable datasets, use `MixSampler`."
            )
    sizes = {name: length_of(unsharded(stream)) for name, stream in named.items()}
    return _mixed(list(named.values()), shares_of(weights, sizes, "mix"), sizes)


def _mixed(streams: list[Any], shares: Shares, sizes: dict[Any, int | None]) -> "MixedStream[Any]":
    return (StatefulMixedStream if any(map(has_state, streams)) else MixedStream)(streams, shares, sizes)


class MixedStream(IterableDataset[T], StreamStage):
    drawn: Callable[[], deque[int] | None] | None = None  # gives the log in which to note each item's source
    loaded: list[int] | None = None  # the counts of items from which the next iteration goes on

    def __init__(self, streams: list[Iterable[T]], shares: Shares, sizes: dict[Any, int | None]) -> None:
        self.streams: list[Any] = streams
        self._shares, self.sizes = shares, sizes
        self._taken = deque([0] * len(streams))  # changes to a list would be warned of, see `stream_contents`

    def _source_streams(self) -> Sequence[Any]:
        return self.streams

    def _split_with(self, shard: Callable[[Any], Any]) -> "MixedStream[T]":
        streams = [shard(stream) if share else () for stream, share in zip(self.streams, self._shares, strict=True)]
        return _mixed(streams, self._shares, self.sizes)

    def _source_sizes(self) -> dict[Any, int | None]:
        return self.sizes

    def _record_sources(self, log: Callable[[], deque[int] | None]) -> None:
        self.drawn = log

    def set_epoch(self, epoch: int) -> None:
        for stream in filter(follows_epochs, self.streams):
            stream.set_epoch(epoch)

    def __iter__(self) -> Iterator[T]:
        taken = self._taken = deque(self.loaded or [0] * len(self.streams))
        self.loaded, used = None, [at for at, share in enumerate(self._shares) if share]
        drawn = self.drawn and self.drawn()
        items = {at: islice(self.streams[at], 0 if has_state(self.streams[at]) else taken[at], None) for at in used}
        for turn, before in take_turns(tuple(self._shares[at] for at in used), [taken[at] for at in used]):
            if (item := next(items[at := used[turn]], _OVER)) is _OVER:
                if not before:
                    self._warn_of_no_item(at)
                return
            taken[at] += 1
            if drawn is not None:
                drawn.append(at)
            yield item

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "drawn": None}

    def _warn_of_no_item(self, at: int) -> None:
        reader = f"worker {info.id}" if (info := get_worker_info()) else "this rank"
        warnings.warn(
            f"Source {list(self.sizes)[at]!r} of a `mix` has no item for {reader}, whose part of the other sources is"
            " therefore not read. Give the source more files or items, or use fewer workers. If it is a generator, it"
            " can be read only once.",
            stacklevel=1,
        )


class StatefulMixedStream(MixedStream[T]):
    """A mix in which some source has a state. On a resume, the others are read again up to where they were."""

    def state_dict(self) -> dict[str, Any]:
        states = [stream.state_dict() if has_state(stream) else None for stream in self.streams]
        return {"mixed": states, "taken": self.loaded or list(self._taken)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for stream, own in zip(self.streams, state["mixed"], strict=True):
            if has_state(stream):
                stream.load_state_dict(own)
        self.loaded = list(state["taken"])

    def _is_own_state(self, state: Any) -> bool:
        return isinstance(state, dict) and state.keys() == {"mixed", "taken"}

    def _without_counts(self, state: Any) -> Any:
        return list(map(without_counts, self.streams, state["mixed"]))

    def _with_counts_reset(self, state: Any) -> Any:
        return {"mixed": list(map(with_counts_reset, self.streams, state["mixed"])), "taken": [0] * len(state["taken"])}

    def _forget_loaded_counts(self) -> None:
        self.loaded = None
