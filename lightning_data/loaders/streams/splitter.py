"""Chooses how one sharded stream is split, and carries a pass's seeds to all its readers."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from lightning_data.loaders.streams import hugging_face, webdataset
from lightning_data.loaders.streams.item_notes import ItemNotes
from lightning_data.loaders.streams.shared_rows import SharedRow, shared_rows
from lightning_data.loaders.streams.striding import ShardSpec, Striding, WatchedInfo
from lightning_data.objects.parts import datasets_in, follows_epochs, generators_in, has_state, length_of
from lightning_data.order.keys import derive_seed
from lightning_data.randomness import generators
from lightning_data.randomness.global_rng import IsolatedRng, RngState, SeededRng
from lightning_data.ranks.distributed import is_initialized

_EPOCH, _EPOCH_SEED, _SEED, _SKIP, _BY_RANK, _HELD_SEEDS = range(6)  # indices in the shared tensor


class Splitter:
    def __init__(self, source: Any) -> None:
        self.source = source
        self.place: ShardSpec | None = None
        self.split_by_init = False  # a `worker_init_fn` has narrowed the source to its worker
        self.spare = False  # its source has the weight 0 in a mix
        self.writes = 0  # how often an attribute was set through the wrapper
        self.notes: ItemNotes | None = None
        self.held: Sequence[Any] = ()  # the generators in the source that are seeded alike for all readers
        self._epoch: int | None = None
        self._native: Any = None  # this rank's part, if the source's library splits it
        self._row: SharedRow | None = None  # in shared memory, so that it reaches persistent workers
        self._latest: Striding | None = None  # the latest iteration, whose counts go into the state
        self._part: Any = None  # what that iteration reads, if the source's own `shard` has made it
        self.loaded: dict[str, Any] | None = None  # the state from which the next iteration goes on

    @staticmethod
    def bind_all(splitters: Sequence["Splitter"], place: ShardSpec) -> None:
        """Tells a loader's splitters their place, and gives shared memory to those that have none."""
        if new := [each for each in splitters if each._row is None]:
            width = _HELD_SEEDS + max(len(generators_in(each.source)) for each in new)
            rows = zip(new, shared_rows(len(new), [width]), shared_rows(len(new), ItemNotes.SHAPE), strict=True)
            for splitter, row, notes in rows:
                splitter._row, splitter.notes = row, ItemNotes(notes)
                row.tensor[_EPOCH], row.tensor[_BY_RANK] = -1, 1
        for splitter in splitters:
            if place != splitter.place:
                splitter.place, splitter._native = place, None

    @property
    def _shared(self) -> torch.Tensor | None:
        return None if self._row is None else self._row.tensor

    def begin_pass(self, seed: int, held: Sequence[Any], held_seeds: Sequence[int], skip: int = 0) -> None:
        """Publishes a pass's seeds to all readers. The first ``skip`` items go to none of them."""
        assert self._shared is not None and self.notes is not None
        shared = self._shared.numpy()
        self.held = held[: len(shared) - _HELD_SEEDS]
        shared[_SEED], shared[_SKIP] = seed, skip
        shared[_HELD_SEEDS : _HELD_SEEDS + len(self.held)] = held_seeds[: len(self.held)]
        self.notes.forget_later()

    def split_again(self) -> None:
        """Forgets the library's split, which may be a copy of a source that has changed since."""
        self._native = None

    def leave_ranks_alone(self) -> None:
        assert self._shared is not None
        self._shared[_BY_RANK] = 0

    def _spec(self) -> ShardSpec:
        if self.place is None:
            return ShardSpec(dist.get_rank(), dist.get_world_size()) if is_initialized() else ShardSpec()
        if self._shared is None or self._shared[_BY_RANK]:
            return self.place
        return replace(self.place, rank=0, replicas=1, whole_batches=False, exact=False)

    def stream(self) -> Any:
        """Returns what is iterated: the source, or its library's split of it over ranks."""
        if self._native is None or self.place is None:
            place = self._spec()
            if hugging_face.is_stream(self.source):
                self._native = hugging_face.split(self.source, place.rank, place.replicas)
            else:
                self._native = webdataset.split(self.source, place.rank, place.replicas, self.pass_seed)
            if self._native is not None and self._native is not self.source and self._epoch is not None:
                _call_set_epoch(self._native, self._epoch)
        return self.source if self._native is None else self._native

    @property
    def is_native(self) -> bool:
        """Whether the stream's library splits it."""
        self.stream()
        return self._native is not None

    @property
    def deals_items(self) -> bool:
        """Whether we deal out the items, so that their order can be put together again."""
        return not self.is_native and not _has_shard_method(self.source) and self._spec() == self.place

    @property
    def workers_take_turns(self) -> bool:
        """Whether each worker has been seen to read all of its rank's stream, of which it keeps some batches."""
        return self.notes is not None and len(self.notes.first()) > 1 and not self.notes.splits_itself

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if self._shared is not None and get_worker_info() is None:
            self._shared[_EPOCH] = epoch
        _call_set_epoch(self.source, epoch)
        if self._native is not None and self._native is not self.source:
            _call_set_epoch(self._native, epoch)

    def seed_set_epoch(self, seed: int) -> None:
        """Publishes the seed under which persistent workers call the source's ``set_epoch``."""
        assert self._shared is not None
        self._shared[_EPOCH_SEED] = seed

    def length(self) -> int:
        place, stream = self._spec(), self.stream()
        if self._native is None and _has_shard_method(stream):
            own = length_of(stream.shard(num_shards=place.replicas, index=place.rank))
            if own is not None:
                return own
        if place.exact and place.replicas > 1 and self._native is not None and webdataset.is_one_pass(stream):
            raise TypeError("A rank's share of a stream that is split by files has no known length.")
        total = len(self.source)
        size = place.batch_size if place.whole_batches else 1
        rounds, rest = divmod(total, size * place.replicas)
        return rounds * size + min(max(rest - place.rank * size, 0), size)

    def pass_seed(self) -> int:
        if self._shared is not None:
            return int(self._shared[_SEED])
        info = get_worker_info()  # no loader has been prepared, so there is no shared seed
        return (
            derive_seed(info.seed - info.id) if info and self._spec().replicas == 1 else derive_seed(self._epoch or 0)
        )

    def items(self) -> Iterator[Any]:
        """Returns an iterator over this rank's and worker's items."""
        info, place, shared = get_worker_info(), self._spec(), self._shared
        if info is not None and shared is not None and shared[_EPOCH] not in (-1, self._epoch or 0):
            with SeededRng(int(shared[_EPOCH_SEED])):
                self.set_epoch(int(shared[_EPOCH]))
        worker, workers = (info.id, info.num_workers) if info and not self.split_by_init else (0, 1)
        stream, seed = self.stream(), self.pass_seed()
        loaded, self.loaded, self._part = self.loaded, None, None
        if self._native is not None or (shared is None and place.replicas * workers == 1):
            return iter(stream)
        striding = self._latest = Striding(IsolatedRng(seed), place, worker, workers, self.split_by_init)
        if loaded and loaded["random"]:
            striding.count, striding.spent = loaded["count"], loaded["spent"]
            striding.scope.continue_from(RngState(*loaded["random"]))
        else:
            loaded, striding.count = None, 0 if shared is None else -int(shared[_SKIP])
            self._seed_held(seed)
        if _has_shard_method(stream):
            part = stream.shard(num_shards=place.replicas * workers, index=worker * place.replicas + place.rank)
            if part is not stream and has_state(stream) and has_state(part):
                self._part = part
                if loaded and loaded.get("part") is not None:  # checkpoint format 2 has none
                    part.load_state_dict(loaded["part"])
            striding.place, striding.worker, striding.workers = ShardSpec(), 0, 1
            return striding.items(part, WatchedInfo(info, id=0, num_workers=1, seed=seed))
        noted_worker = info.id if info else 0
        notes = self.notes if noted_worker < 2 else None
        if loaded and notes is not None:  # ranks go on at different items, so they repeat their earlier verdict
            notes.note(noted_worker, 0, 0, 0, None if loaded["by_rank"] else self.place and self.place.rank, False)
            if loaded["by_rank"]:
                notes.forget_first()  # another rank may be reading from the start, and has real items to compare
            notes = None
        return striding.items(stream, WatchedInfo(info, seed=seed + worker), notes, noted_worker)

    def _seed_held(self, seed: int) -> None:
        if self._shared is None:
            for number, held in enumerate(generators_in(self.source).values()):
                generators.reseed(held, derive_seed(seed, number))
        else:
            for held, own in zip(self.held, self._shared[_HELD_SEEDS:].tolist(), strict=False):
                generators.reseed(held, own)

    def state_dict(self) -> dict[str, Any]:
        if self.loaded:
            return self.loaded
        latest = self._latest or Striding(IsolatedRng(0), ShardSpec())
        random = latest.scope.state and list(latest.scope.state)
        own = {"count": latest.count, "spent": latest.spent, "random": random, "by_rank": self._spec() == self.place}
        part = None if self._part is None else self._part.state_dict()
        return {"source": self._source_state(), "part": part, **own}

    def _source_state(self) -> Any:
        try:
            return self.stream().state_dict()
        except Exception:
            if self._part is None:
                raise
            return None  # only its parts are read, and some streams have no state before that

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["source"] is not None:
            self.stream().load_state_dict(state["source"])
        self.loaded = state

    def forget_load(self) -> None:
        """Makes the next iteration begin a new pass, with its own counts, seed and part."""
        self.loaded = self._part = None

    def __getstate__(self) -> dict[str, Any]:
        unbound = self.place is None and is_initialized()  # a spawned worker cannot ask for its rank
        # An iteration stays behind. Its random state is a tensor, for which torch would open a descriptor.
        return {**vars(self), "place": self._spec() if unbound else self.place, "_latest": None, "_part": None}


def _has_shard_method(stream: object) -> bool:
    method = getattr(stream, "shard", None)
    return inspect.ismethod(method) and {"num_shards", "index"} <= inspect.signature(method).parameters.keys()


def _call_set_epoch(stream: Any, epoch: int) -> None:
    for part in filter(follows_epochs, datasets_in(stream)):
        part.set_epoch(epoch)
