"""A Trainer as the rest of the package sees it: typed questions and commands, in place of its private attributes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import torch
from torchmetrics import Metric

from lightning_data.checkpoint.tracker import Counters, LoggedSum
from lightning_data.connector.run import Placement, Run
from lightning_data.loaders.position import Position
from lightning_data.objects.metrics import metrics_in
from lightning_data.ranks.base import Ranks
from lightning_data.ranks.connect import connect, data_parallel_place, timeout_of
from lightning_data.trainer.names import Lightning

if TYPE_CHECKING:
    from lightning_data.trainer.loops.epoch_loop import EpochLoopMixin
    from lightning_data.trainer.loops.evaluation_loop import EvaluationLoopMixin
    from lightning_data.trainer.loops.fit_loop import FitLoopMixin
    from lightning_data.trainer.loops.results import ResultsMixin
    from lightning_data.trainer.preemption import Preemption, SignalsMixin
    from lightning_data.trainer.trainer import TrainerMixin


def adapter_of(trainer: object) -> "Adapter":
    return cast("TrainerMixin", trainer)._data_adapter


def _by_name(owners: Iterable[object]) -> dict[str, object]:
    """By class. Several callbacks may be of one, so the later ones are numbered."""
    named: dict[str, object] = {}
    for owner in owners:
        kind = type(owner).__name__
        earlier = sum(type(each).__name__ == kind for each in named.values())
        named[f"{kind}[{earlier}]" if earlier else kind] = owner
    return named


class Adapter:
    def __init__(self, trainer: "TrainerMixin", lightning: Lightning) -> None:
        self.trainer, self.lightning = trainer, lightning

    # The parts.

    @property
    def run(self) -> Run:
        return self.trainer.data_connector._run

    @property
    def running(self) -> bool:
        return self.trainer.data_connector._running

    @property
    def fit_loop(self) -> "FitLoopMixin":
        return cast("FitLoopMixin", self.trainer.fit_loop)

    @property
    def epoch_loop(self) -> "EpochLoopMixin":
        return cast("EpochLoopMixin", self.trainer.fit_loop.epoch_loop)

    @property
    def val_loop(self) -> "EvaluationLoopMixin":
        return cast("EvaluationLoopMixin", self.epoch_loop.val_loop)

    @property
    def training_results(self) -> "ResultsMixin":
        return cast("ResultsMixin", self.epoch_loop._results)

    @property
    def signals(self) -> "SignalsMixin":
        return cast("SignalsMixin", self.trainer._signal_connector)

    @property
    def preemption(self) -> "Preemption":
        return self.trainer._preemptions[-1]

    @property
    def module(self) -> Any:
        return self.trainer.lightning_module

    @property
    def datamodule(self) -> Any:
        return vars(self.trainer)["datamodule"]

    @property
    def callbacks(self) -> list[Any]:
        return vars(self.trainer)["callbacks"]

    @property
    def reloads_every(self) -> int:
        return vars(self.trainer)["reload_dataloaders_every_n_epochs"]

    @property
    def overfits(self) -> bool:
        return vars(self.trainer)["overfit_batches"] > 0 and self.trainer.state.fn != "validate"

    def parts(self) -> list[object]:
        """Those that get our subclasses."""
        trainer = self.trainer
        logging = self.epoch_loop, self.val_loop, trainer.validate_loop, trainer.test_loop
        others = trainer._data_connector, trainer._checkpoint_connector, trainer.fit_loop, trainer.predict_loop
        return [*others, trainer._signal_connector, *logging, *(loop._results for loop in logging)]

    # For the connector.

    @property
    def current_epoch(self) -> int:
        return self.trainer.current_epoch

    @property
    def timeout(self) -> float | None:
        return timeout.total_seconds() if (timeout := timeout_of(self.trainer.strategy)) else None

    def loader_sources(self) -> list[object]:
        """What was passed to ``fit`` for each stage, or else the owner of its hook."""
        return [loop._data_source.instance for loop in (self.fit_loop, self.val_loop)]

    def placement(self) -> Placement:
        chosen = self.trainer._accelerator_connector
        rank, replicas = data_parallel_place(self.trainer.strategy, chosen.is_distributed)
        split = chosen.use_distributed_sampler and (replicas == 1 or bool(self.trainer.distributed_sampler_kwargs))
        return Placement(rank, replicas, split, chosen.is_distributed)

    def connect(self) -> Ranks:
        return connect(self.trainer.strategy)

    def process(self, loader: Any) -> Any:
        self.lightning.seed_workers(loader, self.trainer.global_rank)
        return self.trainer.strategy.process_dataloader(loader)

    def users_owners(self, *hooks: str, datamodule: bool = False) -> list[Any]:
        """The module and callbacks in which the user has written one of these hooks."""
        owners = [self.module, *self.callbacks, *[self.datamodule] * (datamodule and self.datamodule is not None)]
        return [
            owner
            for owner in owners
            if any(hasattr(owner, hook) and self.lightning.is_users(owner, hook) for hook in hooks)
        ]

    @property
    def running_hook(self) -> str | None:
        return self.module._current_fx_name

    @contextmanager
    def as_in_hook(self, name: str) -> Iterator[None]:
        """So that ``self.log`` works."""
        outer, self.module._current_fx_name = self.module._current_fx_name, name
        try:
            yield
        finally:
            self.module._current_fx_name = outer

    # For the tracker.

    @property
    def epoch(self) -> int:
        """The one that is under way or comes next. `current_epoch` lags behind it in ``on_train_epoch_end``."""
        return vars(self.trainer.fit_loop.epoch_progress.current)["processed"]

    @property
    def device(self) -> torch.device:
        return self.trainer.strategy.root_device

    @property
    def optimizes_by_hand(self) -> bool:
        return not self.module.automatic_optimization

    def counters(self) -> Counters:
        fit: Any = self.trainer.fit_loop
        loop = fit.epoch_loop
        batches, epoch = loop.batch_progress, fit.epoch_progress.current.processed
        done, total = batches.current.processed, batches.total.processed
        return Counters(epoch, done, total, loop._batches_that_stepped, loop.global_step)

    def is_accumulating(self) -> bool:
        return self.epoch_loop._should_accumulate()

    def validation_is_scheduled(self) -> bool:
        return self.epoch_loop.validation_is_scheduled()

    def logged_sums(self) -> Sequence[LoggedSum]:
        return self.training_results.sums()

    def metrics(self) -> Mapping[str, Metric]:
        """Those of the model and the callbacks, under names that are the same on all ranks and in every run."""
        others = _by_name(each for each in (self.datamodule, *self.callbacks) if each is not None)
        return metrics_in(self.module, others, stop=self.trainer)

    def epoch_end_owners(self) -> Mapping[str, object]:
        owners = _by_name(self.users_owners("on_train_epoch_end"))
        return {"self" if owner is self.module else name: owner for name, owner in owners.items()}

    def loader_generators(self) -> Mapping[str, Mapping[str, Any]]:
        return {stage: runner.generators() for stage, runner in self.run.runners.items()}

    def next_starts(self) -> Sequence[Position]:
        return list(runner.starts) if (runner := self.run.runners.get("train")) else ()

    # For saving and resuming.

    @property
    def monitored_values(self) -> dict[str, Any]:
        return self.trainer._logger_connector._callback_metrics  # the public property would compute: a collective

    def unapplied_batches(self, total_batches: int) -> int:
        """Those whose gradients DeepSpeed held at that count. Its windows run on over epochs, unlike Lightning's."""
        strategy = self.trainer.strategy
        if not isinstance(strategy, self.lightning.strategies.DeepSpeedStrategy):
            return 0
        since = self.counters().total_batches - total_batches
        return (getattr(strategy.model, "micro_steps", since) - since) % self.trainer.accumulate_grad_batches

    def reloaded_in(self) -> dict[str, float]:
        return {"train": self.fit_loop._last_train_dl_reload_epoch, "val": self.val_loop._last_val_dl_reload_epoch}

    @contextmanager
    def as_in_epoch(self, epoch: int) -> Iterator[None]:
        current = self.trainer.fit_loop.epoch_progress.current
        now, current.completed = current.completed, epoch
        try:
            yield
        finally:
            current.completed = now

    def set_counters(self, epoch: int, total_batches: int, logged_steps: int) -> None:
        fit, loop = self.fit_loop, self.epoch_loop
        for tracker in (fit.epoch_progress.total, fit.epoch_progress.current):
            vars(tracker).update(dict.fromkeys(vars(tracker), epoch))
        vars(loop.batch_progress.total).update(dict.fromkeys(vars(loop.batch_progress.total), total_batches))
        loop._batches_that_stepped = logged_steps

    def set_batch(self, batch: int, total_batches: int, is_last: bool) -> None:
        batches = self.epoch_loop.batch_progress
        for tracker, count in ((batches.current, batch), (batches.total, total_batches)):
            vars(tracker).update(dict.fromkeys(vars(tracker), count))
        batches.is_last_batch = is_last

    def bypass_restart(self) -> None:
        """Not through the ``restarting`` setter, which forces True under ``max_steps``."""
        for loop in (self.fit_loop, self.epoch_loop, self.val_loop):
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False

    def take_stock_states(self) -> list[Any]:
        """Stock Lightning stores rank 0's state of each loader that has one."""
        states, self.fit_loop._combined_loader_states_to_load = self.fit_loop._combined_loader_states_to_load, []
        return states

    def skip_epoch_end(self) -> None:
        """What Lightning does at an epoch's end, less its hooks."""
        self.trainer._logger_connector.epoch_end_reached()
        self.trainer._logger_connector.reset_results()
        self.fit_loop.epoch_progress.increment_processed()
        self.fit_loop.epoch_progress.increment_completed()

    def after_batch_hooks(self) -> tuple[object, str]:
        """A method that Lightning calls right after the module's ``on_train_batch_end``."""
        return self.trainer._logger_connector, "on_batch_end"

    # For the loops.

    @property
    def validates_by_time(self) -> bool:
        return vars(self.trainer).get("_val_check_time_interval") is not None

    @property
    def validation_interval(self) -> int | float | None:
        """``val_check_interval`` in batches or as a fraction. Lightning does not set it if it is a time."""
        return None if self.validates_by_time else self.trainer.val_check_interval

    def start_validation_clock(self, now: float) -> None:
        vars(self.trainer).update(_train_start_time=now, _last_val_time=now)

    @property
    def evaluation_loop(self) -> "EvaluationLoopMixin":
        return cast("EvaluationLoopMixin", self.trainer._evaluation_loop)

    def profile_fetches(self, fetcher: Any, start: Callable[[], None], stop: Callable[[], None]) -> None:
        fetcher._start_profiler, fetcher._stop_profiler = start, stop
