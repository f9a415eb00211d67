"""What our Trainer adds to Lightning's."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

from lightning_data.connector.run import Run
from lightning_data.connector.seed_source import SeedSource
from lightning_data.objects.overrides import override_method
from lightning_data.options import TRAINER, DataOptions
from lightning_data.randomness.run_seeds import CallState, move_on
from lightning_data.ranks.base import Ranks
from lightning_data.report.table import Report
from lightning_data.trainer.adapter import Adapter
from lightning_data.trainer.arguments import NOT_GIVEN, check_arguments
from lightning_data.trainer.connector import TrainerConnector
from lightning_data.trainer.install import installed_options
from lightning_data.trainer.joining import joined_class
from lightning_data.trainer.launching import Outcome, launching, leave_results, read_results, terminate_launcher
from lightning_data.trainer.loader_hooks import LoaderHooks
from lightning_data.trainer.loops.prediction_loop import PredictionLoopMixin
from lightning_data.trainer.names import Lightning, TrainerBase
from lightning_data.trainer.preemption import Preemption, keeping_earlier_checkpoints
from lightning_data.trainer.saving import state_of

F = TypeVar("F", bound=Callable[..., Any])

_MEETING = 10.0  # seconds that a rank waits for the others to ask for an estimate too


def entry(stock: F) -> F:
    """``fit`` and its like, with Lightning's signature."""

    @wraps(stock)
    def method(self: "TrainerMixin", *args: Any, **kwargs: Any) -> Any:
        return self._enter_call(stock.__name__, args, kwargs)

    return cast(F, method)


class _Scope(ExitStack):
    def __reduce__(self) -> Any:
        return _Scope, ()


class TrainerMixin(TrainerBase):
    """Its names are long, since it shares them with subclasses that were written for Lightning's Trainer."""

    _lightning_names: ClassVar[Lightning]
    _part_classes: ClassVar[tuple[type, ...]]  # our subclass of each of Lightning's parts
    _loaders_class: ClassVar[type]
    _call_state: CallState | None = None
    _has_looped = False  # the latest call got as far as its loop, here or in the ranks that it launched
    _launching_fit = False  # this process has started ranks for `fit`, and is not one of them
    _outcome_path: Path | None = None
    _report_rows: list[dict[str, Any]] | None = None  # the report on all ranks, for the launching process

    def _attach_connector(self, data: DataOptions | Mapping[str, Any] | None) -> None:
        self._lightning_names.check(self)
        data = installed_options() if data is None or data is NOT_GIVEN else data
        options = TRAINER.read_options(data)
        self._data_adapter = Adapter(self, self._lightning_names)
        self._loader_hooks, self._setting_up = LoaderHooks(self._data_adapter), _Scope()
        self._preemptions = [Preemption()]  # of the run, and of those that its hooks have started
        self.data_connector = TrainerConnector(options, self._data_adapter)
        self._adopt_parts()

    def _adopt_parts(self) -> None:
        """Again before each run, since users may have put in loops of their own."""
        for part in self._data_adapter.parts():
            for ours in self._part_classes:
                if isinstance(part, ours.__bases__[-1]):
                    part.__class__ = joined_class(type(part), ours)

    def data_report(self) -> Report:
        """What happened to the data: one dict for each stage and loader, in a list that prints as a table.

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
        try:
            with keeping_earlier_checkpoints(self) if resumes else nullcontext():
                if isinstance(self.strategy.launcher, self._lightning_names.Launcher):
                    return self._launch_call(name, lambda: stock(*args, **kwargs))
                return stock(*args, **kwargs)
        finally:
            if self._has_looped or self.interrupted:  # the Tuner's trials leave the generator as it was, as on stock
                move_on()

    def _launch_call(self, name: str, call: Callable[[], Any]) -> Any:
        with launching(self) as launch:
            self._outcome_path, self._launching_fit = launch.path, self._launching_fit or name == "fit"
            try:
                results = call()
            finally:
                self._outcome_path = None
            if not launch.path.exists():  # the Tuner ended the run
                return results
            outcome = read_results(launch.path)
        self._launching_fit, self._has_looped = False, True
        self.data_connector._record(outcome.rows)
        # Not inside Lightning's call, whose `on_exception` would overwrite the ranks' checkpoint.
        if outcome.stopped or launch.terminated:
            self._signal_connector.received_sigterm = True
            raise self._lightning_names.SIGTERMException
        return results if outcome.predictions is None else outcome.predictions

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if self._data_adapter.running or not isinstance(self.strategy.launcher, self._lightning_names.Launcher):
            return self._run_here(*args, **kwargs)
        results, stopped = None, False
        try:
            results = self._run_here(*args, **kwargs)
        except self._lightning_names.SIGTERMException as signalled:
            if not (stopped := self._data_adapter.preemption.agreed):
                raise
            self._lightning_names.interrupt(self, signalled)  # Lightning does this only in the launching process
            self._teardown()
        if self._outcome_path is None:  # a subclass has called Lightning's `fit` by name, so nobody reads an outcome
            if stopped and self.local_rank == 0:
                terminate_launcher()
            return results
        gathered = self.state.fn == "predict" and cast(PredictionLoopMixin, self.predict_loop).gathers
        if self._report_rows is not None:
            leave_results(self._outcome_path, Outcome(self._report_rows, results if gathered else None, stopped))
        return None if gathered else results

    def _run_here(self, model: Any, ckpt_path: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._adopt_parts()
        connector, fit, outer, nested = (
            self.data_connector,
            self._data_adapter.fit_loop,
            self._loader_hooks,
            self._data_adapter.running,
        )
        run = Run(connector.options, SeedSource(self._call_state or CallState()))
        self._launching_fit, self._report_rows, self._loader_hooks = False, None, LoaderHooks(self._data_adapter)
        self._preemptions = [*self._preemptions, Preemption()] if nested else [Preemption(self._data_adapter)]

        def setup(strategy_setup: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            with self._loader_hooks.building_in_configure_optimizers(resuming=ckpt_path is not None):
                strategy_setup(*args, **kwargs)

        try:
            with connector._during(run), self._setting_up:
                if self.state.fn == "fit":
                    fit.begin_fit()
                    self._setting_up.enter_context(override_method(self.strategy, "setup", setup))
                elif not nested and fit.final_state is None:
                    fit.tracker = None
                return super()._run(model, ckpt_path, *args, **kwargs)
        finally:
            if nested:
                self._loader_hooks, self._preemptions = outer, self._preemptions[:-1]

    def _run_stage(self) -> Any:
        self._setting_up.close()
        self._has_looped, adapter = True, self._data_adapter
        try:
            results = super()._run_stage()
        except self._lightning_names.SIGTERMException:
            if adapter.preemption.agreed:
                adapter.preemption.requeue_if_agreed()
                self._sum_up()
            raise
        adapter.preemption.meet()
        self._sum_up()
        if self.state.fn != "predict":  # for hooks that gather evaluation outputs as late as `teardown`
            adapter.run.scope.enter_context(adapter.evaluation_loop.gathering_unevenly())
        return results

    def _sum_up(self) -> None:
        """A collective. Every rank gets all ranks' states, for checkpoints after the run, and the whole report."""
        adapter, fit = self._data_adapter, self._data_adapter.fit_loop
        if self.state.fn == "fit" and fit.restorer is None and fit.tracker is not None:
            fit.final_state = state_of(adapter, fit.tracker, gather=True)
        rows = self.data_connector._report_run(adapter.run.ranks)
        self._report_rows = rows if self.local_rank == 0 else None

    @property
    def estimated_stepping_batches(self) -> int | float:
        """As Lightning's. It may also be read on one rank alone, which then assumes that all hold the same data."""
        connector, fit, run = self.data_connector, self._data_adapter.fit_loop, self._data_adapter.run
        alone = fit.loaders is None and self.max_epochs != -1 and not run.ranks.all_came("estimate", _MEETING)
        try:
            if alone:
                connector._run = replace(run, ranks=Ranks(), runners={}, stats={}, seeds=SeedSource(CallState()))
                fit.setup_data(process=lambda loader: loader)
            steps = super().estimated_stepping_batches
            fit.note_estimate(steps)
            return steps
        finally:
            if alone:
                for runner in connector._run.runners.values():
                    runner.release()
                connector._run = run
                fit.forget_loaders()
