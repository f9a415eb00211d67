"""Defines what our Trainer adds to Lightning's."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

from lightning_data.loaders.samplers.mix_progress import MixProgress
from lightning_data.objects.overrides import override_method
from lightning_data.options import TRAINER, DataOptions
from lightning_data.randomness.draw_log import DrawLog
from lightning_data.randomness.run_seeds import CallState, move_on
from lightning_data.ranks.base import Ranks
from lightning_data.report.table import Report
from lightning_data.trainer.adapter import Adapter
from lightning_data.trainer.arguments import NOT_GIVEN, check_arguments
from lightning_data.trainer.connector import TrainerConnector
from lightning_data.trainer.inserted_base import with_inserted_base
from lightning_data.trainer.install import installed_options
from lightning_data.trainer.launching import (
    Outcome,
    RankMarks,
    launching,
    leave_results,
    read_results,
    terminate_launcher,
)
from lightning_data.trainer.loader_hooks import LoaderHooks
from lightning_data.trainer.loops.fit_loop import fit_loop_of
from lightning_data.trainer.loops.prediction_loop import PredictionLoopMixin
from lightning_data.trainer.loops.uneven_gather import padding_after_evaluation
from lightning_data.trainer.names import Lightning, TrainerBase
from lightning_data.trainer.preemption import Preemption, keeping_earlier_checkpoints, preemption_of
from lightning_data.trainer.run import Run
from lightning_data.trainer.saving import state_of
from lightning_data.trainer.seed_source import SeedSource

F = TypeVar("F", bound=Callable[..., Any])

_MEETING = 10.0  # the seconds that a rank waits for the others to ask for an estimate too


def entry(stock: F) -> F:
    """Wraps ``fit``, ``validate``, ``test`` or ``predict``, and keeps Lightning's signature."""

    @wraps(stock)
    def method(self: "TrainerMixin", *args: Any, **kwargs: Any) -> Any:
        return self._enter_call(stock.__name__, args, kwargs)

    return cast(F, method)


class TrainerMixin(TrainerBase):
    """Extends either package's Trainer. Its names are long, to keep clear of those in other people's subclasses."""

    _lightning_names: ClassVar[Lightning]
    _lightning_subclasses: ClassVar[dict[type, type]]  # ours, by the class of Lightning's that each extends
    _call_state: CallState | None = None
    _has_looped = False  # the latest call got as far as its loop, here or in the ranks that it launched
    _dataset_draws: DrawLog | None = None  # of the call that is under way
    _outcome_path: Path | None = None
    _report_rows: list[dict[str, Any]] | None = None  # the report on all ranks, for the launching process
    _mix_progress: Mapping[str, MixProgress] = {}  # where the latest `fit` has left its mixes

    def _attach_connector(self, data: DataOptions | Mapping[str, Any] | None) -> None:
        lightning = self._lightning_names
        lightning.check(self)
        options = TRAINER.read_options(installed_options() if data is None or data is NOT_GIVEN else data)
        adapter = Adapter(self, lightning, options, self._lightning_subclasses[lightning.CombinedLoader])
        self._data_adapter, self._loader_hooks, self._preemptions = adapter, LoaderHooks(adapter), [Preemption()]
        self.data_connector = TrainerConnector(adapter)
        self._adopt_parts()

    def _adopt_parts(self) -> None:
        """Gives the loops and connectors our classes. Each run repeats it, as users may put in loops of their own."""
        logging = self.fit_loop.epoch_loop, self.fit_loop.epoch_loop.val_loop, self.validate_loop, self.test_loop
        connectors = self._data_connector, self._checkpoint_connector, self._signal_connector
        for part in (*connectors, self.fit_loop, self.predict_loop, *logging, *(loop._results for loop in logging)):
            for stock, ours in self._lightning_subclasses.items():
                if isinstance(part, stock):
                    part.__class__ = with_inserted_base(type(part), ours)

    def data_report(self) -> Report:
        """Returns what happened to the data: one dict for each stage and loader, in a list that prints as a table.

        After a run it covers all ranks. During one it covers this rank, and communicates nothing.
        """
        return self.data_connector._report()

    def gather_outputs(self, outputs: Any, dataloader_idx: int = 0) -> Any:
        """Joins what the steps of the latest evaluation have made, with each sample's row once. All ranks must call it.

        Args:
            outputs: A list with an entry for each step over one loader: tensors, arrays or lists with a row for each
                sample, also in dicts and tuples.
            dataloader_idx: Which of the stage's loaders that is.

        Returns:
            One such entry with the rows of all ranks, on the CPU. For indexable data they are in one device's order.

        Example:
            >>> def on_validation_epoch_end(self):
            ...     scores, labels = self.trainer.gather_outputs(self.outputs)
        """
        return self.data_connector._gather_outputs(outputs, dataloader_idx)

    def _enter_call(self, name: str, args: Any, kwargs: Any) -> Any:
        stock = getattr(super(), name)
        arguments = inspect.signature(stock).bind(*args, **kwargs).arguments
        check_arguments(self._lightning_names, name, arguments)
        resumes = arguments.get("ckpt_path") or self.ckpt_path
        self._call_state, self._has_looped = CallState(), False
        outer_draws, self._dataset_draws = self._dataset_draws, DrawLog()
        try:
            with keeping_earlier_checkpoints(self) if resumes else nullcontext():
                if isinstance(self.strategy.launcher, self._lightning_names.Launcher):
                    return self._launch_call(name, lambda: stock(*args, **kwargs))
                return stock(*args, **kwargs)
        finally:
            draws, self._dataset_draws = self._dataset_draws, outer_draws
            if self._has_looped or self.interrupted:  # the Tuner's trials leave the generator as it was, as on stock
                move_on()
                draws.move_on()

    def _launch_call(self, name: str, call: Callable[[], Any]) -> Any:
        with launching(self) as launch:
            self._outcome_path = launch.path
            if name == "fit":
                self._data_adapter.launching_fit = True
            try:
                results = call()
            finally:
                self._outcome_path = None
            if launch.killed:
                self._end_interrupted()
            if not launch.path.exists():  # the Tuner ended the run
                return results
            outcome = read_results(launch.path)
        self._data_adapter.launching_fit, self._has_looped = False, True
        self.data_connector._record(outcome.rows)
        # Not inside Lightning's call, whose `on_exception` would overwrite the ranks' checkpoint.
        if outcome.interrupted or launch.interrupted:
            self._end_interrupted()
        if outcome.stopped or launch.terminated:
            self._signal_connector.received_sigterm = True
            raise self._lightning_names.SIGTERMException
        return results if outcome.predictions is None else outcome.predictions

    def _end_interrupted(self) -> None:
        """Ends the launching process as Lightning does on Ctrl+C, but leaves ``on_exception`` to the ranks."""
        self.state.status = type(self.state.status).INTERRUPTED
        sys.exit(1)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if self._data_adapter.running or not isinstance(self.strategy.launcher, self._lightning_names.Launcher):
            return self._run_here(*args, **kwargs)
        results, stopped, interrupted = None, False, False
        try:
            results = self._run_here(*args, **kwargs)
        except BaseException as signalled:
            preemption = preemption_of(self._data_adapter)
            if not (stopped := preemption.is_agreed_stop(signalled)):
                raise
            if preemption.marks is not None:
                preemption.marks.mark_saving()
            interrupted = isinstance(signalled, KeyboardInterrupt)
            self._lightning_names.interrupt(self, signalled)  # Lightning does this only in the launching process
            self._teardown()
        if self._outcome_path is None:  # a subclass has called Lightning's `fit` by name, so nobody reads an outcome
            if stopped and self.local_rank == 0:
                terminate_launcher()
            return results
        gathered = self.state.fn == "predict" and cast(PredictionLoopMixin, self.predict_loop).gathers
        if self._report_rows is not None:
            outcome = Outcome(self._report_rows, results if gathered else None, stopped, interrupted)
            leave_results(self._outcome_path, outcome)
        return None if gathered else results

    def _run_here(self, model: Any, ckpt_path: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._adopt_parts()
        adapter, connector = self._data_adapter, self.data_connector
        fit, outer, nested = fit_loop_of(adapter), self._loader_hooks, adapter.running
        run = Run(
            connector.options, SeedSource(self._call_state or CallState()), draws=self._dataset_draws or DrawLog()
        )
        adapter.launching_fit, self._report_rows, self._loader_hooks = False, None, LoaderHooks(adapter)
        marks = RankMarks(self._outcome_path) if self._outcome_path else None
        self._preemptions = [*self._preemptions, Preemption()] if nested else [Preemption(adapter, marks)]

        def setup(strategy_setup: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            with self._loader_hooks.building_in_configure_optimizers(resuming=ckpt_path is not None):
                strategy_setup(*args, **kwargs)

        try:
            with connector._during(run), adapter.setup_scope:
                if self.state.fn == "fit":
                    fit.begin_fit()
                    for salt, progress in () if ckpt_path else self._mix_progress.items():
                        run.sampler_progress[salt] = progress.for_next_fit(self.current_epoch)
                    adapter.setup_scope.enter_context(override_method(self.strategy, "setup", setup))
                elif not nested and fit.final_state is None:
                    fit.tracker = None
                return super()._run(model, ckpt_path, *args, **kwargs)
        finally:
            if nested:
                self._loader_hooks, self._preemptions = outer, self._preemptions[:-1]

    def _run_stage(self) -> Any:
        self._has_looped, adapter = True, self._data_adapter
        adapter.setup_scope.close()
        if self.state.fn == "fit":
            self._mix_progress = adapter.run.sampler_progress
        preemption = preemption_of(adapter)
        try:
            results = super()._run_stage()
        except BaseException as error:
            if preemption.is_agreed_stop(error):
                preemption.requeue_if_agreed()
                self._gather_state_and_report()
            elif self.state.fn == "fit" and adapter.run.ranks.size > 1:  # they may have stopped at different steps
                self._mix_progress = {}
            raise
        preemption.meet()
        self._gather_state_and_report()
        if preemption.interrupt is not None:
            raise preemption.interrupt
        if self.state.fn != "predict":  # for hooks that gather evaluation outputs as late as `teardown`
            adapter.run.scope.enter_context(padding_after_evaluation(adapter))
        return results

    def _gather_state_and_report(self) -> None:
        """Gives every rank the whole report, and rank 0 all ranks' states for later checkpoints. A collective."""
        adapter, fit = self._data_adapter, fit_loop_of(self._data_adapter)
        if self.state.fn == "fit" and fit.restorer is None and fit.tracker is not None:
            fit.final_state = state_of(adapter, fit.tracker, gather=True)
        rows = self.data_connector._report_run(adapter.run.ranks)
        self._report_rows = rows if self.local_rank == 0 else None

    @property
    def estimated_stepping_batches(self) -> int | float:
        """Returns Lightning's estimate. One rank may read it alone, and then assumes that all hold the same data."""
        adapter = self._data_adapter
        fit, run = fit_loop_of(adapter), adapter.run
        alone = fit.loaders is None and self.max_epochs != -1 and not run.ranks.all_came("estimate", _MEETING)
        try:
            if alone:
                adapter.run = replace(run, ranks=Ranks(), runners={}, stats={}, seeds=SeedSource(CallState()))
                fit.setup_data(process=lambda loader: loader)
            steps = super().estimated_stepping_batches
            fit.note_estimate(steps)
            return steps
        finally:
            if alone:
                for runner in adapter.run.runners.values():
                    runner.release()
                adapter.run = run
                fit.forget_loaders()
