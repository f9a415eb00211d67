"""`setup_dataloaders`: the same pipeline for a hand-written Fabric loop."""

import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lightning_data.checkpoint import envelope, version_1
from lightning_data.checkpoint.format import FabricRecord
from lightning_data.checkpoint.loaders import StoredLoader, record_of
from lightning_data.connector.checks import check_iterable
from lightning_data.connector.prepare import prepare_dataloader
from lightning_data.iteration.combined import CombinedIterator
from lightning_data.iteration.modes import MinSize
from lightning_data.iteration.opener import Opener
from lightning_data.loaders.context import Context
from lightning_data.loaders.epoch_calls import EpochCalls
from lightning_data.loaders.indexed.loader import IndexedLoader
from lightning_data.loaders.position import Position
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.loaders.streams.sharding import splitters_of
from lightning_data.objects.containers import around_frozen
from lightning_data.randomness import generators
from lightning_data.randomness.run_seeds import RunSeeds
from lightning_data.ranks.base import Ranks
from lightning_data.ranks.connect import connect, data_parallel_place

_PATIENCE = 15.0  # seconds that rank 0 waits for the other ranks' states


@dataclass
class _Setup:
    """What the calls for one Fabric have in common."""

    ranks: Ranks | None = None
    loaders: Counter[str] = field(default_factory=Counter)  # by kind, since one rank may set up some by itself
    epoch_calls: EpochCalls = field(default_factory=lambda: EpochCalls(hand_written=True))


_setups: "weakref.WeakKeyDictionary[Any, _Setup]" = weakref.WeakKeyDictionary()


def setup_dataloaders(
    fabric: Any, *loaders: Any, use_distributed_sampler: bool = True, move_to_device: bool = True
) -> Any:
    """Replaces ``fabric.setup_dataloaders``: returns one loader, or a list if given several.

    Each iteration is one epoch. The results have ``state_dict`` and ``load_state_dict``, so they can go into the
    state for ``fabric.save`` and ``fabric.load``.

    Args:
        fabric: A ``Fabric`` that has been launched.
        loaders: DataLoaders, or other iterables of batches.
        use_distributed_sampler: Split them over the ranks. Every rank must then make this call.
        move_to_device: Move each batch to the rank's device.

    Example:
        >>> loader = setup_dataloaders(fabric, DataLoader(dataset, 32, shuffle=True))
    """
    if not hasattr(fabric, "strategy") or not loaders:
        raise TypeError("Call `setup_dataloaders(fabric, loader, ...)`, with your `Fabric` and at least one loader.")
    fabric._validate_launched()  # Fabric has no public way to tell
    if any(isinstance(loader, FabricLoader) for loader in loaders):
        raise ValueError("This loader has been through `setup_dataloaders` already. Pass each loader once.")
    setup, strategy = _setups.setdefault(fabric, _Setup()), fabric.strategy
    if use_distributed_sampler and setup.ranks is None:
        setup.ranks = connect(strategy)
    ranks = setup.ranks if use_distributed_sampler and setup.ranks else Ranks()
    rank, replicas = data_parallel_place(strategy, distributed=False)
    own = torch.initial_seed()
    seeds = RunSeeds(ranks.broadcast(own) if use_distributed_sampler else 0, own)  # `shard` needs one on all ranks
    base = Context("train", "", ranks, rank, replicas, use_distributed_sampler, seeds=seeds)
    prepared: list[PreparedLoader] = []
    for loader in loaders:
        kind = "train" if use_distributed_sampler else "sharded" if splitters_of(loader) else "own"
        name, salt = f"loader {setup.loaders.total()}", f"{kind}/{setup.loaders[kind]}"
        setup.loaders[kind] += 1
        context = replace(base, name=name, salt=salt, stats=replace(base.stats), epoch_calls=setup.epoch_calls)
        check_iterable(loader, context, "passed to `setup_dataloaders`")
        prepared.append(
            _with_agreed_generators(prepare_dataloader(loader, context, strategy.process_dataloader, prepared))
        )
    results = [FabricLoader(each, fabric, move_to_device and fabric.device.type != "xla") for each in prepared]
    return results[0] if len(results) == 1 else results


def _with_agreed_generators(loader: PreparedLoader) -> PreparedLoader:
    """One rank may iterate by itself, so the ranks take over rank 0's generators now, rather than in each epoch."""
    seeds = loader.seeds
    for ranks, held in (
        (seeds.ranks, [seeds.generator] * (seeds.generator is not None)),
        (seeds.held_ranks, seeds.held),
    ):
        for generator, state in zip(held, ranks.broadcast(list(map(generators.encode, held))), strict=False):
            generators.set_state(generator, state)
    return loader.with_seeds(replace(seeds, ranks=Ranks(), held_ranks=Ranks()))


@dataclass
class _Pass:
    """The iteration that is under way."""

    position: Position
    generators: dict[str, Any]  # as they were when it began
    batches: int = 0
    finished: bool = False


class FabricLoader:
    """Other attributes are those of this rank's copy of the loader."""

    def __init__(self, loader: PreparedLoader, fabric: Any, move: bool) -> None:
        self._prepared, self._fabric, self._move = loader, fabric, move
        self._epoch = 0  # of the pass under way, or else of the next
        self._start = Position()
        self._pass: _Pass | None = None
        self._loaded: FabricRecord | None = None
        weakref.finalize(self, loader.release).atexit = False

    @property
    def device(self) -> torch.device | None:
        return self._fabric.device if self._move else None

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next iteration's epoch. Without it, iterations count up from 0."""
        self._epoch, self._pass = epoch, None

    def __len__(self) -> int:
        length = self._prepared.cycle_to or self._prepared.length()
        if length is None or length == float("inf"):
            raise TypeError(f"{self._prepared.name} has no length.")
        return int(length)

    def __getattr__(self, name: str) -> Any:
        if name == "_prepared":
            raise AttributeError(name)
        return getattr(self._prepared.loader, name)

    def __iter__(self) -> Iterator[Any]:
        loader, stats = self._prepared, self._prepared.context.stats
        self._epoch += self._pass is not None  # the last iteration was left early
        # Ranks end together only when training, and only if they can differ: one rank may evaluate by itself.
        dealt = isinstance(loader, IndexedLoader) and loader.order.dealt and loader.predictable
        ranks = loader.context.ranks if torch.is_grad_enabled() and not dealt else Ranks()
        dropped, current = stats.dropped, self._begin()
        if not current.finished:
            steps = CombinedIterator([loader], [current.position], MinSize(), Opener(ranks), number=current.batches)
            try:
                for step in steps:
                    current.position, current.batches, current.finished = step.positions[0], steps.number, step.last
                    yield around_frozen(self._fabric.to_device, step.data[0]) if self._move else step.data[0]
            finally:
                (self._start,) = steps.close()
        if self._pass is current:
            self._epoch, self._pass = self._epoch + 1, None
        if ranks.size > 1 and stats.dropped > dropped and not getattr(loader.loader, "drop_last", False):
            loader.context.warn(
                "dropped",
                f"Rank {ranks.rank} left at least {stats.dropped - dropped} samples of {loader.name} unread, to end the"
                " epoch with the other ranks. To read everything, as in evaluation, iterate under `torch.no_grad()`.",
                everywhere=True,
            )

    def _begin(self) -> _Pass:
        loader, epoch, loaded, self._loaded = self._prepared, self._epoch, self._loaded, None
        stored = None if loaded is None else self._stored(loaded)
        goes_on = loaded is not None and loaded["epoch"] == epoch and loaded["batch"] > 0
        if loaded is not None and stored is not None:
            stored.catch_up(loader)
            self._restore_generators(loaded, at_start=goes_on and not loaded["finished"])
            if not stored.inside_epoch:
                self._start = stored.position(loader)
            if goes_on and loaded["finished"]:
                self._pass = _Pass(self._start, {}, loaded["batch"], finished=True)
                return self._pass
        self._pass = _Pass(self._start.in_epoch(epoch), generators.encode_all(loader.generators()))
        loader.set_epoch(epoch)
        if loaded is not None and stored is not None and goes_on:
            self._pass.position, self._pass.batches = stored.position(loader), loaded["batch"]
        self._pass.position = loader.seed_epoch(self._pass.position)
        if loaded is not None and goes_on:
            self._restore_generators(loaded, at_start=False)
        return self._pass

    def _stored(self, state: FabricRecord) -> StoredLoader:
        own = next(iter(state["loaders"][self._fabric.global_rank :]), None)
        record = own or next(filter(None, state["loaders"]))
        return StoredLoader(record, state["epoch"] + state["finished"], borrowed=own is None)

    def _restore_generators(self, state: FabricRecord, at_start: bool) -> None:
        stored = state["epoch_generators" if at_start else "generators"]
        own = next(iter(stored[self._fabric.global_rank :]), None) or next(filter(None, stored), {})
        generators.restore_all(self._prepared.generators(), own)

    def state_dict(self) -> dict[str, Any]:
        """For a stream, rank 0's holds every rank's position, provided that all call this together."""
        if self._loaded is not None:
            return envelope.seal(self._loaded)
        loader, epoch = self._prepared, self._epoch
        current = self._pass or _Pass(self._start.in_epoch(epoch), {})
        record = record_of(loader, current.position.in_epoch(epoch + 1) if current.finished else current.position)
        own = record, generators.encode_all(loader.generators()), current.generators
        key = f"{loader.context.salt}/{epoch}/{current.batches}"
        ranks = [own] if record["is_global"] else loader.context.ranks.collect(key, own, _PATIENCE)
        loaders, now, at_start = map(list, zip(*(each or (None, None, None) for each in ranks), strict=True))
        return envelope.seal(
            FabricRecord(
                epoch=epoch,
                batch=current.batches,
                finished=current.finished,
                loaders=loaders,
                generators=now,
                epoch_generators=at_start,
            )
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next iteration yields what was left of the epoch in which the state was taken."""
        stored: Any = envelope.unseal(state, "To start afresh, leave the loader out of the state that you load.")
        loaded = self._loaded = version_1.fabric_record(stored) if stored["version"] == 1 else stored
        own = self._stored(loaded)
        self._prepared = own.seeded(self._prepared)
        own.hand_on_mix(self._prepared, own.epoch)
        self._epoch, self._pass = loaded["epoch"], None
