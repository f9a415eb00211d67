"""Extends the loop over one epoch's batches: opens the data after ``on_train_epoch_start``, and times validations."""

import math
import threading
from collections import OrderedDict
from time import perf_counter
from typing import Any, cast

from lightning_data.checkpoint.format import ResumePhase
from lightning_data.checkpoint.tracker import Tracker
from lightning_data.iteration.opener import Opener
from lightning_data.randomness.global_rng import expect_no_draws
from lightning_data.report.table import wait_share
from lightning_data.trainer.adapter import Adapter, adapter_of
from lightning_data.trainer.fetcher_source import FetcherSource, takes_iterator
from lightning_data.trainer.loops.batch_sizes import BatchSizeCheck
from lightning_data.trainer.loops.checkpoint_order import saving_after_module_hook
from lightning_data.trainer.loops.epoch_data import EpochData
from lightning_data.trainer.loops.fit_loop import fit_loop_of
from lightning_data.trainer.loops.results import training_results_of
from lightning_data.trainer.names import EpochLoopBase
from lightning_data.trainer.preemption import Preemption, preemption_of
from lightning_data.trainer.restorer import stock_positions
from lightning_data.trainer.steps.skipping import Skipper

WAIT_METRIC = "data_wait_share"


def epoch_loop_of(adapter: Adapter) -> "EpochLoopMixin":
    return cast(EpochLoopMixin, adapter.epoch_loop)


class EpochLoopMixin(EpochLoopBase):
    _data: EpochData | None = None
    _tracker: Tracker
    _preemption: Preemption
    _fetcher: Any = None
    _forced_validation: bool | None = None
    _validated_at = -1
    _fetches_plainly = False  # no code of the user's runs between a step's start and its batch, but in our scopes
    _step: Any = None
    stopper_states: dict[str, Any] | None = None  # of `EarlyStopping`, before it ran inside this accumulation window
    _numbered = False  # `_step` takes `batch_idx`
    _wait_logged_at = 0.0, 0.0  # the seconds waited by then, and the time
    _logs_wait_every = 0  # steps, as all ranks have agreed; 0 if no rank logs the wait

    def run(self, data_fetcher: Any) -> None:
        adapter, trainer = adapter_of(self.trainer), self.trainer
        fit, run = fit_loop_of(adapter), adapter.run
        restorer, stats = fit.restorer, run.stats_of("train")
        assert fit.tracker is not None
        self._preemption = preemption_of(adapter)
        self._tracker, self._validated_at, started = fit.tracker, -1, perf_counter()
        before = sum(each.waited for each in stats), stats[0].elapsed
        self._wait_logged_at = before[0], started
        try:
            self._logs_wait_every = self._agree_on_logging_wait()
            with saving_after_module_hook(adapter):
                super().run(data_fetcher)
            assert self._data is not None
            if self._data.ran_out and not isinstance(data_fetcher, adapter.lightning.IterFetcher):
                self._end_late(data_fetcher)
            stopping = trainer.should_stop or self.global_step >= trainer.max_steps >= 0
            if stopping and not self.batch_progress.is_last_batch:
                self._tracker.stopped()
            taken = self._data.taken
        except BaseException:
            self._tracker.stopped()
            raise
        finally:
            if self._data is not None:
                self._data.close()
            self._step = self._data = None
            self._tracker.data_closed()
            run.add_training_time(perf_counter() - started)
        if restorer is not None and not taken:
            restorer.after_empty_epoch()
        else:
            self._log_wait(wait_share(sum(each.waited for each in stats) - before[0], stats[0].elapsed - before[1]))

    def _agree_on_logging_wait(self) -> int:
        """Returns the steps between two logs of the wait. A collective, since often only rank 0 is given a logger."""
        run = adapter_of(self.trainer).run
        if not run.options.log_wait_share:
            return 0
        every = vars(self.trainer)["log_every_n_steps"] if self.trainer.loggers else 0
        return run.ranks.all_reduce_max([int(every or 0)])[0]

    def _log_wait_inside_epoch(self) -> None:
        """Logs the share since the last time, in a run that has no epochs to speak of. The end of one logs its own."""
        trainer, adapter = self.trainer, adapter_of(self.trainer)
        has_epochs = (trainer.max_epochs or 0) > 1 and trainer.max_steps < 0
        if has_epochs and fit_loop_of(adapter).max_batches < math.inf:
            return
        if not self.batch_progress.is_last_batch and self.global_step != trainer.max_steps:
            waited, now = sum(each.waited for each in adapter.run.stats_of("train")), perf_counter()
            before, self._wait_logged_at = self._wait_logged_at, (waited, now)
            self._log_wait(wait_share(waited - before[0], now - before[1]))

    def _log_wait(self, share: float) -> None:
        if self._logs_wait_every:
            worst = adapter_of(self.trainer).run.ranks.all_reduce_max([round(share * 1000)])[0] / 1000
            metrics = {WAIT_METRIC: worst, "epoch": self.trainer.current_epoch}
            for logger in self.trainer.loggers:
                logger.log_metrics(metrics=metrics, step=max(self._batches_that_stepped - 1, 0))

    def on_run_start(self, data_fetcher: Any) -> None:
        adapter = adapter_of(self.trainer)
        fit = fit_loop_of(adapter)
        restorer, loaders = fit.restorer, fit.loaders
        assert loaders is not None
        runner, limit, steps = loaders.runner, fit.length.limit, None
        positions = runner.start_positions() if restorer is None else restorer.positions(runner)
        if restorer is None and self.restarting:
            positions, limit = stock_positions(adapter, runner, positions), min(limit, fit.max_batches)
        done, finished = self.batch_progress.current.ready, restorer is not None and restorer.finished
        looks_ahead = not isinstance(data_fetcher, adapter.lightning.IterFetcher)
        if finished:
            runner.end_epoch(positions)
        else:
            # Without foresight, the gradients of an epoch's last batches would be left over.
            opener = Opener(adapter.run.ranks, look_ahead=looks_ahead, foresee=self.trainer.accumulate_grad_batches > 1)
            steps = runner.train(positions, opener, limit, done)
            positions = list(steps.positions)
        self._data, self._fetcher = EpochData(adapter, self._tracker, loaders, fit.length, steps), data_fetcher
        plain = all(each.predictable and each.outer is each.loader for each in runner.loaders)
        on_main_thread = threading.current_thread() is threading.main_thread()
        self._fetches_plainly = plain and looks_ahead and on_main_thread and not self.restarting
        source = FetcherSource(adapter, loaders)
        training_results_of(adapter).batch_sizes = BatchSizeCheck(source, runner.loaders)
        data_fetcher.setup(source)
        iter(data_fetcher)
        source.drive(data_fetcher, iter(self._data), done, fit.max_batches)
        data_fetcher._start_profiler, data_fetcher._stop_profiler = self._on_before_fetch, self._on_after_fetch
        if restorer is not None:
            restorer.after_opening()
            self._data.ran_out = not finished and done >= fit.max_batches  # another shape may leave nothing
        fit.restorer = None
        self._tracker.data_opened(positions, finished)
        window = self.trainer.accumulate_grad_batches
        self._tracker.steps.epoch_opened(adapter.counters(), window, positions, resumed=restorer is not None)
        if restorer is not None and restorer.phase in (ResumePhase.VALIDATION, ResumePhase.STEP_END):
            self._tracker.step_resumed()
            allowed = self._should_check_val_epoch() or self._makes_up_validation()
            self._finish_step(data_fetcher, restorer.phase is ResumePhase.VALIDATION and allowed)
            if restorer.counts_step_twice:
                self._batches_that_stepped -= 1

    def _skip_steps(self, data_fetcher: Any, wanted: int) -> None:
        """Passes over the data that ``skip_steps`` names here. Raises ``StopIteration`` if that ends the epoch."""
        adapter = adapter_of(self.trainer)
        assert self._data is not None
        skipper = Skipper(adapter, self._tracker, self._data, lambda: self._is_validation_due(data_fetcher))
        while self._tracker.steps.skipped_at(self.global_step) < wanted:
            data_fetcher.fetched += (batches := skipper.skip_window())
            if self._num_ready_batches_reached():
                if self.automatic_optimization.optim_progress.optimizer.step.current.completed:
                    self.update_lr_schedulers("epoch", update_plateau_schedulers=False)
                else:  # nothing was trained on, so the hooks at the epoch's end would miss their inputs
                    fit_loop_of(adapter).skips_epoch_end = True
                raise StopIteration
            if not batches:  # the step before was the epoch's last, which shows only now
                return
            self._preemption.between_steps()

    def advance(self, data_fetcher: Any) -> None:
        if (skips := adapter_of(self.trainer).run.options.skip_steps) and self.global_step in skips:
            self._skip_steps(data_fetcher, skips[self.global_step])
        opens_window = self.batch_progress.current.ready % self.trainer.accumulate_grad_batches == 0
        if opens_window:
            self.stopper_states = None
        if (random := self._tracker.step_starting(opens_window)) is not None and self._fetches_plainly:
            expect_no_draws(random.host)  # saves the fetch from taking it again
        assert self._data is not None
        taken = self._data.taken
        try:
            super().advance(data_fetcher)
        except StopIteration:
            if self._data.taken > taken and not takes_iterator(self.trainer.lightning_module.training_step):
                self._data.give_back()  # `on_train_batch_start` has returned -1
            self._tracker.step_ended(counted=True)
            raise
        finally:
            expect_no_draws(None)

    def _broadcast_sigterm_tensor(self) -> None:
        """Does nothing: `Preemption` replaces this collective, which Lightning runs in every step."""

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        if self.trainer.lr_scheduler_configs:  # Lightning asks this last, after more work than seeding a batch takes
            if interval == "epoch" and update_plateau_schedulers and self._owes_validation(self.global_step):
                return
            super().update_lr_schedulers(interval, update_plateau_schedulers)
        if interval == "step" and not update_plateau_schedulers and not self._tracker.inside_window():
            self._preemption.look()  # right after the optimizer step, for users' `on_train_batch_end`

    def _build_kwargs(self, kwargs: OrderedDict[str, Any], batch: Any, batch_idx: int) -> OrderedDict[str, Any]:
        """Builds the step's arguments, and reads its signature once where Lightning does so for every batch."""
        step = self.trainer.lightning_module.training_step
        if step != self._step:
            self._step, self._numbered = step, len(super()._build_kwargs(OrderedDict(), batch, batch_idx)) > 1
        kwargs["batch"] = batch
        if self._numbered:
            kwargs["batch_idx"] = batch_idx
        return kwargs

    def on_advance_end(self, data_fetcher: Any) -> None:
        logged = self._batches_that_stepped
        try:
            super().on_advance_end(data_fetcher)
        finally:
            self._tracker.step_ended(counted=self._batches_that_stepped > logged)
        every = self._logs_wait_every
        if every and self._batches_that_stepped > logged and self._batches_that_stepped % every == 0:
            self._log_wait_inside_epoch()
        if not self._is_training_done and not self._tracker.inside_window():  # or the epoch's end comes first
            self._preemption.between_steps()

    def _finish_step(self, data_fetcher: Any, validate: bool) -> None:
        self._forced_validation = validate
        try:
            self.on_advance_end(data_fetcher)
        finally:
            self._forced_validation = None

    def _end_late(self, data_fetcher: Any) -> None:
        """Does what follows the last batch, for an epoch whose data ran out with no batch marked as the last."""
        runner = adapter_of(self.trainer).run.runners["train"]
        assert self._data is not None
        self._data.close()
        self._tracker.batch_taken(runner.starts, last=True)
        self.batch_progress.is_last_batch = True
        self.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if self._validated_at != self.batch_progress.current.ready and self._should_check_val_fx(data_fetcher):
            self._batches_that_stepped -= 1  # the step has been counted
            self._tracker.step_resumed()
            self._finish_step(data_fetcher, validate=True)

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        if self._forced_validation is not None:
            return self._forced_validation
        return self._is_validation_due(data_fetcher) or self._makes_up_validation()

    def _owes_validation(self, step: int) -> bool:
        tracker = fit_loop_of(adapter_of(self.trainer)).tracker
        return tracker is not None and tracker.steps.owes_validation(step)

    def _makes_up_validation(self) -> bool:
        """Returns whether the step has just ended that followed a skip in which a validation fell due."""
        owed = self._owes_validation(self.global_step - 1)
        return owed and not self._should_accumulate() and self.trainer.enable_validation

    def _is_validation_due(self, data_fetcher: Any) -> bool:
        if not self._may_validate():
            return False
        adapter, due = adapter_of(self.trainer), super()._should_check_val_fx(data_fetcher)
        if adapter.validates_by_time:  # each rank has a clock of its own
            return bool(adapter.run.ranks.all_reduce_max([due])[0])
        if due or not self.batch_progress.is_last_batch:
            return due
        fit = fit_loop_of(adapter)
        cut_short = self.batch_progress.current.ready < (fit.length.limited or fit.max_batches)
        return cut_short and isinstance(adapter.validation_interval, float) and self._should_check_val_epoch()

    def _may_validate(self) -> bool:
        """Rules out a validation for most steps, without Lightning's look at the hooks' definitions."""
        trainer: Any = self.trainer
        by_count = trainer.val_check_batch is not None and trainer.val_check_batch != math.inf
        if self.batch_progress.is_last_batch or trainer.should_stop or not by_count:
            return True
        batch = self.total_batch_idx if trainer.check_val_every_n_epoch is None else self.batch_idx
        return (batch + 1) % trainer.val_check_batch == 0

    def validation_is_scheduled(self) -> bool:
        """Returns whether this step is followed by a validation in a run that is not told to stop."""
        stopping, self.trainer.should_stop = self.trainer.should_stop, False
        try:
            if adapter_of(self.trainer).validates_by_time:  # by this rank's clock, since one rank may save alone
                return self.trainer.validating or super()._should_check_val_fx(self._fetcher)
            return self._should_check_val_fx(self._fetcher)
        finally:
            self.trainer.should_stop = stopping

    def validation_starting(self) -> None:
        if self._data is not None:
            self._tracker.validation_starting()
            if self._tracker.inside_window() and self.stopper_states is None:
                stoppers = self.trainer.early_stopping_callbacks
                self.stopper_states = {each.state_key: each.state_dict() for each in stoppers}
            self._validated_at = self.batch_progress.current.ready
