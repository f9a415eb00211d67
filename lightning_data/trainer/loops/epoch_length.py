"""Measures how long a training epoch is, and schedules its validations."""

import math
from typing import Any

from lightning_data.connector.runner import StageRunner
from lightning_data.iteration.modes import epoch_length
from lightning_data.loaders.batch import EmptyLoaderError
from lightning_data.trainer.adapter import Adapter


class EpochLength:
    """Keeps the length for one build of the loaders. As on stock, ``limit_train_batches`` counts as of that build."""

    def __init__(self, adapter: Adapter, runner: StageRunner) -> None:
        self._adapter, self._runner = adapter, runner
        self._limit = adapter.trainer.limit_train_batches
        self.full = math.inf  # in steps
        self.limited: float | None = None
        self.empty: EmptyLoaderError | None = None

    @property
    def limit(self) -> float:
        """The most steps that the epoch may have, however long its data turns out to be."""
        if isinstance(self._limit, int):
            return self._limit
        return math.inf if self._limit == 1.0 else self.limited or self._adapter.trainer.fit_loop.max_batches

    def measure(self, first: bool = False) -> None:
        """Reads the loaders' lengths, and tells the Trainer if the epoch's has changed. A collective."""
        adapter, loaders, ranks = self._adapter, self._runner.loaders, self._adapter.run.ranks
        own = [loader.length() for loader in loaders]
        agreed = ranks.all_reduce_max([1 if length is None else -length for length in own])
        shortest, self.empty = [math.inf if length > 0 else -length for length in agreed], None
        if 0 in shortest:  # `on_train_epoch_start` may yet fill it
            loader = loaders[at := shortest.index(0)]
            lengths = ranks.gather(own[at])
            self.empty = EmptyLoaderError(
                f"{loader.name} is empty{f' on rank {lengths.index(0)}' if any(lengths) else ''}: its length is 0."
                " Check the dataset's path and filters. With `drop_last=True` it needs at least `batch_size` samples"
                f" for each of the {loader.context.replicas} rank(s). To skip training on purpose, pass"
                " `limit_train_batches=0`."
            )
            return
        lengths_ = [loader.cycle_to or length for loader, length in zip(loaders, shortest, strict=True)]
        self.full = epoch_length(loaders, lengths_, self._runner.mode)
        limited = adapter.lightning.parse_limit(adapter.lightning.RunningStage.TRAINING, self.full, self._limit)
        if limited != self.limited:  # otherwise what a callback may have set by hand stands
            adapter.trainer.fit_loop.max_batches = self.limited = limited
            self._schedule_validation(first)

    def _schedule_validation(self, first: bool) -> None:
        """Sets ``val_check_batch`` by Lightning's rule, which Lightning applies only when it builds the loaders."""
        trainer: Any = self._adapter.trainer
        length, interval = self._adapter.trainer.fit_loop.max_batches, self._adapter.validation_interval
        if interval is None:
            trainer.val_check_batch = None
        elif isinstance(interval, int):
            trainer.val_check_batch = interval
            by_epoch = trainer.check_val_every_n_epoch is not None and trainer.limit_val_batches > 0
            if interval > length and by_epoch and first:  # a later, shorter epoch just goes without
                raise ValueError(
                    f"`val_check_interval` ({interval}) must be less than or equal to the number of the training"
                    f" batches ({length}). To count over epochs, set `check_val_every_n_epoch=None`. To turn"
                    " validation off, set `limit_val_batches=0`."
                )
        elif length != math.inf:
            trainer.val_check_batch = max(int(length * interval), 1)
        elif interval == 1.0:
            trainer.val_check_batch = math.inf
        else:
            raise self._adapter.lightning.Misconfiguration(
                "When using an IterableDataset for `train_dataloader`, `Trainer(val_check_interval)` must be time"
                f" based, `1.0` or an int, not {interval}: the loader has no length. Pass the number of batches between"
                " checks."
            )

    def make_room(self, batches: int) -> None:
        """Lengthens the epoch to this many batches, whatever its length said, unless that was set by hand."""
        trainer, fit = self._adapter.trainer, self._adapter.trainer.fit_loop
        if batches > fit.max_batches >= (self.limited or 0):
            if trainer.val_check_batch == fit.max_batches and isinstance(self._adapter.validation_interval, float):
                trainer.val_check_batch = batches
            fit.max_batches, self.limited = batches, None

    def __reduce__(self) -> Any:
        return type(None), ()
