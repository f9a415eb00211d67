"""The loop over epochs: when training loaders are built, and how long an epoch is."""

import math
import time
from contextlib import nullcontext
from typing import Any

from lightning_data.integration.building import build
from lightning_data.integration.hooks import forgiving_epoch_end
from lightning_data.integration.host import run_of
from lightning_data.integration.progress import Next, Progress
from lightning_data.integration.resuming import Resume
from lightning_data.integration.turns import Turns
from lightning_data.loaders.epoch import epoch_length
from lightning_data.loaders.passes import EmptyLoaderError


class FitLoopMixin:
    trainer: Any
    epoch_loop: Any
    epoch_progress: Any
    max_batches: float
    _combined_loader: Any
    _data_fetcher: Any
    _data_source: Any
    _should_reload_train_dl: bool

    progress: Progress
    resume: Resume | None = None
    fitting = False  # `fit` has begun in this process
    caps: list[int | None]  # each loader's length on the rank where it is shortest
    full_length: float  # of the epoch, in steps
    limited_length: float | None = None
    reentered = False  # the epoch's batches all ran before the resume

    def adopted(self) -> None:
        self.progress = Progress(self.trainer)

    def run(self) -> None:
        if self.resume is not None:
            self.resume.before_run()
        super().run()  # type: ignore[misc]

    @property
    def done(self) -> bool:
        if self.resume is not None and self.resume.next is Next.VALIDATION:
            return False  # even at `max_steps`
        return super().done  # type: ignore[misc]

    def setup_data(self) -> None:
        trainer = self.trainer
        if self._combined_loader is not None and not self._should_reload_train_dl:
            return
        if trainer.limit_train_batches == 0 or not trainer._api.is_overridden(
            "training_step", trainer.lightning_module
        ):
            return
        random = self.progress.random()
        self._combined_loader = build(trainer, "train", self._data_source, pad=True)
        self.progress.build_random = self.progress.if_drawn(random)
        self._last_train_dl_reload_epoch = trainer.current_epoch
        self._data_fetcher = trainer._api.select_fetcher(trainer, trainer._api.RunningStage.TRAINING)
        self._data_fetcher.setup(Turns())
        self.limited_length = None
        self.measure()
        if trainer._val_check_time_interval is not None:
            trainer._train_start_time = trainer._last_val_time = time.monotonic()
        if trainer.loggers and self.max_batches < trainer.log_every_n_steps and not trainer.fast_dev_run:
            trainer._api.warn(
                f"The number of training batches ({self.max_batches}) is smaller than the logging interval"
                f" Trainer(log_every_n_steps={trainer.log_every_n_steps}). Set a lower value for log_every_n_steps if"
                " you want to see logs for the training epoch.",
                category=trainer._api.PossibleUserWarning,
            )

    def measure(self) -> None:
        """A collective. Reads the loaders' lengths, and tells the Trainer if the epoch's has changed."""
        trainer, loaders = self.trainer, self._combined_loader
        own = [feed.length() for feed in loaders.feeds]
        agreed = run_of(trainer).ranks.all_reduce_max([1 if length is None else -length for length in own])
        self.caps = [None if length > 0 else -length for length in agreed]
        for feed, cap in zip(loaders.feeds, self.caps, strict=True):
            if cap == 0:
                lengths = run_of(trainer).ranks.gather(feed.length())
                where = f" on rank {lengths.index(0)}" if any(lengths) else ""
                raise EmptyLoaderError(
                    f"{feed.name} is empty{where}: its length is 0. Check the dataset's path and filters. With"
                    f" `drop_last=True` it needs at least `batch_size` samples for each of the {feed.context.replicas}"
                    " rank(s). To skip training on purpose, pass `limit_train_batches=0`."
                )
        lengths = [feed.cycle_to or cap or math.inf for feed, cap in zip(loaders.feeds, self.caps, strict=True)]
        self.full_length = epoch_length(loaders.feeds, lengths, loaders._mode)
        stage = trainer._api.RunningStage.TRAINING
        limited = trainer._api.parse_limit(stage, self.full_length, trainer.limit_train_batches)
        if limited != self.limited_length:  # otherwise what the user may have set by hand stands
            self.max_batches = self.limited_length = limited
            self._schedule_validation()

    def _schedule_validation(self) -> None:
        """Lightning's rule, which it applies only when it builds the loaders."""
        trainer, length = self.trainer, self.max_batches
        if trainer._val_check_time_interval is not None:
            trainer.val_check_batch = None
        elif isinstance(interval := trainer.val_check_interval, int):
            trainer.val_check_batch = interval
            if interval > length and trainer.check_val_every_n_epoch is not None and trainer.limit_val_batches > 0:
                if not self.progress.started:  # a later, shorter epoch just goes without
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
            raise trainer._api.Misconfiguration(
                "When using an IterableDataset for `train_dataloader`, `Trainer(val_check_interval)` must be time"
                f" based, `1.0` or an int, not {interval}: the loader has no length. Pass the number of batches between"
                " checks."
            )

    def stretch(self) -> None:
        """The epoch has one more batch than its length said."""
        if self.trainer.val_check_batch == self.max_batches and isinstance(self.trainer.val_check_interval, float):
            self.trainer.val_check_batch += 1
        self.max_batches += 1
        self.limited_length = None

    def on_advance_start(self) -> None:
        resume, progress = self.resume, self.progress
        if resume is None:
            self.setup_data()
        self.reentered = resume is not None and resume.finished
        if not self.reentered:
            for feed in self._combined_loader.feeds:
                feed.set_epoch(self.epoch_progress.current.processed)
        self.measure()
        with nullcontext() if resume is None else resume.starting_epoch():
            progress.started, progress.fixed = True, progress.mark(Next.EPOCH)
            random = progress.fixed.random
            self._combined_loader.hide_once()
            super().on_advance_start()  # type: ignore[misc]
            progress.epoch_random = progress.if_drawn(random)

    def on_advance_end(self) -> None:
        self.progress.ending = True
        with self.epoch_loop.val_loop.gathering_unevenly():
            with forgiving_epoch_end(self.trainer) if self.reentered else nullcontext():
                super().on_advance_end()  # type: ignore[misc]
        self.progress.ending = False
