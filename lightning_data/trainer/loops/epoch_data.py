"""Passes one epoch's steps to the fetcher, and tells the tracker of each."""

from collections.abc import Iterator
from typing import Any

from lightning_data.checkpoint.tracker import Tracker
from lightning_data.iteration.combined import CombinedIterator, StepBatch
from lightning_data.loaders.batch import EmptyLoaderError
from lightning_data.randomness.global_rng import expect_no_draws
from lightning_data.trainer.adapter import Adapter
from lightning_data.trainer.combined_loader import LoadersMixin
from lightning_data.trainer.fetcher_source import takes_iterator
from lightning_data.trainer.loops.epoch_length import EpochLength


class EpochData:
    def __init__(
        self,
        adapter: Adapter,
        tracker: Tracker,
        loaders: LoadersMixin,
        length: EpochLength,
        steps: CombinedIterator | None,
    ) -> None:
        self._adapter, self._tracker, self._loaders, self._length = adapter, tracker, loaders, length
        self._steps = steps  # None if all ran before the checkpoint
        self.taken = 0  # steps, in this process
        self.ran_out = False  # the data ended with no batch marked as the last

    def __iter__(self) -> Iterator[StepBatch]:
        steps, length = self._steps, self._length
        for step in steps or ():
            expect_no_draws(None)
            self.taken += 1
            if not step.last:
                length.make_room(step.number + 2)
            if step.data[0] is None and self._loaders.nested(step.data) is None:  # Lightning will skip the step
                self._skip_together(step)
            else:
                self._adapter.run.skipped_steps.take()
            self._tracker.batch_taken(step.positions, step.last)
            yield step
            if step.last:
                return
            del step
        if steps is not None and steps.number:
            self.ran_out = True
        elif steps is not None:
            self._report_empty_epoch(steps)

    def pass_over(self) -> StepBatch | None:
        """Takes a step that will not be trained on, or returns None if the data has run out."""
        step = None if self._steps is None else self._steps.pass_over()
        if step is not None and not step.last:
            self._length.make_room(step.number + 2)
        return step

    def _skip_together(self, step: StepBatch) -> None:
        run = self._adapter.run
        if not takes_iterator(self._adapter.module.training_step) and not run.skipped_steps.skip():
            name = self._loaders.runner.loaders[0].name
            run.ranks.setting_up(f"loading {name}")
            raise RuntimeError(
                f"Batch {step.number} of {name} is None on rank {run.ranks.rank} but not on all ranks, which would"
                " wait for each other for ever. Let the dataset raise for a sample that it cannot read, rather than"
                " filter those out in `collate_fn`, and pass `Trainer(data=DataOptions(max_bad_samples=...))`."
            )

    def _report_empty_epoch(self, steps: CombinedIterator) -> None:
        names = " or ".join(loader.name for loader in steps.empty_loaders())
        if not self._adapter.counters().total_batches:
            raise EmptyLoaderError(
                f"{names} is empty: it gave no batch. Check its source and filters; with `drop_last=True`, each worker"
                " needs a full batch. To skip training on purpose, pass `limit_train_batches=0`."
            )
        self._loaders.runner.loaders[0].context.warn(
            "empty",
            f"{names} gave no batch in epoch {self._adapter.trainer.current_epoch}. If it is a generator, it can be"
            " read only once: use a `DataLoader`, or an object whose `__iter__` starts over.",
        )

    def give_back(self) -> None:
        if self._steps is not None:
            self._steps.give_back()

    def close(self) -> None:
        if self._steps is not None:
            self._loaders.runner.end_epoch(self._steps.close())

    def __reduce__(self) -> Any:
        return type(None), ()
