"""Brings a new run to a checkpoint's point.

Lightning's restart logic changes in most releases, so it is bypassed: the counters are set to the start of the
epoch, its flags are cleared, and the position is applied once the epoch has started.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_data.connector.hook_inputs import names_used
from lightning_data.integration.buffers import restore_buffers
from lightning_data.integration.hooks import checkpointed_state_kept
from lightning_data.integration.host import run_of
from lightning_data.integration.metric_states import restore_states
from lightning_data.integration.progress import Next, RandomState
from lightning_data.loaders import stored
from lightning_data.loaders.feed import Feed
from lightning_data.loaders.passes import RESUME_CURE


def set_count(tracker: Any, count: int) -> None:
    for name in vars(tracker):
        setattr(tracker, name, count)


@contextmanager
def as_in_epoch(trainer: Any, epoch: int) -> Iterator[None]:
    current = trainer.fit_loop.epoch_progress.current
    now = current.completed
    current.completed = epoch
    try:
        yield
    finally:
        current.completed = now


def _user_loads(trainer: Any) -> bool:
    """Whether hooks of the user's get to see the checkpoint."""
    owners = trainer.lightning_module, trainer.datamodule, *trainer.callbacks
    return any(names_used(owner, "on_load_checkpoint", "load_state_dict") for owner in owners)


class Resume:
    def __init__(self, trainer: Any, state: dict[str, Any]) -> None:
        self.state, self._trainer = state, trainer
        self.next, self.epoch, self.batch = Next(state["next"]), state["epoch"], state["batch"]
        self.inside = self.next not in (Next.EPOCH, Next.EPOCH_END)
        self.finished: bool = state["finished"]
        run, fit, records = run_of(trainer), trainer.fit_loop, state["ranks"]
        self.skips = self.inside and not self.finished and run.options.resume_from_next_epoch
        if self.skips:
            self.finished, self.next = True, Next.VALIDATION if trainer.val_check_interval == 1.0 else Next.BATCH
        self._own = records[run.ranks.rank] if run.ranks.rank < len(records) else None
        self._any = self._own or next(filter(None, records))
        self._random = self._stored_random("random")
        if state["seed"] is not None:
            own_seed = (
                self._own["seed"] if self._own else self._any["seed"] if self._any["seed"] == state["seed"] else None
            )
            run.seeds = state["seed"], trainer._host.own_seed() if own_seed is None else own_seed
        for tracker in (fit.epoch_progress.total, fit.epoch_progress.current):
            set_count(tracker, self.epoch)
        loop = fit.epoch_loop
        set_count(loop.batch_progress.total, state["total_batches"])
        loop._batches_that_stepped = state["logged_steps"]
        # Lightning resets these at an epoch's start.
        self._trackers = [
            loop.scheduler_progress,
            loop.automatic_optimization.optim_progress,
            loop.val_loop.batch_progress,
        ]
        self._counts = copy.deepcopy([tracker.state_dict() for tracker in self._trackers])
        fit._combined_loader_states_to_load = []
        loop.val_loop.built_in_epoch = self._built_in("val")

    def _stored_random(self, name: str) -> RandomState | None:
        state = self._own and self._own[name]
        return RandomState.decode(state, self._trainer.strategy.root_device) if state else None

    def _restore(self, random: RandomState | None) -> None:
        if random is not None:
            random.restore(self._trainer.strategy.root_device)

    def _built_in(self, stage: str) -> int | None:
        """The epoch whose loaders the reload schedule still uses, if any."""
        built, every = self.state["built_in_epoch"][stage], self._trainer.reload_dataloaders_every_n_epochs
        return (
            built
            if every and built >= 0 and (self.epoch - built < every or (self.inside and stage == "train"))
            else None
        )

    def before_run(self) -> None:
        trainer, fit = self._trainer, self._trainer.fit_loop
        for loop in (fit, fit.epoch_loop, fit.epoch_loop.val_loop):
            # Not through the `restarting` setter, which forces True under `max_steps`.
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False
        device = trainer.strategy.root_device
        metrics = {name: torch.tensor(value, device=device) for name, value in self._any["metrics"].items()}
        trainer._logger_connector._callback_metrics.update(metrics)
        if self.next is Next.EPOCH_END and not fit.done:
            configs = [config for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]
            if all(config.monitor in metrics for config in configs):
                with as_in_epoch(trainer, self.epoch - 1):
                    fit.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        self._build()
        if fit._combined_loader is not None and not self._reloaded:
            user_loads = _user_loads(trainer)
            for feed, record in zip(fit._combined_loader.feeds, self._records(), strict=False):
                stored.restore_seeds(feed, record, user_loads)

    def _build(self) -> None:
        trainer, fit = self._trainer, self._trainer.fit_loop
        built = self._built_in("train")
        reloads = bool(trainer.reload_dataloaders_every_n_epochs)
        self._reloaded = reloads and built is None
        random = self._stored_random("build_random")
        if (reloads and fit._last_train_dl_reload_epoch != built) or (
            random and not random.same_as(fit.progress.build_random)
        ):
            fit._combined_loader = None  # built early, for an estimate
        if self._reloaded:
            self._restore(self._random)
            fit.setup_data()
            self._random = self._random and fit.progress.random()
        else:
            self._restore(random)
            with as_in_epoch(trainer, self.epoch if built is None else built):
                fit.setup_data()

    def _records(self) -> list[dict[str, Any]]:
        if self._own is not None:
            return list(self._own["loaders"])
        return [stored.for_another_rank(record) for record in self._any["loaders"]]

    @contextmanager
    def starting_epoch(self) -> Iterator[None]:
        """Around ``on_train_epoch_start``. Inside an epoch it runs again, for what it does to the data."""
        if not self.inside:
            self._restore(self._random)
            yield
            return
        self._restore(self._stored_random("epoch_random"))
        with checkpointed_state_kept(self._trainer):
            yield

    def position(self, feeds: list[Feed], length: float) -> None:
        """Sets where each loader starts, and the loop's count of batches to match."""
        loop, records = self._trainer.fit_loop.epoch_loop, self._records()
        if len(records) != len(feeds) and self.inside and not self.finished:
            raise RuntimeError(
                f"Cannot resume inside the epoch: the number of training loaders was {len(records)} and is now"
                f" {len(feeds)}. {RESUME_CURE}"
            )
        if len(records) == len(feeds) and not (self._reloaded or self.skips):
            reshaped = [stored.restore_position(feed, record) for feed, record in zip(feeds, records, strict=True)]
            if any(reshaped) and length != float("inf"):
                self.batch = self._batches_done(feeds, length)
        if self.inside:
            for tracker, counts in zip(self._trackers, self._counts, strict=True):
                tracker.load_state_dict(counts)
            set_count(loop.batch_progress.current, self.batch)
            loop.batch_progress.is_last_batch = self.finished
            loop._results.restore_sums(self._trainer, self._any["sums"])
            restore_states(self._trainer.lightning_module, self._any["metric_states"])
            if not self.skips:
                restore_buffers(self._trainer.lightning_module, self.state["buffers"])
            self._restore(self._random)
        if self.skips:
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def _batches_done(self, feeds: list[Feed], length: float) -> int:
        """In steps of the new shape: the epoch's length less what remains."""
        left = [
            0 if feed.start.cycle else feed.ordering.steps(feed.start.entries or 0) or 0
            for feed in feeds
            if feed.ordering is not None and feed.cycle_to is None
        ]
        if not left:
            return int(self.batch)
        return max(int(length) - (min if self._trainer.fit_loop._combined_loader._mode == "min_size" else max)(left), 0)
