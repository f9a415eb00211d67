"""Extends the validation and test loop, so that each sample counts once."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_data.loaders.context import Stage
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.objects.fingerprint import checksums
from lightning_data.trainer.adapter import Adapter, adapter_of
from lightning_data.trainer.building import LoaderBuilder
from lightning_data.trainer.fetcher_source import takes_iterator
from lightning_data.trainer.loops import even_metrics
from lightning_data.trainer.loops.batch_sizes import BatchSizeCheck
from lightning_data.trainer.loops.epoch_loop import epoch_loop_of
from lightning_data.trainer.loops.evaluated_loaders import EvaluatedLoaders
from lightning_data.trainer.loops.fit_loop import fit_loop_of
from lightning_data.trainer.loops.results import ResultsMixin
from lightning_data.trainer.loops.uneven_gather import (
    padding_after_evaluation,
    padding_gathers,
    warning_of_unequal_lists,
)
from lightning_data.trainer.names import EvaluationLoopBase
from lightning_data.trainer.preemption import Preemption, preemption_of


class EvaluationLoopMixin(EvaluationLoopBase):
    _results: ResultsMixin
    _evaluated: EvaluatedLoaders
    _builder: LoaderBuilder

    @property
    def adapter(self) -> Adapter:
        return adapter_of(self.trainer)

    @property
    def _kind(self) -> Stage:
        return "test" if self._trainer_fn == "test" else "val"

    def run(self) -> Any:
        adapter, sanity, started = self.adapter, self.trainer.sanity_checking, perf_counter()
        tracker = fit_loop_of(adapter).tracker if self._trainer_fn == "fit" else None
        if tracker is not None and sanity:
            tracker.sanity_check_starting()
        elif tracker is not None:
            epoch_loop_of(adapter).validation_starting()
        try:
            if tracker is not None and not sanity:
                preemption_of(adapter).between_steps()
            return super().run()
        finally:
            if self._combined_loader is not None:
                self._evaluated.source.reset()
            if tracker is not None and sanity:
                tracker.sanity_check_ended()
                for stats in adapter.run.stats_of("val"):
                    stats.forget_samples()
            elif tracker is not None:
                tracker.validation_ended()
                adapter.run.add_training_time(started - perf_counter())

    def setup_data(self) -> None:
        trainer, adapter, in_fit = self.trainer, self.adapter, self._trainer_fn == "fit"
        if self._combined_loader is not None and in_fit and not self._should_reload_val_dl:
            return
        step = "test_step" if self._kind == "test" else "validation_step"
        if self._limit() == 0 or not adapter.lightning.is_overridden(step, adapter.module):
            return
        restorer = fit_loop_of(adapter).restorer if in_fit and self._combined_loader is None else None
        exact = adapter.run.options.exact_evaluation and not takes_iterator(getattr(adapter.module, step))
        self._builder = LoaderBuilder(adapter, self._kind, pad=not exact)

        def build() -> None:
            # A sanity check in an epoch without validation does not count for the schedule, as in Lightning.
            if in_fit and (not trainer.sanity_checking or adapter.epoch_loop._should_check_val_epoch()):
                self._last_val_dl_reload_epoch = trainer.current_epoch
            loaders = self._combined_loader = self._builder.build(self._data_source)
            self._evaluated = EvaluatedLoaders(adapter, loaders, exact)

        if restorer is None:
            build()
        elif (epoch := restorer.build_as_before("val", build)) is not None:
            self._last_val_dl_reload_epoch = epoch
        self._max_batches = self._evaluated.measure(self._stage, self._limit())
        self._seen_batches_per_dataloader = defaultdict(int)

    def _limit(self) -> float:
        return getattr(self.trainer, f"limit_{self._kind}_batches")

    def reset(self) -> None:
        evaluated, self.adapter.run.uneven = self._evaluated, None
        self._builder.follow_swaps(evaluated.loaders)
        evaluated.loaders.runner.start_epoch(self.adapter.epoch, datasets=self._trainer_fn == "fit")
        self._max_batches = evaluated.measure(self._stage, self._limit())
        evaluated.reset(self, super().reset, assume_collectives=True, loader_done=self._loader_done)
        self._results.batch_sizes = BatchSizeCheck(evaluated.source, evaluated.loaders.runner.loaders)

    def on_run_start(self) -> None:
        # Swapped weights must not get into a checkpoint, and Lightning saves none in the sanity check.
        if self._trainer_fn != "fit" or self.trainer.sanity_checking:
            super().on_run_start()
            stoppable = self._trainer_fn != "fit"
        else:
            stoppable = not _changes_weights(self.adapter, super().on_run_start)
        self._evaluated.preemption = preemption_of(self.adapter) if stoppable else Preemption()
        model = self.trainer.strategy.model
        if self._evaluated.exact and isinstance(model, DistributedDataParallel):
            # DDP would do this in the first forward pass, where it would pass for a step that communicates.
            if model.will_sync_module_buffers():
                model._sync_buffers()
            model.require_forward_param_sync = False

    def _evaluation_step(self, *args: Any, **kwargs: Any) -> None:
        evaluated, results, model = self._evaluated, self._results, self.trainer.strategy.model
        step, guard = evaluated.source.current, evaluated.guard
        if not evaluated.exact or step is None or guard is None:
            return super()._evaluation_step(*args, **kwargs)
        with ExitStack() as stack:
            stack.enter_context(results.in_uneven_step(muted=step.replay))
            if step.replay:
                stack.enter_context(even_metrics.without_updates(self.adapter.metrics))
            if guard.uneven:  # for a step that gathers only now, when batches are unequal
                context = evaluated.loaders.runner.loaders[step.loader].context
                stack.enter_context(padding_gathers(self.adapter, context, guard))
            super()._evaluation_step(*args, **kwargs)
        if isinstance(model, DistributedDataParallel):
            model.require_forward_param_sync = False  # a step that turns gradients on sets it again
        return None

    def _loader_done(self, loader: PreparedLoader, samples: int, steps: int) -> None:
        adapter, ranks = self.adapter, self.adapter.run.ranks
        most, least, longest, shortest = ranks.all_reduce_max([samples, -samples, steps, -steps])
        if most != -least or longest != -shortest:
            adapter.run.uneven = loader.context
        even_metrics.align_states(adapter.metrics(), ranks)
        self._results.align_entries(adapter, idle=not steps)
        super()._store_dataloader_outputs()

    def _store_dataloader_outputs(self) -> None:
        """Leaves this to `_loader_done` in an exact evaluation, whose ranks do not change loaders at the same time."""
        if not self._evaluated.exact:
            super()._store_dataloader_outputs()

    def on_run_end(self) -> Any:
        self._evaluated.source.drain()
        if not self._logged_outputs:
            super()._store_dataloader_outputs()
        with padding_after_evaluation(self.adapter), warning_of_unequal_lists(self.adapter.run.uneven):
            outputs = super().on_run_end()
        if self._evaluated.exact:
            even_metrics.undo_alignment(self.adapter.metrics(), self.adapter.run.ranks)
        return outputs

    def _on_evaluation_end(self, *args: Any, **kwargs: Any) -> None:
        if self._trainer_fn == "fit" and (tracker := fit_loop_of(self.adapter).tracker) is not None:
            tracker.validation_ending()
        super()._on_evaluation_end(*args, **kwargs)


def _changes_weights(adapter: Adapter, hooks: Callable[[], None]) -> bool:
    """Runs the hooks, and returns whether they swap in other weights, such as an average. A collective."""
    if adapter.device.type == "xla":  # a look would cut its graph
        hooks()
        return True
    before = checksums(adapter.module)
    hooks()
    return bool(adapter.run.ranks.all_reduce_max([before != checksums(adapter.module)])[0])
