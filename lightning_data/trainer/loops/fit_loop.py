"""Extends the loop over epochs: decides when training loaders are built, and how an epoch starts and ends."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, cast

from lightning_data.checkpoint.format import ResumePhase
from lightning_data.checkpoint.tracker import Tracker
from lightning_data.trainer.adapter import Adapter, adapter_of
from lightning_data.trainer.building import LoaderBuilder
from lightning_data.trainer.combined_loader import LoadersMixin
from lightning_data.trainer.fetcher_source import FetcherSource
from lightning_data.trainer.loops.epoch_length import EpochLength
from lightning_data.trainer.loops.results import training_results_of
from lightning_data.trainer.loops.tracked_loop import TrackedLoop
from lightning_data.trainer.loops.uneven_gather import padding_after_evaluation
from lightning_data.trainer.names import FitLoopBase
from lightning_data.trainer.preemption import preemption_of
from lightning_data.trainer.restorer import TrainerRestorer
from lightning_data.trainer.steps.skipping import check_skips, without_monitors


def fit_loop_of(adapter: Adapter) -> "FitLoopMixin":
    return cast(FitLoopMixin, adapter.trainer.fit_loop)


class FitLoopMixin(FitLoopBase):
    tracker: Tracker | None = None  # once `fit` has begun in this process
    restorer: TrainerRestorer | None = None  # until its epoch's data is open
    final_state: dict[str, Any] | None = None  # of all ranks, when `fit` ended
    length: EpochLength
    _planned: float | None = None  # the epoch's length when `estimated_stepping_batches` was read
    _planned_max_steps = False  # the estimate was `max_steps`, which holds for as long as the run gets there
    skips_epoch_end = False

    @property
    def adapter(self) -> Adapter:
        return adapter_of(self.trainer)

    @property
    def loaders(self) -> LoadersMixin | None:
        return cast(LoadersMixin | None, self._combined_loader)

    def forget_loaders(self) -> None:
        self._combined_loader = None

    def begin_fit(self) -> None:
        self.tracker = Tracker(TrackedLoop(self.adapter), self.tracker.steps if self.tracker else None)
        self.restorer = self.final_state = self._planned = None

    def run(self) -> None:
        if self.restorer is not None:
            self.restorer.before_run()
        if self.tracker is not None:
            check_skips(self.adapter, self.tracker.steps)
        super().run()

    @property
    def done(self) -> bool:
        if self.restorer is not None and self.restorer.phase is ResumePhase.VALIDATION:
            return False  # even at `max_steps`
        return super().done

    def setup_data(self, process: Callable[[Any], Any] | None = None) -> None:
        trainer, adapter, lightning = self.trainer, self.adapter, self.adapter.lightning
        if self._combined_loader is not None and not self._should_reload_train_dl:
            return
        if trainer.limit_train_batches == 0 or not lightning.is_overridden("training_step", adapter.module):
            return
        tracker = self.tracker or Tracker(TrackedLoop(adapter))
        random = tracker.random()
        loaders = self._combined_loader = LoaderBuilder(adapter, "train", pad=True, process=process).build(
            self._data_source
        )
        tracker.loaders_built(random)
        self._last_train_dl_reload_epoch = trainer.current_epoch
        fetcher = self._data_fetcher = lightning.select_fetcher(trainer, lightning.RunningStage.TRAINING)
        fetcher.setup(FetcherSource())
        self.length = EpochLength(adapter, loaders.runner)
        self.length.measure(first=tracker.epoch_start is None)
        if adapter.validates_by_time:
            now = time.monotonic()
            vars(trainer).update(_train_start_time=now, _last_val_time=now)
        interval = vars(trainer)["log_every_n_steps"]
        if trainer.loggers and self.max_batches < interval and not vars(trainer)["fast_dev_run"]:
            lightning.warn(
                f"The number of training batches ({self.max_batches}) is smaller than the logging interval"
                f" Trainer(log_every_n_steps={interval}). Set a lower value for log_every_n_steps if you want to see"
                " logs for the training epoch.",
                category=lightning.PossibleUserWarning,
            )

    def note_estimate(self, steps: float) -> None:
        if self.loaders is not None and self.length.empty is not None:
            raise self.length.empty
        if self.loaders is not None and self._planned is None:
            self._planned, self._planned_max_steps = self.length.limited, steps == self.max_steps

    def on_advance_start(self) -> None:
        restorer, tracker, epoch = self.restorer, self.tracker, self.adapter.epoch
        if restorer is None:
            self.setup_data()
        loaders, builder = self.loaders, LoaderBuilder(self.adapter, "train", pad=True)
        assert loaders is not None and tracker is not None
        builder.follow_swaps(loaders)
        with nullcontext() if restorer is None else restorer.starting_epoch():
            tracker.epoch_starting()
            if restorer is None or not restorer.finished:
                loaders.runner.start_epoch(epoch)
            self.length.measure()
            loaders.hide_once()
            super().on_advance_start()
            tracker.epoch_started()
        loaders = self.loaders or loaders  # a Tuner's callback may have built new ones
        loaders.runner.start_epoch(epoch, only=builder.follow_swaps(loaders))
        self.length.measure()  # again: `on_train_epoch_start` may have changed the data
        if self.length.empty is not None and not (restorer and restorer.finished):
            raise self.length.empty
        if self._overturns_estimate():
            self._warn_of_new_length()

    def _overturns_estimate(self) -> bool:
        trainer, length = self.trainer, self.length.limited
        if length is None or self._planned in (None, length):
            return False
        if not self._planned_max_steps:
            return True
        if self.max_epochs in (None, -1) or length == math.inf:
            return False
        steps = math.ceil(length / trainer.accumulate_grad_batches) * ((self.max_epochs or 0) - self.adapter.epoch)
        return trainer.global_step + steps < self.max_steps

    def _warn_of_new_length(self) -> None:
        if ("fit", "length") not in self.adapter.run.warned:
            self.adapter.run.warned.add(("fit", "length"))
            self.adapter.lightning.warn(
                f"`estimated_stepping_batches` was read when an epoch had {self._planned} batches, and epoch"
                f" {self.adapter.epoch} has {self.length.limited}. Schedulers that were planned with it will end too"
                " early or too late. Give them the real number of steps, for example through `max_steps`."
            )

    def on_advance_end(self) -> None:
        adapter, skips, self.skips_epoch_end = self.adapter, self.skips_epoch_end, False
        assert self.tracker is not None
        if skips:  # this is what Lightning does at an epoch's end, less its hooks
            self.tracker.metrics.reset()
            self.trainer._logger_connector.epoch_end_reached()
            self.trainer._logger_connector.reset_results()
            self.epoch_progress.increment_processed()
            self.epoch_progress.increment_completed()
            return
        self.tracker.epoch_ending()
        with (
            training_results_of(adapter).at_epoch_end(adapter),
            padding_after_evaluation(adapter),
            without_monitors(adapter, self.tracker.steps),
        ):
            try:
                super().on_advance_end()
            except adapter.lightning.SIGTERMException:  # Lightning raises it once all else is done
                if not preemption_of(adapter).agreed:
                    raise
        self.tracker.epoch_ended()
        preemption_of(adapter).meet()
        preemption_of(adapter).stop_if_agreed()
