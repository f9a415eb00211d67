"""Follows the training loop, so that at any moment it can name the point from which a resumed run goes on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, Self

import torch
from torchmetrics import Metric

from lightning_data.integration.buffers import KeptBuffers, Place
from lightning_data.integration.metric_states import States, take_states
from lightning_data.integration.results import Sum
from lightning_data.loaders.epoch import Epoch
from lightning_data.loaders.feed import Position
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.text import tensor_from_text, to_text
from lightning_data.randomness.global_rng import RngState


class Next(Enum):
    """What a run does first when it goes on. The values are stored."""

    EPOCH = "epoch"  # start the epoch
    BATCH = "batch"  # fetch a batch
    VALIDATION = "validation"  # validate, then finish the step
    STEP_END = "step end"  # step plateau schedulers, and count the step for loggers
    EPOCH_END = "epoch end"  # step the last epoch's plateau schedulers, then start the epoch


class RandomState(NamedTuple):
    """The generators that a model draws from."""

    host: RngState
    device: torch.Tensor | None

    @classmethod
    def take(cls, device: torch.device) -> Self:
        module = _generator_module(device)
        return cls(RngState.take(), module and module.get_rng_state(device))

    def restore(self, device: torch.device) -> None:
        self.host.restore()
        if self.device is not None and (module := _generator_module(device)):
            module.set_rng_state(self.device, device)

    def same_as(self, other: "RandomState | None") -> bool:
        return other is not None and self.host.python == other.host.python and self._digest() == other._digest()

    def _digest(self) -> int:
        return fingerprint([self.host.torch, self.host.numpy, self.device])

    def encode(self, device: torch.device) -> dict[str, Any]:
        on_device = {} if self.device is None else {device.type: to_text(self.device.numpy().tobytes())}
        return {**self.host.encode(), **on_device}

    @classmethod
    def decode(cls, stored: dict[str, Any], device: torch.device) -> Self:
        on_device = stored.get(device.type)
        return cls(RngState.decode(stored), on_device and tensor_from_text(on_device))


def _generator_module(device: torch.device) -> Any:
    return getattr(torch, device.type) if device.type in ("cuda", "mps", "xpu") else None


class Mark(NamedTuple):
    next: Next
    epoch: int
    batch: int  # done in the epoch
    total_batches: int
    logged_steps: int
    random: RandomState
    positions: tuple[Position, ...]
    finished: bool = False  # the epoch's data is used up, and `positions` are the next epoch's
    sums: Sequence[Sum] = ()  # of what has been logged for the epoch's end
    metric_states: States | None = None
    buffers: KeptBuffers | None = None  # where batches may have run since


class BeforeValidation(NamedTuple):
    random: RandomState
    metric_states: States
    scheduled: bool


@dataclass
class Progress:
    trainer: Any
    data: Epoch | None = None  # while the epoch's batches run
    window: Mark | None = None  # the start of the accumulation window: a checkpoint holds no gradients
    opened: tuple[int, int] | None = None  # under manual optimization: optimizer steps and batches at that start
    fixed: Mark | None = None  # holds until the next epoch starts, or its first batch
    started: bool = False  # an epoch has
    epoch_random: RandomState | None = None  # before this epoch's `on_train_epoch_start`, if that drew
    build_random: RandomState | None = None  # before the training loaders were built, if that drew
    began: tuple[int, int] | None = None  # batches and optimizer steps when the current step began
    validation: BeforeValidation | None = None
    validated: bool = False
    ending: bool = False  # in `on_train_epoch_end`
    buffers: list[Place] | None = None  # the module's, as of the epoch's start
    metrics: dict[str, Metric] = field(default_factory=dict)  # likewise
    final: dict[str, Any] | None = None  # the state of all ranks when `fit` ended

    def random(self) -> RandomState:
        return RandomState.take(self.trainer.strategy.root_device)

    def if_drawn(self, before: RandomState) -> RandomState | None:
        return None if before.same_as(self.random()) else before

    def mark(self, next_: Next, before: BeforeValidation | None = None, ahead: int = 0) -> Mark:
        fit = self.trainer.fit_loop
        batches, data = fit.epoch_loop.batch_progress, self.data
        random = before.random if before else self.random()
        counts = batches.total.processed + ahead, fit.epoch_loop._batches_that_stepped, random
        epoch = fit.epoch_progress.current.processed
        inside = next_ not in (Next.EPOCH, Next.EPOCH_END)
        sums = fit.epoch_loop._results.sums() if inside else ()
        states = before.metric_states if before else take_states(self.metrics) if inside and self.metrics else None
        if data is None:  # between epochs, or in a finished one that a resume has entered again
            loaders = fit._combined_loader
            starts = tuple(feed.start for feed in loaders.feeds) if loaders is not None else ()
            return Mark(next_, epoch, batches.current.processed * inside, *counts, starts, inside, sums, states)
        finished = bool(batches.is_last_batch)
        positions = data.next_starts() if finished else data.positions
        return Mark(next_, epoch, batches.current.processed + ahead, *counts, positions, finished, sums, states)

    def open_window(self) -> None:
        self.window = self.mark(Next.BATCH)
        if self.buffers:
            self.window = self.window._replace(buffers=KeptBuffers(self.buffers))
        manual = not self.trainer.lightning_module.automatic_optimization
        self.opened = (self.trainer.global_step, self.window.batch) if manual else None

    def holds_gradients(self) -> bool:
        """Whether a module that optimizes by hand has run batches since its last optimizer step."""
        if self.opened is None or not 0 < self.trainer.global_step == self.opened[0]:
            return False
        batches = self.trainer.fit_loop.epoch_loop.batch_progress
        return bool(batches.current.processed > self.opened[1] and not batches.is_last_batch)

    def now(self) -> Mark:
        if self.fixed is not None:
            return self.fixed
        loop = self.trainer.fit_loop.epoch_loop
        if self.window is None:
            return self.mark(Next.EPOCH_END if self.ending else Next.EPOCH)
        if loop._should_accumulate() or self.holds_gradients():
            return self.window
        if self.began is None:
            return self.mark(Next.BATCH)
        ahead = int(loop.batch_progress.current.processed == self.began[0])
        if ahead and loop.global_step == self.began[1]:  # the optimizer has not stepped yet
            return self.window
        if self.validation is None:
            return self.mark(Next.VALIDATION if loop.validation_is_scheduled() else Next.STEP_END, ahead=ahead)
        before, scheduled = self.validation, self.validation.scheduled
        if scheduled and self.validated:
            return self.mark(Next.STEP_END)
        return self.mark(Next.VALIDATION if scheduled else Next.STEP_END, before)

    def __reduce__(self) -> Any:
        return Progress, (self.trainer,)
