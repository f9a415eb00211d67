"""Reads and writes a Trainer's private state, and holds its current run. It knows only Lightning's own classes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torchmetrics import Metric

from lightning_data.checkpoint.tracker import Counters
from lightning_data.objects.metrics import metrics_in
from lightning_data.options import DataOptions
from lightning_data.ranks.connect import data_parallel_place
from lightning_data.trainer.names import EpochLoopBase, Lightning, TrainerBase
from lightning_data.trainer.run import Placement, Run


def adapter_of(trainer: Any) -> "Adapter":
    return trainer._data_adapter


def _by_class_name(owners: Iterable[object]) -> dict[str, object]:
    """Names each object after its class, with a number for the later ones of the same class."""
    named: dict[str, object] = {}
    for owner in owners:
        kind = type(owner).__name__
        earlier = sum(type(each).__name__ == kind for each in named.values())
        named[f"{kind}[{earlier}]" if earlier else kind] = owner
    return named


class _PicklableExitStack(ExitStack):
    def __reduce__(self) -> Any:
        return _PicklableExitStack, ()


class Adapter:
    def __init__(self, trainer: TrainerBase, lightning: Lightning, options: DataOptions, loaders_class: type) -> None:
        self.trainer, self.lightning = trainer, lightning
        self.loaders_class = loaders_class  # our subclass of this package's CombinedLoader
        self.run, self.running = Run(options), False  # between runs, `run` is the latest
        self.setup_scope = _PicklableExitStack()  # ends when a run's loop starts
        self.launching_fit = False  # this process has started ranks for `fit`, and is not one of them

    @property
    def epoch_loop(self) -> EpochLoopBase:
        return self.trainer.fit_loop.epoch_loop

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
    def device(self) -> torch.device:
        return self.trainer.strategy.root_device

    @property
    def reloads_every(self) -> int:
        return vars(self.trainer)["reload_dataloaders_every_n_epochs"]

    @property
    def validates_by_time(self) -> bool:
        return vars(self.trainer).get("_val_check_time_interval") is not None

    @property
    def validation_interval(self) -> int | float | None:
        """``val_check_interval`` in batches or as a fraction, or None if it is a time."""
        return None if self.validates_by_time else self.trainer.val_check_interval

    def loader_sources(self) -> list[object]:
        """Returns, for training and validation, what was passed to ``fit`` or else the owner of the loader hook."""
        return [loop._data_source.instance for loop in (self.trainer.fit_loop, self.epoch_loop.val_loop)]

    def placement(self) -> Placement:
        chosen = self.trainer._accelerator_connector
        rank, replicas = data_parallel_place(self.trainer.strategy, chosen.is_distributed)
        split = chosen.use_distributed_sampler and (replicas == 1 or bool(self.trainer.distributed_sampler_kwargs))
        return Placement(rank, replicas, split, chosen.is_distributed)

    def process(self, loader: Any) -> Any:
        """Gives a loader Lightning's ``worker_init_fn``, and lets the strategy wrap it."""
        self.lightning.seed_workers(loader, self.trainer.global_rank)
        return self.trainer.strategy.process_dataloader(loader)

    def metrics(self) -> Mapping[str, Metric]:
        """Returns the metrics of the model, DataModule and callbacks, under names that hold on all ranks and runs."""
        others = _by_class_name(each for each in (self.datamodule, *self.callbacks) if each is not None)
        return metrics_in(self.module, others, stop=self.trainer)

    @property
    def monitored_values(self) -> dict[str, Any]:
        return self.trainer._logger_connector._callback_metrics  # the public property would compute: a collective

    # Hooks.

    def users_owners(self, *hooks: str, datamodule: bool = False) -> list[Any]:
        """Returns the module and callbacks in which the user has written one of these hooks."""
        owners = [self.module, *self.callbacks]
        if datamodule:
            owners.append(self.datamodule)
        return [owner for owner in owners if any(self.lightning.is_users(owner, hook) for hook in hooks)]

    def epoch_end_owners(self) -> Mapping[str, object]:
        owners = _by_class_name(self.users_owners("on_train_epoch_end"))
        return {"self" if owner is self.module else name: owner for name, owner in owners.items()}

    @property
    def running_hook(self) -> str | None:
        return self.module._current_fx_name

    @contextmanager
    def as_in_hook(self, name: str) -> Iterator[None]:
        """Tells Lightning that this hook is running, so that ``self.log`` works."""
        outer, self.module._current_fx_name = self.module._current_fx_name, name
        try:
            yield
        finally:
            self.module._current_fx_name = outer

    # The training loop's counters.

    @property
    def epoch(self) -> int:
        """The epoch that is under way or comes next. `current_epoch` lags behind it in ``on_train_epoch_end``."""
        return vars(self.trainer.fit_loop.epoch_progress.current)["processed"]

    def counters(self) -> Counters:
        fit: Any = self.trainer.fit_loop
        loop = fit.epoch_loop
        batches, epoch = loop.batch_progress, fit.epoch_progress.current.processed
        done, total = batches.current.processed, batches.total.processed
        return Counters(epoch, done, total, loop._batches_that_stepped, loop.global_step)

    @contextmanager
    def as_in_epoch(self, epoch: int) -> Iterator[None]:
        current = self.trainer.fit_loop.epoch_progress.current
        now, current.completed = current.completed, epoch
        try:
            yield
        finally:
            current.completed = now

    def set_counters(self, epoch: int, total_batches: int, logged_steps: int) -> None:
        epochs, loop = self.trainer.fit_loop.epoch_progress, self.epoch_loop
        _set_all(epochs.total, epoch)
        _set_all(epochs.current, epoch)
        _set_all(loop.batch_progress.total, total_batches)
        loop._batches_that_stepped = logged_steps

    def set_batch(self, batch: int, total_batches: int, is_last: bool) -> None:
        batches = self.epoch_loop.batch_progress
        _set_all(batches.current, batch)
        _set_all(batches.total, total_batches)
        batches.is_last_batch = is_last


def _set_all(counts: object, value: int) -> None:
    vars(counts).update(dict.fromkeys(vars(counts), value))
