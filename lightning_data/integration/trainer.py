"""What our Trainer adds to Lightning's."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

from lightning_data.connector.connector import DataConnector
from lightning_data.connector.report import Report
from lightning_data.connector.run import Run
from lightning_data.integration.api import Api, is_instance_in_either
from lightning_data.integration.checkpoints import state_of
from lightning_data.integration.host import Host, run_of
from lightning_data.integration.launching import launching, leave_results, read_results
from lightning_data.options import DataOptions
from lightning_data.ranks.base import Ranks

F = TypeVar("F", bound=Callable[..., Any])

_IMPORTS = {"pytorch_lightning": "lightning_data", "lightning.pytorch": "lightning_data.lightning"}
_MEETING = 10.0  # seconds that a rank waits for the others to ask for an estimate too


def entry(stock: F) -> F:
    """``fit`` and its like, with Lightning's signature."""

    @wraps(stock)
    def method(self: "TrainerMixin", *args: Any, **kwargs: Any) -> Any:
        return self._enter(stock.__name__, args, kwargs)

    return cast(F, method)


def with_arguments_of(stock: Callable[..., Any]) -> Callable[[F], F]:
    """Shows Lightning's arguments beside ours, to LightningCLI and to Lightning's ``PL_TRAINER_*`` defaults."""

    def decorate(init: F) -> F:
        theirs = inspect.signature(stock)
        vars(init)["__signature__"] = theirs.replace(
            parameters=[*theirs.parameters.values(), inspect.signature(init).parameters["data"]]
        )
        init.__annotations__ = {**stock.__annotations__, "data": DataOptions}
        ours = "Args:\n            data: Settings of lightning_data.\n"
        init.__doc__ = (stock.__doc__ or "").replace("Args:\n", ours, 1)
        return init

    return decorate


class TrainerMixin:
    _api: ClassVar[Api]
    _parts: ClassVar[dict[str, type]]  # our subclass of each of Lightning's parts
    _launching_fit = False  # this process has started ranks for `fit`, and is not one of them
    _results_path: Path | None = None
    _leaves_results = False

    def _attach(self: Any, data: DataOptions | Mapping[str, Any] | None) -> None:
        self._api.check()
        options = DataOptions(**data) if isinstance(data, Mapping) else data or DataOptions()
        if not isinstance(options, DataOptions):
            raise TypeError(
                f"`Trainer(data=...)` takes a `DataOptions`, not a `{type(data).__name__}`. Loaders and DataModules go"
                " to `trainer.fit(model, ...)`."
            )
        self._host = Host(self)
        self.data_connector = DataConnector(options, self._host)
        self._adopt_parts()

    def _adopt_parts(self: Any) -> None:
        """Again before each run, since users may have put in loops of their own."""
        epoch_loop = self.fit_loop.epoch_loop
        evaluation = epoch_loop.val_loop, self.validate_loop, self.test_loop
        parts = {
            "Connector": [self._data_connector],
            "Checkpoints": [self._checkpoint_connector],
            "FitLoop": [self.fit_loop],
            "EpochLoop": [epoch_loop],
            "EvaluationLoop": evaluation,
            "PredictionLoop": [self.predict_loop],
            "Results": [loop._results for loop in (*evaluation, epoch_loop)],
        }
        for name, objects in parts.items():
            ours, stock = self._parts[name], getattr(self._api, name)
            for part in objects:
                if issubclass(type(part), stock) and not isinstance(part, ours):
                    part.__class__ = ours if type(part) is stock else _blend(type(part), ours)
                    if name == "FitLoop":
                        part.adopted()

    def data_report(self: Any) -> Report:
        """What happened to the data: one dict for each stage and loader, in a list that prints as a table.

        After a run it covers all ranks. During one it covers this rank, and communicates nothing.
        """
        report: Report = self.data_connector._report()
        return report

    def _enter(self: Any, name: str, args: Any, kwargs: Any) -> Any:
        stock = getattr(super(), name)
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        _check_arguments(self._api, name, given)
        self._host.before_launch(name, resuming=given.get("ckpt_path") is not None)
        if not isinstance(self.strategy.launcher, self._api.Launcher):
            return stock(*args, **kwargs)
        with launching(self) as path:
            self._results_path, self._launching_fit = path, self._launching_fit or name == "fit"
            try:
                results = stock(*args, **kwargs)
            finally:
                self._results_path = None
            if not path.exists():  # the Tuner ended the run
                return results
            rows, predictions = read_results(path)
        self._launching_fit = False
        self.data_connector._record(rows)
        return results if predictions is None else predictions

    def _run(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._adopt_parts()
        connector, fit = self.data_connector, self.fit_loop
        outer = connector._run, connector._running  # a hook may start a run within the run
        run = connector._run = Run(connector.options)
        connector._running, self._launching_fit = True, False
        if fitting := self.state.fn == "fit":
            fit.adopted()
            fit.fitting, fit.resume = True, None
        try:
            with run.scope:
                results = super()._run(*args, **kwargs)  # type: ignore[misc]
        except BaseException:
            connector._record(run.report(Ranks()))
            raise
        finally:
            connector._run, connector._running = outer if outer[1] else (run, False)
            run.ranks = Ranks()
            if not fitting and fit.progress.final is None:
                fit.fitting = outer[1]
        if self._results_path is None:
            return results
        gathered = self.state.fn == "predict" and self.predict_loop.gathers
        if self._leaves_results:
            leave_results(self._results_path, (run.rows, results if gathered else None))
        return None if gathered else results

    def _run_stage(self: Any) -> Any:
        results = super()._run_stage()  # type: ignore[misc]
        run, fit = run_of(self), self.fit_loop
        if self.state.fn == "fit" and fit.resume is None:
            fit.progress.final = state_of(self, gather=True)
        run.rows = run.report(run.ranks)
        self.data_connector._record(run.rows)
        self._leaves_results = self.local_rank == 0
        if self.state.fn != "predict":  # for hooks that gather evaluation outputs as late as `teardown`
            run.scope.enter_context(self._evaluation_loop.gathering_unevenly())
        return results

    @property
    def estimated_stepping_batches(self: Any) -> int | float:
        """As Lightning's. It may also be read on one rank alone, which then assumes that all hold the same data."""
        connector, fit = self.data_connector, self.fit_loop
        run = connector._run
        if fit._combined_loader is not None or self.max_epochs == -1 or run.ranks.all_came("estimate", _MEETING):
            return super().estimated_stepping_batches  # type: ignore[misc]
        connector._run, self._host.processing = replace(run, ranks=Ranks(), feeds={}, tallies={}), False
        try:
            return super().estimated_stepping_batches  # type: ignore[misc]
        finally:
            connector._run, self._host.processing, fit._combined_loader = run, True, None


def _blend(theirs: type, ours: type) -> type:
    """The user's overrides come first, and their ``super()`` calls reach ours."""
    return type(theirs.__name__, (theirs, ours), {"__module__": theirs.__module__})


def _check_arguments(api: Api, method: str, given: Mapping[str, Any]) -> None:
    for value in given.values():
        for kind in ("LightningModule", "LightningDataModule"):
            package = is_instance_in_either(
                getattr(value, "_orig_mod", value) if kind == "LightningModule" else value, kind
            )
            if package not in (None, api.package):
                raise TypeError(
                    f"`{type(value).__name__}` is a `{package}.{kind}`, and this Trainer is for `{api.package}`. Use"
                    f" `from {_IMPORTS[package]} import Trainer`, and take all of Lightning's names from `{package}`."
                )
    passed = {
        name: value
        for name, value in given.items()
        if value is not None and ("dataloaders" in name or name == "datamodule")
    }
    if len(passed) > 1 and any(is_instance_in_either(value, "LightningDataModule") for value in passed.values()):
        stock = (
            "`train_dataloader` or `val_dataloaders` to `trainer.fit(datamodule=...)`"
            if method == "fit"
            else f"both `trainer.{method}(dataloaders=..., datamodule=...)`"
        )
        raise api.Misconfiguration(
            f"You cannot pass {stock}. Found {' and '.join(f'`{name}`' for name in passed)}. Pass the DataModule alone,"
            f" as in `trainer.{method}(model, datamodule=dm)`, and return all loaders from its hooks; or pass only"
            " loaders."
        )
