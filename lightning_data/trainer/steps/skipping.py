"""Serves ``skip_steps``: passes over the batches of accumulation windows, as if the loop had run them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from lightning_data.checkpoint.step_log import Skip, StepLog
from lightning_data.checkpoint.tracker import Tracker
from lightning_data.objects.overrides import override_method
from lightning_data.trainer.adapter import Adapter
from lightning_data.trainer.fetcher_source import takes_iterator
from lightning_data.trainer.loops.epoch_data import EpochData


def chooses_own_steps(adapter: Adapter) -> bool:
    """Returns whether the module decides how many batches an optimizer step takes."""
    return not adapter.module.automatic_optimization or takes_iterator(adapter.module.training_step)


def check_skips(adapter: Adapter, log: StepLog) -> None:
    """Refuses ``skip_steps`` where it cannot work, and warns of each entry that comes too late."""
    skips, now = adapter.run.options.skip_steps, adapter.epoch_loop.global_step
    if skips and chooses_own_steps(adapter):
        raise ValueError(
            "`DataOptions(skip_steps=...)` cannot work under manual optimization or with `dataloader_iter`, since only"
            " your `training_step` knows which batches an optimizer step takes. Return from it early for the batches"
            " that you want to leave out."
        )
    for at, wanted in skips.items():
        if at <= now and (done := log.skipped_at(at)) != wanted and (at < now or done > wanted):
            adapter.lightning.warn(
                f"`skip_steps={{{at}: {wanted}}}` comes too late and is ignored: the run is at step {now}, and has"
                f" skipped {done} steps at step {at}. Resume from a checkpoint of step {at} or earlier, or take the"
                " entry out."
            )


@contextmanager
def without_monitors(adapter: Adapter, log: StepLog) -> Iterator[None]:
    """Keeps callbacks from judging an epoch by a validation that a skip has put off. They would read an old value."""
    trainer = adapter.trainer
    with ExitStack() as stack:
        if log.owes_validation(trainer.global_step):
            for callback in (*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks):
                if getattr(callback, "monitor", None) is not None:
                    stack.enter_context(override_method(callback, "on_train_epoch_end", lambda *_: None))
        yield


@dataclass(frozen=True)
class Skipper:
    adapter: Adapter
    tracker: Tracker
    data: EpochData
    is_validation_due: Callable[[], bool]  # after the batch that the loop's counters name

    def skip_window(self) -> int:
        """Passes over the batches of one optimizer step, and returns their number, which is 0 if none was left.

        The tracker learns of them only at the window's end, so that a checkpoint holds all of it or none.
        """
        adapter, tracker, loop = self.adapter, self.tracker, self.adapter.epoch_loop
        start, batches, due = adapter.counters(), 0, False
        tracker.step_starting(opens_window=True)
        while (step := self.data.pass_over()) is not None:
            batches += 1
            adapter.set_batch(start.batch + batches, start.total_batches + batches, step.last)
            due = due or self._falls_due()
            if not loop._should_accumulate() or loop._num_ready_batches_reached():
                break
        done = tracker.steps.skips.get(start.optimizer_steps, Skip())
        if step is not None:
            positions, steps = step.positions, done.steps + (0 if loop._should_accumulate() else 1)
        elif batches or self._has_skipped_here(start.optimizer_steps, start.batch):  # the data ends unannounced
            self.data.close()
            positions, steps = adapter.run.runners["train"].starts, done.steps
            loop.batch_progress.is_last_batch = True
            due = due or self._falls_due()
        else:
            return 0
        tracker.batch_taken(positions, loop.batch_progress.is_last_batch)
        tracker.steps.skips[start.optimizer_steps] = Skip(steps, done.owes_validation or due)
        tracker.steps.start_over(adapter.counters(), adapter.trainer.accumulate_grad_batches, positions)
        tracker.step_ended(counted=True)
        return batches

    def _falls_due(self) -> bool:
        """Returns whether a validation would come now. One by the clock comes after the next step by itself."""
        return not self.adapter.validates_by_time and self.is_validation_due()

    def _has_skipped_here(self, step: int, batch: int) -> bool:
        """Returns whether the epoch's latest batch was passed over, and not trained on."""
        log = self.tracker.steps
        return bool(batch and step in log.skips and log.origin and log.origin[:2] == (step, batch))
