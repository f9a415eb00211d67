"""Answers the `Tracker`'s questions about a Trainer's training loop."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, cast

import torch

from lightning_data.checkpoint.tracker import LoggedSum
from lightning_data.loaders.position import Position
from lightning_data.trainer.adapter import Adapter
from lightning_data.trainer.loops.results import training_results_of


class _SchedulesValidation(Protocol):
    def validation_is_scheduled(self) -> bool: ...


class TrackedLoop:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self.counters, self.metrics, self.epoch_end_owners = adapter.counters, adapter.metrics, adapter.epoch_end_owners

    @property
    def module(self) -> torch.nn.Module:
        return self._adapter.module

    @property
    def device(self) -> torch.device:
        return self._adapter.trainer.strategy.root_device

    @property
    def optimizes_by_hand(self) -> bool:
        return not self._adapter.module.automatic_optimization

    def is_accumulating(self) -> bool:
        return self._adapter.epoch_loop._should_accumulate()

    def validation_is_scheduled(self) -> bool:
        return cast(_SchedulesValidation, self._adapter.epoch_loop).validation_is_scheduled()

    def logged_sums(self) -> Sequence[LoggedSum]:
        return training_results_of(self._adapter).sums()

    def loader_generators(self) -> Mapping[str, Mapping[str, Any]]:
        return {stage: runner.generators() for stage, runner in self._adapter.run.runners.items()}

    def next_starts(self) -> Sequence[Position]:
        return list(runner.starts) if (runner := self._adapter.run.runners.get("train")) else ()
