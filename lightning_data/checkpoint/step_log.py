"""Remembers how a run's optimizer steps map to its data: what was skipped, and since when the steps are regular."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from lightning_data.checkpoint.format import StepsRecord
from lightning_data.loaders.position import Position

PassPoint = tuple[int, int, int | None]  # a position's cycle, batches and entries


class _Counters(Protocol):
    @property
    def batch(self) -> int: ...
    @property
    def total_batches(self) -> int: ...
    @property
    def optimizer_steps(self) -> int: ...


class Skip(NamedTuple):
    steps: int = 0  # whose data has been passed over so far
    owes_validation: bool = False  # one fell due in that data


class Origin(NamedTuple):
    """The point of an epoch since which each optimizer step has taken the next ``accumulation`` batches."""

    step: int
    batch: int
    accumulation: int
    points: Sequence[PassPoint]

    def encode(self) -> list[Any]:
        return [self.step, self.batch, self.accumulation, list(map(list, self.points))]


def points_of(positions: Sequence[Position]) -> list[PassPoint]:
    return [(each.cycle, each.batches, each.entries) for each in positions]


@dataclass
class StepLog:
    skips: dict[int, Skip] = field(default_factory=dict)  # by `global_step`
    origin: Origin | None = None

    @classmethod
    def of(cls, record: StepsRecord | None) -> "StepLog":
        if record is None:
            return cls()
        skips = {at: Skip(steps, bool(owes)) for at, steps, owes in record["skips"]}
        return cls(skips, None if record["origin"] is None else Origin(*record["origin"]))

    def encode_skips(self) -> list[list[int]]:
        return [[at, *map(int, skip)] for at, skip in self.skips.items()]

    def skipped_at(self, step: int) -> int:
        return self.skips[step].steps if step in self.skips else 0

    def owes_validation(self, step: int) -> bool:
        return step in self.skips and self.skips[step].owes_validation

    def epoch_opened(self, now: _Counters, accumulation: int, positions: Sequence[Position], resumed: bool) -> None:
        """Notes where the epoch begins, and forgets the skips of steps that were undone, as the Tuner's are."""
        latest = now.optimizer_steps if now.total_batches else -1
        self.skips = {at: skip for at, skip in self.skips.items() if at <= latest}
        if not (resumed and now.batch and self.origin and self.origin.accumulation == accumulation):
            self.start_over(now, accumulation, positions)

    def start_over(self, now: _Counters, accumulation: int, positions: Sequence[Position]) -> None:
        self.origin = Origin(now.optimizer_steps, now.batch, int(accumulation), points_of(positions))
