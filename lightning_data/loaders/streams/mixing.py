"""`mix`: takes the items of several streams in fixed proportions."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_data.loaders.streams.sharding import unsharded
from lightning_data.loaders.weights import shares_of
from lightning_data.objects.parts import Mixture, follows_epochs, has_state, length_of
from lightning_data.order.turns import Shares, take_turns

T = TypeVar("T")

_OVER: Any = object()


def mix(
    streams: Sequence[Iterable[T]] | Mapping[Any, Iterable[T]], weights: Sequence[float] | Mapping[Any, float]
) -> IterableDataset[T]:
    """One stream of the items of several, in fixed proportions. It ends with the first that ends.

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


class MixedStream(IterableDataset[T], Mixture):
    def __init__(self, streams: list[Iterable[T]], shares: Shares, sizes: dict[Any, int | None]) -> None:
        self.streams, self._shares, self.sizes = streams, shares, sizes
        self._taken = deque([0] * len(streams))  # not a list, whose changes would pass for a stream that drifts

    def with_each(self, wrap: Callable[[Any], Any]) -> "MixedStream[T]":
        streams = [wrap(stream) if share else () for stream, share in zip(self.streams, self._shares, strict=True)]
        return _mixed(streams, self._shares, self.sizes)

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
    """A stream that has no state of its own is read up to where it was."""

    def state_dict(self) -> dict[str, Any]:
        states = [stream.state_dict() if has_state(stream) else None for stream in self.streams]
        return {"mixed": states, "taken": self.loaded or list(self._taken)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for stream, own in zip(self.streams, state["mixed"], strict=True):
            if has_state(stream):
                stream.load_state_dict(own)
        self.loaded = list(state["taken"])
