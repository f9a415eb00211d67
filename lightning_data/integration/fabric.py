"""`setup_dataloaders`: the same pipeline for a hand-written Fabric loop."""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_data.connector import state as envelope
from lightning_data.connector.checks import check_iterable
from lightning_data.connector.hand_set import HandSet
from lightning_data.connector.prepare import prepare_dataloader
from lightning_data.integration.host import connect, data_parallel_place
from lightning_data.loaders import stored
from lightning_data.loaders.context import Context
from lightning_data.loaders.epoch import Epoch
from lightning_data.loaders.feed import Feed
from lightning_data.loaders.sharding import splitters_of
from lightning_data.objects.containers import around_frozen
from lightning_data.ranks.base import Ranks

_PATIENCE = 15.0  # seconds that rank 0 waits for the other ranks' states


@dataclass
class _Setup:
    """What the calls for one Fabric have in common."""

    ranks: Ranks | None = None
    loaders: Counter[str] = field(default_factory=Counter)  # by kind, since one rank may set up some by itself
    generators: dict[Any, list[Any]] = field(default_factory=dict)
    hand_set: HandSet = field(default_factory=HandSet)


_setups: "weakref.WeakKeyDictionary[Any, _Setup]" = weakref.WeakKeyDictionary()


def setup_dataloaders(
    fabric: Any, *loaders: Any, use_distributed_sampler: bool = True, move_to_device: bool = True
) -> Any:
    """Replaces ``fabric.setup_dataloaders``: returns one loader, or a list if given several.

    Each iteration is one epoch. The results have ``state_dict`` and ``load_state_dict``, so they can go into the
    state for ``fabric.save`` and ``fabric.load``. With ``use_distributed_sampler``, every rank must make this call.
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
    seed = torch.initial_seed()
    shared = ranks.broadcast(seed) if use_distributed_sampler else 0  # `shard` needs one seed on all ranks
    prepared = []
    for loader in loaders:
        kind = "train" if use_distributed_sampler else "sharded" if splitters_of(loader) else "own"
        name, salt = f"loader {setup.loaders.total()}", f"{kind}/{setup.loaders[kind]}"
        setup.loaders[kind] += 1
        context = Context(
            "train",
            name,
            ranks,
            rank,
            replicas,
            use_distributed_sampler,
            salt=salt,
            shared_seed=shared,
            own_seed=seed,
            generators=setup.generators,
        )
        check_iterable(loader, context, "passed to `setup_dataloaders`")
        feed = prepare_dataloader(loader, context, strategy.process_dataloader)
        prepared.append(FabricLoader(feed, fabric, setup.hand_set, move_to_device and fabric.device.type != "xla"))
    return prepared[0] if len(prepared) == 1 else prepared


class FabricLoader:
    """Other attributes are those of this rank's copy of the loader."""

    def __init__(self, feed: Feed, fabric: Any, hand_set: HandSet, move: bool) -> None:
        self._hand_set = hand_set
        hand_set.adopt(feed.original)
        self._feed, self._fabric, self._move = feed, fabric, move
        self._epoch = 0  # of the pass under way, or else of the next
        self._data: Epoch | None = None
        self._loaded: dict[str, Any] | None = None
        weakref.finalize(self, feed.release).atexit = False

    @property
    def device(self) -> torch.device | None:
        return self._fabric.device if self._move else None

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next iteration's epoch. Without it, iterations count up from 0."""
        if self._loaded is not None and self._loaded["epoch"] != epoch:
            self._loaded = {**self._loaded, "loader": None}
        self._epoch, self._data = epoch, None

    def __len__(self) -> int:
        length = self._feed.cycle_to or self._feed.length()
        if length is None or length == float("inf"):
            raise TypeError(f"{self._feed.name} has no length.")
        return int(length)

    def __getattr__(self, name: str) -> Any:
        if name == "_feed":
            raise AttributeError(name)
        return getattr(self._feed.loader, name)

    def __iter__(self) -> Iterator[Any]:
        feed = self._feed
        if self._data is not None:  # the last iteration was left early
            self._epoch += 1
        self._hand_set.look(feed.original)
        feed.set_epoch(self._epoch, spared=self._hand_set.ids)
        self._hand_set.remember(feed.original)
        loaded, self._loaded, number = self._loaded, None, 0
        if loaded is not None and loaded["loader"] is not None:
            stored.restore_position(feed, loaded["loader"])
            number = loaded["batch"]
        # Ranks end together only when training, and only if they can differ: one rank may evaluate by itself.
        together = torch.is_grad_enabled() and not (feed.dealt and feed.predictable)
        ranks, length = feed.context.ranks if together else Ranks(), feed.length()
        shortest = -ranks.all_reduce_max([1 if length is None else -length])[0]
        feed.checked |= not together
        self._data = data = Epoch([feed], "min_size", ranks, [None if shortest < 0 else shortest], number=number)
        dropped = feed.tally.dropped
        with closing(data):
            while data.more():
                batch = data.take().batches[0]
                yield around_frozen(self._fabric.to_device, batch) if self._move else batch
        self._hand_set.remember(feed.original)  # a sampler may count its passes itself
        if self._data is data:
            self._epoch, self._data = self._epoch + 1, None
        if together and feed.tally.dropped > dropped and not getattr(feed.loader, "drop_last", False):
            feed.context.warn(
                "dropped",
                f"Rank {ranks.rank} left at least {feed.tally.dropped - dropped} samples of {feed.name} unread, to end"
                " the epoch with the other ranks. To read everything, as in evaluation, iterate under"
                " `torch.no_grad()`.",
                everywhere=True,
            )

    def state_dict(self) -> dict[str, Any]:
        """For a stream, rank 0's holds every rank's position, provided that all call this together."""
        if self._loaded is not None:
            return envelope.seal(self._loaded["state"])
        feed, data = self._feed, self._data
        position, batch = (feed.start, 0) if data is None else (data.positions[0], data.number)
        record = stored.store(feed, position, self._epoch)
        records: list[Any] = [record]
        if not record["global"]:
            records = feed.context.ranks.collect(f"{feed.context.salt}/{self._epoch}/{batch}", record, _PATIENCE)
        return envelope.seal({"epoch": self._epoch, "batch": batch, "loaders": records})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next iteration yields what was left of the epoch in which the state was taken."""
        state = envelope.unseal(state, "To start afresh, leave the loader out of the state that you load.")
        records, feed = state["loaders"], self._feed
        rank = self._fabric.global_rank
        record = records[rank] if rank < len(records) else None
        record = record or stored.for_another_rank(next(filter(None, records)))
        self._hand_set.look(feed.original)
        stored.restore_seeds(feed, record)
        self._hand_set.remember(feed.original)
        self._epoch, self._data = state["epoch"], None
        self._loaded = {"state": state, "epoch": state["epoch"], "batch": state["batch"], "loader": record}
