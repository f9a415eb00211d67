"""Reads a whole stream and keeps one rank's and one worker's items.

Every reader advances the stream under the same private random state, so a stream that shuffles is split correctly.
"""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.utils.data import ChainDataset, get_worker_info
from torch.utils.data._utils import worker as torch_worker  # the only way to change what `get_worker_info` returns

from lightning_data.loaders.streams.item_notes import ITEMS, ItemNotes
from lightning_data.randomness.global_rng import IsolatedRng, rng_lock

# The longer of these gaps lies between windows of noted items. Early in a pass, the windows come more often.
_STEPS_BETWEEN_NOTES, _ITEMS_BETWEEN_NOTES = 32, 1024


@dataclass(frozen=True)
class ShardSpec:
    """Says which rank reads a sharded stream, and how the items are dealt out."""

    rank: int = 0
    replicas: int = 1
    batch_size: int = 1
    whole_batches: bool = False  # ranks take whole batches in turn, instead of every n-th item
    exact: bool = False  # every item must come, so a length that is a guess is worse than none
    feeds_loader: bool = False  # the loader batches these very items, so a batch of them may be read in one go
    continues: bool = False  # the next pass may go on from here, so all ranks must stop at the same item

    def owner(self, position: int, workers: int) -> tuple[int, int]:
        """Returns an item's rank and worker. Workers take whole batches in turn, so their number changes no batch."""
        if self.whole_batches:
            batch, rank = divmod(position // self.batch_size, self.replicas)
            return rank, batch % workers
        own, rank = divmod(position, self.replicas)
        return rank, own // self.batch_size % workers


class WatchedInfo:
    """Stands in for torch's worker info, and notices a read of ``num_workers``, by which code splits over workers."""

    def __init__(self, info: Any, **changes: Any) -> None:
        self._info, self._changes, self.read_num_workers = info, changes, False

    def __getattr__(self, name: str) -> Any:
        if name == "num_workers":
            self.read_num_workers = True
        return self._changes[name] if name in self._changes else getattr(self._info, name)

    @contextmanager
    def shown(self) -> Iterator[None]:
        before = torch_worker._worker_info
        vars(torch_worker)["_worker_info"] = None if self._info is None else self
        try:
            yield
        finally:
            torch_worker._worker_info = before


@dataclass
class Striding:
    """Holds the counts of one iteration. They are not the splitter's, as a stream may be in two loaders at once."""

    scope: IsolatedRng
    place: ShardSpec
    worker: int = 0
    workers: int = 1
    narrowed: bool = False  # a `worker_init_fn` has left only this worker's items in the stream
    count: int = 0  # items read, less those consumed before a resume with other ranks, workers or batches
    spent: bool = False  # the source has ended, and may have rewound itself, but the pass has not

    def items(
        self, stream: Any, info: WatchedInfo, notes: ItemNotes | None = None, noted_worker: int = 0
    ) -> Iterator[Any]:
        """Yields this reader's items, and writes digests of some to the window of ``noted_worker`` in ``notes``."""
        source = _watched(stream, info, self.workers)
        if notes is not None:
            source = self._noted(source, info, notes, noted_worker)
        ended = self.spent
        while not ended:
            with rng_lock, self.scope, info.shown():
                kept, ended = self._next_items(source, info)
            self.spent = ended
            yield from kept
        self.spent = get_worker_info() is not None  # other workers may go on, and a restored worker is read again

    def _next_items(self, source: Iterator[Any], info: WatchedInfo) -> tuple[list[Any], bool]:
        place, kept = self.place, list[Any]()
        wanted, alone = place.batch_size if place.feeds_loader else 1, place.replicas * self.workers == 1
        for item in source:
            position = self.count
            self.count += 1
            own, among = (0, 1) if info.read_num_workers else (self.worker, self.workers)
            if position >= 0 and (alone or place.owner(position, among) == (place.rank, own)):
                kept.append(item)
                if len(kept) == wanted == 1 and not self._may_stop(position):
                    kept = [copy.deepcopy(item)]  # the stream may refill it
            if len(kept) >= wanted and self._may_stop(position):
                return kept, False
        return kept, True

    def _may_stop(self, position: int) -> bool:
        place = self.place
        if place.continues and not place.whole_batches:
            return (position + 1) % place.replicas == 0
        return position > 0 or place.replicas == 1  # ranks need two items to compare

    def _noted(self, source: Iterator[Any], info: WatchedInfo, notes: ItemNotes, worker: int) -> Iterator[Any]:
        gap = max(_STEPS_BETWEEN_NOTES * self.place.replicas * self.place.batch_size, _ITEMS_BETWEEN_NOTES)
        window = start = 0
        for seen, item in enumerate(source):
            if seen >= start:
                notes.note(worker, window, start, seen - start, item, info.read_num_workers or self.narrowed)
                if seen - start == ITEMS - 1:
                    if worker or self.place.replicas == 1:
                        yield item
                        break
                    window, start = window + 1, start + max(min(start // 2, gap), ITEMS)
            yield item
        else:
            return
        yield from source


def _watched(stream: Any, info: WatchedInfo, workers: int) -> Iterator[Any]:
    """Yields the items, while ``info.read_num_workers`` says if each comes from code that splits over workers."""
    if getattr(type(stream), "__iter__", None) is ChainDataset.__iter__:
        for member in stream.datasets:
            info.read_num_workers = False
            yield from _watched(member, info, workers)
        return
    split = None
    for item in stream:
        if split is False and info.read_num_workers and workers > 1:
            warnings.warn(
                f"`{type(stream).__name__}` begins to split itself over workers after its first items, and is taken to"
                " do so from there on. If only a part of it does, wrap each of its parts in `shard(...)` instead.",
                stacklevel=1,
            )
        split = info.read_num_workers
        yield item
