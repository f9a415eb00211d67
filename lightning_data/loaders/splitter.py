"""Takes one rank's and one worker's items from a stream.

Every reader advances the stream under the same private random state and keeps its own items, so a stream that
shuffles is split correctly. Each notes digests of the first items, by which ranks check that they read the same.
"""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.utils.data import ChainDataset, get_worker_info
from torch.utils.data._utils import worker as torch_worker  # the only way to change what `get_worker_info` returns

from lightning_data.loaders.native_splits import has_shard_method, is_one_pass_over_files, split_over_ranks
from lightning_data.objects.fingerprint import fingerprint, leaves
from lightning_data.objects.parts import datasets_in, follows_epochs, generators_in, length_of
from lightning_data.order.keys import mix
from lightning_data.randomness import generators
from lightning_data.randomness.global_rng import IsolatedRng, RngState, rng_lock
from lightning_data.ranks.distributed import is_initialized

_ITEMS, _FIELDS = 8, 8  # how much of a stream's beginning is compared
_EPOCH, _SEED, _HELD_SEED, _BY_RANK = range(4)

Sighting = list[list[int]]  # for each item, a digest of each field


@dataclass(frozen=True)
class Place:
    rank: int = 0
    replicas: int = 1
    batch_size: int = 1
    blocks: bool = False  # ranks take whole batches in turn, instead of every n-th item
    exact: bool = False  # every item must come, so a length that is a guess is worse than none


class WatchedInfo:
    """Worker info that notices whether the number of workers is read: the mark of code that splits over them."""

    def __init__(self, info: Any, **changes: Any) -> None:
        self._info, self._changes, self.counted = info, changes, False

    def __getattr__(self, name: str) -> Any:
        self.counted |= name == "num_workers"
        return self._changes[name] if name in self._changes else getattr(self._info, name)

    @contextmanager
    def shown(self) -> Iterator[None]:
        before = torch_worker._worker_info
        torch_worker._worker_info = None if self._info is None else self  # type: ignore[assignment]
        try:
            yield
        finally:
            torch_worker._worker_info = before


@dataclass
class _Reading:
    """Of one iterator: a stream may be in two loaders at once."""

    scope: IsolatedRng | None = None
    count: int = 0
    spent: bool = False  # the source has ended, and may have rewound itself, but the pass has not


class Splitter:
    def __init__(self, source: Any) -> None:
        self.source = source
        self.place: Place | None = None
        self.split_by_init = False  # a `worker_init_fn` has narrowed the source to its worker
        self.writes = 0
        self.ties: list[tuple[int, int]] = []  # for each generator that the source holds; equal ones get one seed
        self._epoch: int | None = None
        self._native: Any = None
        self._board: torch.Tensor | None = None  # in shared memory, so that it reaches persistent workers
        self._notes: torch.Tensor | None = None  # of the first two workers: items seen, who splits, digests
        self._latest = _Reading()
        self._loaded: dict[str, Any] | None = None

    def bind(self, place: Place) -> None:
        if self._board is None:
            with torch.inference_mode(False):  # they are written to outside it too
                self._board = torch.tensor([-1, 0, 0, 1], device="cpu").share_memory_()
                self._notes = torch.zeros(2, 1 + _ITEMS, _FIELDS, dtype=torch.int64, device="cpu").share_memory_()
        if place != self.place:
            self.place, self._native = place, None

    def held(self) -> list[Any]:
        return generators_in(datasets_in(self.source))

    def digests(self) -> list[int]:
        return [fingerprint(generators.get_state(each)) for each in self.held()]

    def begin_pass(self, seed: int, held_seed: int) -> None:
        assert self._board is not None
        self._board[_SEED], self._board[_HELD_SEED] = seed, held_seed

    def leave_ranks_alone(self) -> None:
        assert self._board is not None
        self._board[_BY_RANK] = 0

    def _where(self) -> Place:
        if self.place is None:
            return Place(dist.get_rank(), dist.get_world_size()) if is_initialized() else Place()
        if self._board is None or self._board[_BY_RANK]:
            return self.place
        return Place(batch_size=self.place.batch_size)

    def stream(self) -> Any:
        """What is iterated: the source, or its own split over ranks."""
        if self._native is None or self.place is None:
            place = self._where()
            self._native = split_over_ranks(self.source, place.rank, place.replicas)
            if self._native is not None and self._epoch is not None:
                _tell(self._native, self._epoch)
        return self.source if self._native is None else self._native

    @property
    def strides(self) -> bool:
        """Whether we deal out the items, so that their order can be put together again."""
        own_way = self.stream() is not self.source or has_shard_method(self.source) or self._native is not None
        return not own_way and self._where() == self.place

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if self._board is not None and get_worker_info() is None:
            self._board[_EPOCH] = epoch
        _tell(self.source, epoch)
        if self._native is not None and self._native is not self.source:
            _tell(self._native, epoch)

    def length(self) -> int:
        place, stream = self._where(), self.stream()
        if self._native is None and has_shard_method(stream):
            own = length_of(stream.shard(num_shards=place.replicas, index=place.rank))
            if own is not None:
                return own
        if place.exact and place.replicas > 1 and self._native is not None and is_one_pass_over_files(stream):
            raise TypeError("A rank's share of a stream that is split by files has no known length.")
        total = len(self.source)
        size = place.batch_size if place.blocks else 1
        rounds, rest = divmod(total, size * place.replicas)
        return rounds * size + min(max(rest - place.rank * size, 0), size)

    def items(self) -> Iterator[Any]:
        info, place = get_worker_info(), self._where()
        if info is not None and self._board is not None and self._board[_EPOCH] not in (-1, self._epoch or 0):
            self.set_epoch(int(self._board[_EPOCH]))
        worker, workers = (info.id, info.num_workers) if info and not self.split_by_init else (0, 1)
        stream = self.stream()
        loaded, self._loaded = self._loaded, None
        if self._native is not None or (self._board is None and place.replicas * workers == 1):
            return iter(stream)
        seed, held_seed = self._seeds(info, place)
        scope = IsolatedRng(seed)
        reading = self._latest = _Reading(scope, loaded["count"], loaded["spent"]) if loaded else _Reading(scope)
        if loaded and loaded["random"]:
            scope.continue_from(RngState(*loaded["random"]))
        elif not loaded:
            for number, held in enumerate(self.held()):
                generators.reseed(held, mix(held_seed, *(self.ties[number] if number < len(self.ties) else [number])))
        if has_shard_method(stream):
            part = stream.shard(num_shards=place.replicas * workers, index=worker * place.replicas + place.rank)
            return _read(part, reading, Place(), 0, 1, WatchedInfo(info, id=0, num_workers=1, seed=seed), None)
        notes = self._notes[info.id if info else 0] if self._notes is not None and (not info or info.id < 2) else None
        if loaded and notes is not None:  # ranks go on at different items, so they repeat their earlier verdict
            _note(notes, 0, None if loaded["by_rank"] else self.place and self.place.rank, False)
            notes = None
        return _read(stream, reading, place, worker, workers, WatchedInfo(info, seed=seed + worker), notes)

    def _seeds(self, info: Any, place: Place) -> tuple[int, int]:
        if self._board is not None:
            return int(self._board[_SEED]), int(self._board[_HELD_SEED])
        seed = mix(self._epoch or 0) if place.replicas > 1 else mix(info.seed - info.id)  # outside our Trainer
        return seed, seed

    def sighting(self, worker: int = 0) -> Sighting:
        if self._notes is None:
            return []
        return self._notes[worker, 1 : 1 + int(self._notes[worker, 0, 0])].tolist()

    def workers_disagree(self) -> bool:
        """Whether two workers read the same although the source seems to split, or the reverse."""
        first, second = self.sighting(0), self.sighting(1)
        if self._notes is None or min(len(first), len(second)) < 2:
            return False
        return compare([first, second]) == ("same" if self._notes[0, 0, 1] else "different")

    def state_dict(self) -> dict[str, Any]:
        reading = self._latest
        random = reading.scope and reading.scope.state and list(reading.scope.state)
        own = {"count": reading.count, "spent": reading.spent, "random": random, "by_rank": self._where() == self.place}
        return self._loaded or {"source": self.stream().state_dict(), **own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stream().load_state_dict(state["source"])
        self._loaded = state

    def __getstate__(self) -> dict[str, Any]:
        unbound = self.place is None and is_initialized()  # a spawned worker cannot ask for its rank
        return {**vars(self), "place": self._where() if unbound else self.place}


def _read(
    stream: Any,
    reading: _Reading,
    place: Place,
    worker: int,
    workers: int,
    info: WatchedInfo,
    notes: torch.Tensor | None,
) -> Iterator[Any]:
    assert reading.scope is not None
    source, seen, ended = _watched(stream, info, workers), 0, reading.spent
    while not ended:
        kept: list[Any] = []
        with rng_lock, reading.scope, info.shown():
            for item in source:
                if notes is not None and seen < _ITEMS:
                    _note(notes, seen, item, info.counted or (workers == 1 and get_worker_info() is not None))
                seen += 1
                own, among = (0, 1) if info.counted else (worker, workers)
                if _owner(reading.count, place, among) == (place.rank, own):
                    kept.append(item)
                reading.count += 1
                if kept and (reading.count > 1 or place.replicas == 1 or (place.blocks and place.batch_size > 1)):
                    break
                if kept:  # ranks need two items to compare. The stream may refill this one for the next.
                    kept = [copy.deepcopy(item)]
            else:
                ended = reading.spent = True
        yield from kept
    reading.spent = get_worker_info() is not None  # other workers may go on, and a restored worker is read again


def _watched(stream: Any, info: WatchedInfo, workers: int) -> Iterator[Any]:
    """While an item is out, ``info.counted`` says whether it comes from code that splits itself over workers."""
    if getattr(type(stream), "__iter__", None) is ChainDataset.__iter__:
        for member in stream.datasets:
            info.counted = False
            yield from _watched(member, info, workers)
        return
    split = None
    for item in stream:
        if split is False and info.counted and workers > 1:
            warnings.warn(
                f"`{type(stream).__name__}` begins to split itself over workers after its first items, and is taken to"
                " do so from there on. If only a part of it does, wrap each of its parts in `shard(...)` instead.",
                stacklevel=1,
            )
        split = info.counted
        yield item


def _tell(stream: Any, epoch: int) -> None:
    for part in filter(follows_epochs, datasets_in(stream)):
        part.set_epoch(epoch)


def _owner(position: int, place: Place, workers: int) -> tuple[int, int]:
    """Workers take whole batches in turn, so a rank's batches do not depend on their number."""
    if place.blocks:
        batch, rank = divmod(position // place.batch_size, place.replicas)
        return rank, batch % workers
    own, rank = divmod(position, place.replicas)
    return rank, own // place.batch_size % workers


def _note(notes: torch.Tensor, number: int, item: Any, splits_itself: bool) -> None:
    fields = leaves(item)
    digests = [*map(fingerprint, islice(fields, _FIELDS - 1)), fingerprint(list(fields))]
    notes[1 + number] = torch.tensor(digests + [0] * (_FIELDS - len(digests)))
    notes[0, 0], notes[0, 1] = number + 1, int(splits_itself)


def compare(sightings: list[Sighting]) -> Literal["same", "partly", "different"]:
    """ "partly" means that some field runs alike for all readers, as ids would beside unseeded augmentation."""
    count = min(map(len, sightings))
    fields = [[tuple(item[field] for item in seen[:count]) for seen in sightings] for field in range(_FIELDS)]
    alike = [field[0] for field in fields if len(set(field)) == 1]
    if len(alike) == _FIELDS:
        return "same"
    return "partly" if any(len(set(values)) > 1 for values in alike) else "different"
