"""`mix`: takes the items of several streams in fixed proportions."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_data.loaders.streams.loaded_sources import LoadedSources
from lightning_data.loaders.streams.sharding import splitters_of, unsharded
from lightning_data.loaders.weights import shares_of
from lightning_data.objects.parts import follows_epochs, has_state, length_of
from lightning_data.objects.stream_stage import StreamStage
from lightning_data.order.turns import Shares, take_turns
from lightning_data.randomness import generators
from lightning_data.randomness.global_rng import RngState
from lightning_data.workers.mix_passes import MixPass, WeightedStage
from lightning_data.workers.stream_states import forget_loads, held_generators, with_counts_reset, without_counts

T = TypeVar("T")

_OVER: Any = object()


def mix(
    streams: Sequence[Iterable[T]] | Mapping[Any, Iterable[T]], weights: Sequence[float] | Mapping[Any, float]
) -> IterableDataset[T]:
    """Returns one stream of the items of several, in fixed proportions. It ends with the first that ends.

    After any number of items, each stream has given its share, off by less than one. Under `shard`, each is split by
    itself, and every rank and worker mixes its own parts. A resumed run may give it other weights.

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


@dataclass
class _Counts:
    """Says how far one iteration of a mix has come."""

    taken: list[int]  # items of each source
    shares: Shares  # by which it draws
    since: list[int]  # what `taken` was when those began to hold
    unread: dict[int, Any] = field(default_factory=dict)  # the loaded states of sources that have had no turn since


class MixedStream(IterableDataset[T], WeightedStage):
    # No attribute is an integer or a list that changes: those would be taken for the user's, see `loaders/integers.py`.
    drawn: Callable[[], deque[int] | None] | None = None  # gives the log in which to note each item's source
    _counts: _Counts | None = None  # of the latest iteration
    _loaded: tuple[_Counts, int] | None = None  # with the turns of the pass; the next iteration goes on from these

    def __init__(self, streams: list[Iterable[T]], shares: Shares, sizes: dict[Any, int | None]) -> None:
        self.streams: list[Any] = streams
        self.shares, self.sizes, self.current_pass = shares, sizes, MixPass()
        self._sources = LoadedSources()

    def _source_streams(self) -> Sequence[Any]:
        return self.streams

    def _split_with(self, shard: Callable[[Any], Any]) -> "MixedStream[T]":
        streams = list(map(shard, self.streams))  # also those without a weight, which a resume may have to read again
        for stream, share in zip(streams, self.shares, strict=True):
            for splitter in () if share else splitters_of(stream):
                splitter.spare = True
        return _mixed(streams, self.shares, self.sizes)

    def _source_sizes(self) -> dict[Any, int | None]:
        return self.sizes

    def _record_sources(self, log: Callable[[], deque[int] | None]) -> None:
        self.drawn = log

    def set_epoch(self, epoch: int) -> None:
        for stream in filter(follows_epochs, self.streams):
            stream.set_epoch(epoch)

    def __iter__(self) -> Iterator[T]:
        """Uses up a loaded state at once: torchdata drops the first iterator if that state is of a finished epoch."""
        was_read = self._counts is not None or self._loaded is not None
        if self._loaded is None:
            self._forget_loaded_sources()
        self._counts, self.current_pass.turns = self._loaded or (self._no_counts(), self.current_pass.turns)
        self._loaded = None
        return self._items(self._counts, was_read)

    def _forget_loaded_sources(self) -> None:
        while self._counts is not None and self._counts.unread:
            forget_loads(self.streams[self._counts.unread.popitem()[0]])
        self._sources.forget()

    def _items(self, counts: _Counts, was_read: bool) -> Iterator[T]:
        drawn = self.drawn and self.drawn()
        items = self._reopen(counts) if any(counts.taken) else {}
        for at in self._turns(counts, items):
            counts.unread.pop(at, None)
            if (item := next(items[at], _OVER)) is _OVER:
                # A source with a state may have been left at its very end.
                if not counts.taken[at] and not (has_state(self.streams[at]) and was_read):
                    self._warn_of_no_item(at)
                self.current_pass.running = False
                return
            counts.taken[at] += 1
            if drawn is not None:
                drawn.append(at)
            yield item

    def _no_counts(self) -> _Counts:
        return _Counts([0] * len(self.streams), self._shares_now(), [0] * len(self.streams))

    def _shares_now(self) -> Shares:
        return self.current_pass.earlier_shares() or self.shares

    def _turns(self, counts: _Counts, items: dict[int, Iterator[T]]) -> Iterator[int]:
        """Yields the source of each item. It opens a source, into ``items``, as soon as that has a share."""
        while True:
            if (shares := self._shares_now()) != counts.shares:  # new shares owe nothing to the past
                counts.shares, counts.since = shares, list(counts.taken)
            used = [at for at, share in enumerate(shares) if share]
            items |= {at: islice(self.streams[at], None) for at in used if at not in items}
            waiting, before = set(used), [counts.taken[at] - counts.since[at] for at in used]
            for turn, _ in take_turns(tuple(shares[at] for at in used), before):
                if self._shares_now() is not shares:
                    break
                own = self.current_pass
                own.turns, own.running = own.turns + 1, True
                waiting.discard(used[turn])
                if not waiting:
                    own.rounds, waiting = own.rounds + 1, set(used)
                yield used[turn]

    def _reopen(self, counts: _Counts) -> dict[int, Iterator[T]]:
        """Opens the sources that were open when a state was taken, and reads those without a state up to there."""
        opened = [at for at, share in enumerate(counts.shares) if share or counts.taken[at]]
        stateless = [at for at in opened if not has_state(self.streams[at])]
        before = self._random_states()
        items: dict[int, Iterator[T]] = {at: islice(self.streams[at], None) for at in stateless}
        for at in stateless:
            deque(islice(items[at], counts.taken[at]), maxlen=0)
        if self._random_states() != before:  # they have drawn other numbers than they did the first time
            self._cannot_read_again()
        return items | {at: islice(self.streams[at], None) for at in opened if at not in items}

    def _random_states(self) -> list[Any]:
        return [RngState.take().encode(), generators.encode_all(held_generators(self))]

    def _cannot_read_again(self) -> None:
        message = (
            "A source of a `mix` has no `state_dict` and draws random numbers, so it gives other items when it is read"
            " again after `load_state_dict`. Give it a `state_dict`, or wrap the mix in `shard(...)`."
        )
        if (plan := self.current_pass.plan) is None:
            warnings.warn(message, stacklevel=1)
        elif plan.checked:
            raise RuntimeError(message)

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
        counts, turns = self._loaded or (self._counts or self._no_counts(), self.current_pass.turns)
        states = [self._state_of(at, counts) for at in range(len(self.streams))]
        own = {"taken": list(counts.taken), "shares": list(counts.shares), "since": list(counts.since), "turns": turns}
        return {"mixed": states, **own}

    def _state_of(self, at: int, counts: _Counts) -> Any:
        stream = self.streams[at]
        if at in counts.unread:  # some streams show a loaded state only once they are read
            return counts.unread[at]
        if not has_state(stream):
            return None
        if counts.taken[at]:
            return stream.state_dict()
        try:
            state = stream.state_dict()
        except Exception:  # some streams have no state before they are read
            return None
        return with_counts_reset(stream, state) if isinstance(stream, StreamStage) else state  # they are a past pass's

    def load_state_dict(self, state: dict[str, Any]) -> None:
        plan, given = self.current_pass.plan, zip(self.sizes, self.streams, state["mixed"], strict=True)
        taken, unread = list(state["taken"]), {}
        for at, (name, stream, own) in enumerate(given):
            if own is None or not has_state(stream):
                continue
            unread[at] = own
            if plan is not None and plan.lasts and not isinstance(stream, MixedStream):
                self._sources.load(name, stream, own)
            else:
                stream.load_state_dict(own)
        # Checkpoint format 2 holds only `taken`.
        shares, since = tuple(state.get("shares", self.shares)), list(state.get("since", [0] * len(taken)))
        self._loaded = _Counts(taken, shares, since, unread), state.get("turns", sum(taken))

    def _is_own_state(self, state: Any) -> bool:
        return isinstance(state, dict) and state.keys() >= {"mixed", "taken"}

    def _without_counts(self, state: Any) -> Any:
        return list(map(without_counts, self.streams, state["mixed"]))

    def _with_counts_reset(self, state: Any) -> Any:
        return {"mixed": list(map(with_counts_reset, self.streams, state["mixed"])), "taken": [0] * len(state["taken"])}

    def _forget_loaded_counts(self) -> None:
        if self._loaded is not None:
            self._counts, self._loaded = self._no_counts(), None
        self._forget_loaded_sources()
