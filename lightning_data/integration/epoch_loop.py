"""The loop over one epoch's batches: starts the data after ``on_train_epoch_start``, and ends it properly."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from time import perf_counter
from typing import Any

from lightning_data.connector.report import wait_share
from lightning_data.integration.buffers import find_buffers
from lightning_data.integration.hooks import saving_last
from lightning_data.integration.host import run_of
from lightning_data.integration.metric_states import find_metrics, take_states
from lightning_data.integration.progress import BeforeValidation, Next, Progress
from lightning_data.integration.turns import Turns
from lightning_data.loaders.epoch import Epoch, Turn
from lightning_data.loaders.feed import OwnState, Position
from lightning_data.loaders.passes import EmptyLoaderError

WAIT_METRIC = "data_wait_share"


class EpochLoopMixin:
    trainer: Any
    batch_progress: Any
    val_loop: Any
    global_step: int
    restarting: bool
    _batches_that_stepped: int
    _on_before_fetch: Any
    _on_after_fetch: Any
    _should_check_val_epoch: Any
    update_lr_schedulers: Any

    _forced_validation: bool | None = None
    _ran_out = False  # the data ended where no batch had been marked as the last
    _validated_at = -1
    _fetcher: Any = None
    _step: Any = None
    _numbered = False  # `_step` takes `batch_idx`

    @property
    def _progress(self) -> Progress:
        progress: Progress = self.trainer.fit_loop.progress
        return progress

    def run(self, data_fetcher: Any) -> None:
        run, progress = run_of(self.trainer), self._progress
        tallies = [feed.tally for feed in run.feeds.get("train", [])]
        before = [(tally.waited, tally.elapsed) for tally in tallies]
        started, self._ran_out, self._validated_at = perf_counter(), False, -1
        try:
            with saving_last(self.trainer):
                super().run(data_fetcher)  # type: ignore[misc]
            if self._ran_out and not isinstance(data_fetcher, self.trainer._api.IterFetcher):
                self._end_late(data_fetcher)
            stopping = self.trainer.should_stop or self.global_step >= self.trainer.max_steps >= 0
            if stopping and not self.batch_progress.is_last_batch and progress.fixed is None:
                progress.fixed = progress.now()  # Lightning counts the epoch as done, but a resume goes on in it
        except BaseException:
            progress.fixed = progress.now()
            raise
        finally:
            if progress.data is not None:
                progress.data.close()
            self._step = progress.data = progress.window = progress.began = progress.validation = None
            run.add_time("train", perf_counter() - started)
        if tallies:
            waited = sum(tally.waited - then for tally, (then, _) in zip(tallies, before, strict=True))
            self._log_wait(wait_share(waited, tallies[0].elapsed - before[0][1]))

    def _log_wait(self, share: float) -> None:
        worst = run_of(self.trainer).ranks.all_reduce_max([round(share * 1000)])[0] / 1000
        if self.trainer.log_every_n_steps and not self.trainer.fit_loop.reentered:
            for logger in self.trainer.loggers:
                metrics = {WAIT_METRIC: worst, "epoch": self.trainer.current_epoch}
                logger.log_metrics(metrics=metrics, step=max(self._batches_that_stepped - 1, 0))

    def on_run_start(self, data_fetcher: Any) -> None:
        trainer, fit, progress = self.trainer, self.trainer.fit_loop, self._progress
        run, loaders, resume = run_of(trainer), fit._combined_loader, fit.resume
        fit.measure()  # again: `on_train_epoch_start` may have changed the data
        limit = trainer.limit_train_batches
        limit = limit if isinstance(limit, int) else math.inf if limit == 1.0 else fit.max_batches
        with nullcontext() if resume is None else run.ranks.together("resuming the training data"):
            if resume is not None:
                resume.position(loaders.feeds, fit.full_length)
            elif self.restarting:
                self._take_stock_states(loaders.feeds)
                limit = min(limit, fit.max_batches)
        done = self.batch_progress.current.ready
        if not fit.reentered:
            ahead = not isinstance(data_fetcher, trainer._api.IterFetcher)
            progress.data = Epoch(loaders.feeds, loaders._mode, run.ranks, fit.caps, limit, done, ahead)
            for each in progress.data.passes:
                each.foresees = trainer.accumulate_grad_batches > 1  # or the last gradients would be left over
        turns, self._fetcher = Turns(trainer, loaders), data_fetcher
        data_fetcher.setup(turns)
        iter(data_fetcher)
        turns.drive(data_fetcher, self._turns(progress.data), done, fit.max_batches)
        data_fetcher._start_profiler, data_fetcher._stop_profiler = self._on_before_fetch, self._on_after_fetch
        fit.resume = progress.fixed = None
        progress.buffers = find_buffers(trainer.lightning_module)
        progress.metrics = find_metrics(trainer.lightning_module)
        progress.open_window()
        if resume is not None and progress.data is not None and done >= fit.max_batches:
            self._ran_out = True  # on another shape, `drop_last` or a limit may leave nothing
        if resume is not None and resume.next in (Next.VALIDATION, Next.STEP_END):
            progress.began = done - 1, self.global_step
            self._finish_step(data_fetcher, validate=resume.next is Next.VALIDATION and self._should_check_val_epoch())
            self._batches_that_stepped -= resume.skips and Next(resume.state["next"]) is Next.BATCH

    def _take_stock_states(self, feeds: list[Any]) -> None:
        """Stock Lightning stores rank 0's state of each loader that has one."""
        fit = self.trainer.fit_loop
        states, fit._combined_loader_states_to_load = fit._combined_loader_states_to_load, []
        keepers = [feed for feed in feeds if feed.keeps_own_state]
        if len(states) == len(keepers):
            done = self.batch_progress.current.ready
            for feed, state in zip(keepers, states, strict=True):
                feed.start, feed.restored = Position(batches=done, own=OwnState(state, done, finished=not done)), True
        elif states:
            self.trainer._api.warn(
                f"This checkpoint was saved by stock Lightning with the states of {len(states)} loader(s), which do not"
                " apply here, so its position in the data is unknown. Resume from an epoch's end to repeat no samples."
            )

    def _turns(self, data: Epoch | None) -> Iterator[Turn]:
        fit = self.trainer.fit_loop
        while data is not None and data.more():
            turn = data.take()
            if not turn.last and data.number >= fit.max_batches >= (fit.limited_length or 0):
                fit.stretch()
            yield turn
            del turn
        if data is not None and not data.number:
            names = " or ".join(each.feed.name for each in data.passes if not each.more())
            if not self.batch_progress.total.ready:
                raise EmptyLoaderError(
                    f"{names} is empty: it gave no batch. Check its source and filters; with `drop_last=True`, each"
                    " worker needs a full batch. To skip training on purpose, pass `limit_train_batches=0`."
                )
            data.passes[0].feed.context.warn(
                "empty",
                f"{names} gave no batch in epoch {self.trainer.current_epoch}. If it is a generator, it can be"
                " read only once: use a `DataLoader`, or an object whose `__iter__` starts over.",
            )
        self._ran_out = data is not None and data.number > 0 and not self.batch_progress.is_last_batch

    def advance(self, data_fetcher: Any) -> None:
        progress, current = self._progress, self.batch_progress.current
        if current.ready % self.trainer.accumulate_grad_batches == 0 and not progress.holds_gradients():
            progress.open_window()
        progress.began, progress.validation = (current.processed, self.global_step), None
        try:
            super().advance(data_fetcher)  # type: ignore[misc]
        except StopIteration:
            progress.began = None
            raise

    def _build_kwargs(self, kwargs: Any, batch: Any, batch_idx: int) -> Any:
        """Lightning reads the step's signature for every batch. Reading it once pays for seeding them."""
        step = self.trainer.lightning_module.training_step
        if step != self._step:
            self._step, self._numbered = step, len(super()._build_kwargs({}, batch, batch_idx)) > 1  # type: ignore[misc]
        kwargs["batch"] = batch
        if self._numbered:
            kwargs["batch_idx"] = batch_idx
        return kwargs

    def on_advance_end(self, data_fetcher: Any) -> None:
        progress, logged = self._progress, self._batches_that_stepped
        try:
            super().on_advance_end(data_fetcher)  # type: ignore[misc]
        finally:
            if progress.validation is not None and not progress.validation.scheduled and progress.validated:
                # A run that is told to stop validates once more. One that goes on would not have drawn for that.
                if not self.trainer.fit_loop._should_accumulate():
                    progress.fixed = progress.mark(Next.BATCH, progress.validation)
            if self._batches_that_stepped > logged:
                progress.began = None

    def _finish_step(self, data_fetcher: Any, validate: bool) -> None:
        self._forced_validation = validate
        try:
            self.on_advance_end(data_fetcher)
        finally:
            self._forced_validation = None

    def _end_late(self, data_fetcher: Any) -> None:
        self.batch_progress.is_last_batch = True
        self.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if self._validated_at != self.batch_progress.current.ready and self._should_check_val_fx(data_fetcher):
            self._batches_that_stepped -= 1  # the step has been counted
            self._finish_step(data_fetcher, validate=True)

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        if self._forced_validation is not None:
            return self._forced_validation
        if super()._should_check_val_fx(data_fetcher):  # type: ignore[misc]
            return True
        trainer, batches = self.trainer, self.batch_progress
        cut_short = batches.is_last_batch and batches.current.ready < trainer.num_training_batches
        by_fraction = (
            cut_short and trainer._val_check_time_interval is None and isinstance(trainer.val_check_interval, float)
        )
        return bool(by_fraction and self._should_check_val_epoch())

    def validation_is_scheduled(self) -> bool:
        """Whether this step is followed by a validation in a run that is not told to stop."""
        stopping, self.trainer.should_stop = self.trainer.should_stop, False
        try:
            return self._should_check_val_fx(self._fetcher)
        finally:
            self.trainer.should_stop = stopping

    def before_validation(self) -> None:
        progress = self._progress
        if progress.window is not None:
            states, progress.validated = take_states(progress.metrics), False
            progress.validation = BeforeValidation(progress.random(), states, self.validation_is_scheduled())
            self._validated_at = self.batch_progress.current.ready
