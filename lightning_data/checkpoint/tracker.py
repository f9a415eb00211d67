"""Follows the training loop's events, so that at any moment it can name the point from which a resumed run goes on."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torchmetrics import Metric

from lightning_data.checkpoint.buffers import BufferWatch, KeptBuffers
from lightning_data.checkpoint.format import ResumePhase
from lightning_data.checkpoint.metric_states import MetricCopy, TrainingMetrics
from lightning_data.checkpoint.random_state import RandomState
from lightning_data.checkpoint.step_log import StepLog
from lightning_data.checkpoint.step_outputs import empty_attributes
from lightning_data.loaders.position import Position
from lightning_data.randomness.generators import encode_all

GeneratorStates = dict[str, dict[str, Any]]  # by stage and path


class Counters(NamedTuple):
    epoch: int
    batch: int  # done in the epoch
    total_batches: int
    logged_steps: int
    optimizer_steps: int


class LoggedSum(Protocol):
    def encode(self) -> dict[str, Any]: ...


class TrainingLoop(Protocol):
    """What the tracker asks of the Trainer."""

    @property
    def module(self) -> torch.nn.Module: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def optimizes_by_hand(self) -> bool: ...
    def counters(self) -> Counters: ...
    def is_accumulating(self) -> bool: ...
    def validation_is_scheduled(self) -> bool: ...
    def logged_sums(self) -> Sequence[LoggedSum]: ...
    def metrics(self) -> Mapping[str, Metric]: ...
    def epoch_end_owners(self) -> Mapping[str, object]: ...
    def loader_generators(self) -> Mapping[str, Mapping[str, Any]]: ...
    def next_starts(self) -> Sequence[Position]: ...


class ResumePoint(NamedTuple):
    phase: ResumePhase
    counters: Counters
    random: RandomState
    positions: Sequence[Position]
    finished: bool = False  # the epoch's data is used up, and `positions` are where the next passes start
    sums: Sequence[LoggedSum] = ()  # of what has been logged for the epoch's end
    metrics: Mapping[str, MetricCopy] = {}
    rewinds: bool = False  # batches may have run since
    buffers: KeptBuffers | None = None
    generators: GeneratorStates | None = None  # where they may have moved since


class _Validation(NamedTuple):
    before: ResumePoint
    scheduled: bool  # a run that is told to stop validates once more, which one that goes on would not have
    done: bool = False


class Tracker:
    def __init__(self, loop: TrainingLoop, steps: StepLog | None = None) -> None:
        self._loop = loop
        self.steps = steps or StepLog()
        self.metrics = TrainingMetrics()
        self.build_random: RandomState | None = None  # before the training loaders were built, if that drew
        self.epoch_start: ResumePoint | None = None  # before `set_epoch` and `on_train_epoch_start`
        self.epoch_drew = False
        self.buffers = BufferWatch()
        self._empty: set[str] = set()
        self._positions: Sequence[Position] = ()
        self._finished = False
        self._fixed: ResumePoint | None = None  # holds until the next epoch starts, or its first batch
        self._window: ResumePoint | None = None  # the start of the accumulation window: a checkpoint holds no gradients
        self._step: Counters | None = None  # when the current step began
        self._validation: _Validation | None = None
        self._ending = False

    def random(self) -> RandomState:
        return RandomState.take(self._loop.device)

    def generators(self) -> GeneratorStates:
        return {stage: encode_all(held) for stage, held in self._loop.loader_generators().items()}

    def filled_outputs(self) -> list[str]:
        """Returns the names of the attributes that were empty when the epoch began, and are not now."""
        return sorted(self._empty - empty_attributes(self._loop.epoch_end_owners()))

    # Events, in the order in which they come.

    def loaders_built(self, before: RandomState) -> None:
        self.build_random = None if before.same_as(self.random()) else before

    def sanity_check_starting(self) -> None:
        self._fixed = self._point(ResumePhase.EPOCH)  # Lightning undoes what it draws

    def sanity_check_ended(self) -> None:
        self._fixed = None

    def epoch_starting(self) -> None:
        self._fixed = self.epoch_start = self._point(ResumePhase.EPOCH)._replace(generators=self.generators())

    def epoch_started(self) -> None:
        self.epoch_drew = self.epoch_start is not None and not self.epoch_start.random.same_as(self.random())
        self._empty = empty_attributes(self._loop.epoch_end_owners())
        self.buffers.epoch_started(self._loop.module)
        self.metrics.watch(self._loop.metrics())

    def data_opened(self, positions: Sequence[Position], finished: bool) -> None:
        self._fixed, self._positions, self._finished = None, positions, finished
        self._open_window(self._loop.counters())

    def step_starting(self, opens_window: bool) -> RandomState | None:
        """Notes that a step begins. Returns the random state if it was taken for a new accumulation window."""
        self._validation, self._step = None, self._loop.counters()
        return self._open_window(self._step).random if opens_window and not self._holds_gradients() else None

    def step_resumed(self) -> None:
        """Notes that the run resumes inside a step whose batch ran before the checkpoint."""
        now = self._loop.counters()
        self._step = now._replace(batch=now.batch - 1)

    def batch_taken(self, positions: Sequence[Position], last: bool) -> None:
        self._positions, self._finished = positions, last

    def validation_starting(self) -> None:
        if self._window is not None:
            generators = self.generators()
            self._window = self._window._replace(generators=self._window.generators or generators)
            before = self._point(ResumePhase.VALIDATION)._replace(generators=generators)
            self._validation = _Validation(before, self._loop.validation_is_scheduled())

    def validation_ending(self) -> None:
        self._validation = self._validation and self._validation._replace(done=True)

    def validation_ended(self) -> None:
        self.metrics.training_goes_on()

    def step_ended(self, counted: bool) -> None:
        validation = self._validation
        if validation and validation.done and not validation.scheduled and not self._loop.is_accumulating():
            self._fixed = validation.before._replace(phase=ResumePhase.BATCH, counters=self._loop.counters())
        if counted:
            self._step = None

    def stopped(self) -> None:
        """Fixes the resume point when a limit or an exception ends an epoch, which Lightning will count as done."""
        point = self.now()
        self._fixed = point._replace(generators=point.generators or self.generators())

    def data_closed(self) -> None:
        self._window = self._step = self._validation = None

    def epoch_ending(self) -> None:
        self._ending = True

    def epoch_ended(self) -> None:
        self._ending = False

    def now(self) -> ResumePoint:
        """Returns the point from which a checkpoint that is saved now would resume."""
        if self._fixed is not None:
            return self._fixed
        if self._window is None:
            return self._point(ResumePhase.EPOCH_END if self._ending else ResumePhase.EPOCH)
        if self.inside_window():
            return self._window
        if self._step is None:
            return self._point(ResumePhase.BATCH)
        counters, validation = self._loop.counters(), self._validation
        ahead = counters.batch == self._step.batch  # Lightning has yet to count the batch
        if ahead and counters.optimizer_steps == self._step.optimizer_steps:
            return self._window
        if validation is None:
            scheduled = self._loop.validation_is_scheduled()
            return self._point(ResumePhase.VALIDATION if scheduled else ResumePhase.STEP_END, ahead)
        if not validation.scheduled:
            return validation.before._replace(phase=ResumePhase.STEP_END)
        return self._after_validation(validation.before) if validation.done else validation.before

    def inside_window(self) -> bool:
        """Returns whether gradients are waiting for an optimizer step."""
        return self._loop.is_accumulating() or self._holds_gradients()

    def _after_validation(self, before: ResumePoint) -> ResumePoint:
        """Returns the point after a validation, without the metrics that it updated, which are not training's."""
        now = self.metrics.take(look=False)
        kept = {name: each for name, each in before.metrics.items() if name in now and now[name].counts == each.counts}
        return before._replace(phase=ResumePhase.STEP_END, random=self.random(), metrics=kept, generators=None)

    def _point(self, phase: ResumePhase, ahead: bool = False) -> ResumePoint:
        counters = self._loop.counters()
        if not phase.inside_epoch:
            return ResumePoint(phase, counters._replace(batch=0), self.random(), self._loop.next_starts())
        if ahead:
            counters = counters._replace(batch=counters.batch + 1, total_batches=counters.total_batches + 1)
        sums, metrics = self._loop.logged_sums(), self.metrics.take()
        return ResumePoint(phase, counters, self.random(), self._positions, self._finished, sums, metrics)

    def _open_window(self, counters: Counters) -> ResumePoint:
        """Records the start of an accumulation window. It runs for every step, so it does without `_point`."""
        sums, metrics = self._loop.logged_sums(), self.metrics.take()
        buffers = self.buffers.keep(counters.total_batches)
        self._window = ResumePoint(
            ResumePhase.BATCH, counters, self.random(), self._positions, self._finished, sums, metrics, True, buffers
        )
        return self._window

    def _holds_gradients(self) -> bool:
        """Returns whether a module that optimizes by hand has run batches since its last optimizer step."""
        if self._window is None or self._finished or not self._loop.optimizes_by_hand:
            return False
        now, then = self._loop.counters(), self._window.counters
        return 0 < now.optimizer_steps == then.optimizer_steps and now.batch > then.batch

    def __reduce__(self) -> Any:
        return Tracker, (self._loop,)
