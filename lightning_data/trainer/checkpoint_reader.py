"""Reads a checkpoint's record for one rank of a resumed run."""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_data.checkpoint.format import RankRecord, ResumePhase, RunRecord
from lightning_data.checkpoint.random_state import RandomState
from lightning_data.connector.runner import SavedStage, StageRunner
from lightning_data.loaders.context import FIT_STAGES, Stage
from lightning_data.loaders.prepared import step_size
from lightning_data.randomness.draw_log import DrawLog
from lightning_data.randomness.run_seeds import RunSeeds
from lightning_data.ranks.base import Ranks


class CheckpointReader:
    """Picks from a checkpoint what this rank needs. A rank that has no record there reads another's."""

    def __init__(self, record: RunRecord, ranks: Ranks, device: torch.device, next_epoch: bool) -> None:
        self.record, self._ranks, self._device = record, ranks, device
        self.phase, self.epoch = ResumePhase(record["next"]), record["epoch"]
        self._own = record["ranks"][ranks.rank] if ranks.rank < len(record["ranks"]) else None
        self.rank: RankRecord = self._own or next(filter(None, record["ranks"]))
        inside, borrowed = self.phase.inside_epoch, self._own is None
        all_ranks = [each["loaders"] for each in record["ranks"] if each is not None]
        self.training = SavedStage(
            self.rank["loaders"], self.epoch, inside, record["finished"], borrowed, next_epoch, of_all_ranks=all_ranks
        )

    def seeds(self, fresh: Mapping[Stage, RunSeeds]) -> dict[Stage, RunSeeds]:
        """Returns the stored seeds. A rank without a record keeps its ``fresh`` one, unless all ranks had the same."""
        found = {}
        for stage in FIT_STAGES:
            if (shared := self.record["seeds"].get(stage)) is not None:
                own = self.rank["seeds"][stage]
                own = own if self._own or own == shared else fresh[stage].own
                found[stage] = RunSeeds(shared, own, self.record["seeds_version"])
        return found

    def random(self, when: str = "random") -> RandomState | None:
        """Returns this rank's random state under the key "random", "epoch_random" or "build_random"."""
        stored = dict(self._own or {}).get(when)
        return RandomState.decode(stored, self._device) if isinstance(stored, dict) else None

    def restore_generators(
        self, runners: Mapping[Stage, StageRunner], draws: DrawLog, kept: Mapping[str, Any], at_start: bool
    ) -> None:
        """Restores the user's generators. A stage in ``kept`` has new loaders, so only those ids are restored."""
        stored = self.rank["epoch_generators" if at_start and self.phase.inside_epoch else "generators"]
        for stage, runner in runners.items():
            own = {path: each for path, each in runner.generators().items() if id(each) in kept.get(stage, [id(each)])}
            draws.restore(own, stored.get(stage, {}))

    def old_ranks(self) -> tuple[list[RankRecord], list[int]]:
        """Returns all old ranks' records, with another's for a missing one, and the ranks that this one takes over."""
        records = [each or self.rank for each in self.record["ranks"]]
        return records, list(range(self._ranks.rank, len(records), self._ranks.size))

    def reshaping(self, runner: StageRunner) -> tuple[int, int] | None:
        """Returns the samples in a step of the first loader, then and now, if the shape of any has changed."""
        shapes = [(old["shape"], new.shape()) for old, new in zip(self.rank["loaders"], runner.loaders, strict=False)]
        return (step_size(shapes[0][0]), step_size(shapes[0][1])) if any(old != new for old, new in shapes) else None
