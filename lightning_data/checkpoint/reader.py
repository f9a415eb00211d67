"""A checkpoint's record, as one rank of a resumed run reads it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from lightning_data.checkpoint.format import RankRecord, ResumePhase, RunRecord
from lightning_data.checkpoint.loaders import StoredLoader, shape, span
from lightning_data.checkpoint.random_state import RandomState
from lightning_data.iteration.group import LoaderGroup
from lightning_data.loaders.context import Stage
from lightning_data.loaders.indexed.loader import IndexedLoader
from lightning_data.loaders.position import RESUME_CURE, Position
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.loaders.streams.loader import StreamLoader
from lightning_data.randomness.generators import restore_all
from lightning_data.randomness.run_seeds import RunSeeds
from lightning_data.ranks.base import Ranks

_STAGES: tuple[Stage, ...] = ("train", "val")


class CheckpointReader:
    """With ``next_epoch``, what is left of the checkpoint's epoch is skipped, and so are the loaders' positions."""

    def __init__(self, record: RunRecord, ranks: Ranks, device: torch.device, next_epoch: bool) -> None:
        self.record, self._ranks, self._device, self._next_epoch = record, ranks, device, next_epoch
        self.phase, self.epoch = ResumePhase(record["next"]), record["epoch"]
        self.skips = self.phase.inside_epoch and not record["finished"] and next_epoch
        self.finished = record["finished"] or self.skips
        self._own = record["ranks"][ranks.rank] if ranks.rank < len(record["ranks"]) else None
        self.rank: RankRecord = self._own or next(filter(None, record["ranks"]))
        self._stored: list[StoredLoader | None] = []

    def seeds(self, fresh: Mapping[Stage, RunSeeds]) -> dict[Stage, RunSeeds]:
        """A rank without a record keeps its ``fresh`` seed, unless all ranks had one seed."""
        found = {}
        for stage in _STAGES:
            if (shared := self.record["seeds"].get(stage)) is not None:
                own = self.rank["seeds"][stage]
                own = own if self._own or own == shared else fresh[stage].own
                found[stage] = RunSeeds(shared, own, self.record["seeds_version"])
        return found

    def random(self, when: str = "random") -> RandomState | None:
        """``when`` may also be "epoch_random" or "build_random"."""
        stored = dict(self._own or {}).get(when)
        return RandomState.decode(stored, self._device) if isinstance(stored, dict) else None

    def restore_generators(self, groups: Mapping[str, LoaderGroup], kept: Mapping[str, Any], at_start: bool) -> None:
        """Of a stage in ``kept``, whose loaders are new, only those with the ids given there."""
        stored = self.rank["epoch_generators" if at_start and self.phase.inside_epoch else "generators"]
        for stage, group in groups.items():
            own = {path: each for path, each in group.generators().items() if id(each) in kept.get(stage, [id(each)])}
            restore_all(own, stored.get(stage, {}))

    def old_ranks(self) -> tuple[list[RankRecord], list[int]]:
        """All ranks' records, with another's for a missing one, and those that this rank takes over."""
        records = [each or self.rank for each in self.record["ranks"]]
        return records, list(range(self._ranks.rank, len(records), self._ranks.size))

    def catch_up(self, group: LoaderGroup, user_loads: bool, kept: Collection[int] | None) -> None:
        """A collective. Loaders that were due for a reload are new, but for their parts whose ids are ``kept``."""
        records, epoch = self.rank["loaders"], self.epoch + self.record["finished"]
        self._stored = [None] * len(group.loaders)
        for at, (loader, record) in enumerate(zip(group.loaders, records, strict=False)):
            stored = StoredLoader(record, epoch, self._own is None, user_loads)
            stored.hand_on_mix(loader, self.epoch + self.finished)
            if kept is None:
                loader = group.loaders[at] = stored.seeded(loader)
            if len(records) == len(group.loaders) and (kept is None or id(loader.source) in kept):
                self._stored[at] = None if self._next_epoch and (self.skips or _has_state(loader)) else stored
                if self._stored[at] is not None:
                    stored.catch_up(loader)

    def positions(self, group: LoaderGroup) -> list[Position]:
        """After ``on_train_epoch_start``."""
        before, now = len(self.rank["loaders"]), len(group.loaders)
        if before != now and self.phase.inside_epoch and not self.finished:
            raise RuntimeError(
                f"Cannot resume inside the epoch: the number of training loaders was {before} and is now {now}."
                f" {RESUME_CURE}"
            )
        for loader in group.loaders:
            if self.skips and isinstance(loader, StreamLoader) and loader.length() is None:
                loader.context.warn(
                    "restart",
                    f"With `resume_from_next_epoch`, {loader.name} starts again from its first item. If it is endless,"
                    " all that it has given is repeated: move it on yourself, or resume without that option.",
                )
        pairs = zip(group.loaders, self._stored, strict=True)
        positions = [Position(self.epoch) if stored is None else stored.position(loader) for loader, stored in pairs]
        for at, (position, stored) in enumerate(zip(positions, self._stored, strict=True)):
            if (
                stored is not None and position.restored_by_user
            ):  # the next checkpoint must know it as it is without that code
                group.loaders[at] = replace(group.loaders[at], integers=stored.record["integers"])
        return positions

    def spans(self, group: LoaderGroup) -> tuple[int, int] | None:
        """The samples in a step of the first loader, then and now, if the shape of any has changed."""
        pairs = [
            (record["shape"], shape(each)) for record, each in zip(self.rank["loaders"], group.loaders, strict=False)
        ]
        return (span(pairs[0][0]), span(pairs[0][1])) if any(then != now for then, now in pairs) else None

    def batches_done(self, group: LoaderGroup, positions: Sequence[Position], length: float) -> int:
        """In steps of the new shape: the epoch's length less what remains."""
        if self.finished or self.spans(group) is None:
            return self.record["batch"]
        counted = [(each, at) for each, at in zip(group.loaders, positions, strict=True) if each.cycle_to is None]
        left = [
            0 if at.cycle else each.order.steps(at.entries or 0) or 0
            for each, at in counted
            if isinstance(each, IndexedLoader)
        ]
        if left and length != float("inf"):
            return max(int(length - group.mode.length(left)), 0)
        streams = [at.batches for each, at in counted if isinstance(each, StreamLoader) and not at.cycle]
        return max(streams, default=self.record["batch"])


def _has_state(loader: PreparedLoader) -> bool:
    return loader.keeps_own_state or (isinstance(loader, StreamLoader) and loader.keeps_stream_states)
