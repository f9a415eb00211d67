"""The validation and test loop: each sample counts once."""

from collections import defaultdict
from contextlib import AbstractContextManager, ExitStack, nullcontext
from time import perf_counter
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_data.loaders.context import Context, Stage
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.trainer.adapter import Adapter, adapter_of
from lightning_data.trainer.building import Builder
from lightning_data.trainer.loops import even_metrics
from lightning_data.trainer.loops.evaluating import Evaluating, takes_iterator
from lightning_data.trainer.loops.results import ResultsMixin
from lightning_data.trainer.loops.uneven_gather import guarding_epoch_end, padding_gathers
from lightning_data.trainer.names import EvaluationLoopBase
from lightning_data.trainer.preemption import Preemption, changes_weights


class EvaluationLoopMixin(EvaluationLoopBase):
    _results: ResultsMixin
    _evaluating: Evaluating
    _builder: Builder
    _uneven: Context | None = None  # of a loader that left ranks with different numbers of outputs

    @property
    def adapter(self) -> Adapter:
        return adapter_of(self.trainer)

    @property
    def _kind(self) -> Stage:
        return "test" if self._trainer_fn == "test" else "val"

    def run(self) -> Any:
        adapter, sanity, started = self.adapter, self.trainer.sanity_checking, perf_counter()
        tracker = adapter.fit_loop.tracker if self._trainer_fn == "fit" else None
        if tracker is not None:
            tracker.sanity_check_starting() if sanity else adapter.epoch_loop.validation_starting()
        try:
            if tracker is not None and not sanity:
                adapter.preemption.between_steps()
            return super().run()
        finally:
            if self._combined_loader is not None:
                self._evaluating.source.reset()
            if tracker is not None and sanity:
                tracker.sanity_check_ended()
                for stats in (each for (stage, _), each in adapter.run.stats.items() if stage == "val"):
                    stats.forget_samples()
            elif tracker is not None:
                tracker.validation_ended()
                adapter.run.add_time("train", started - perf_counter())

    def setup_data(self) -> None:
        trainer, adapter, in_fit = self.trainer, self.adapter, self._trainer_fn == "fit"
        if self._combined_loader is not None and in_fit and not self._should_reload_val_dl:
            return
        step = "test_step" if self._kind == "test" else "validation_step"
        if self._limit() == 0 or not adapter.lightning.is_overridden(step, adapter.module):
            return
        restorer = adapter.fit_loop.restorer if in_fit and self._combined_loader is None else None
        exact = adapter.run.options.exact_evaluation and not takes_iterator(getattr(adapter.module, step))
        self._builder = Builder(adapter, self._kind, pad=not exact)

        def build() -> None:
            # A sanity check in an epoch without validation does not count for the schedule, as in Lightning.
            if in_fit and (not trainer.sanity_checking or adapter.epoch_loop._should_check_val_epoch()):
                self._last_val_dl_reload_epoch = trainer.current_epoch
            loaders = self._combined_loader = self._builder.build(self._data_source)
            self._evaluating = Evaluating(adapter, loaders, exact)

        if restorer is None:
            build()
        elif (epoch := restorer.build_as_before("val", build)) is not None:
            self._last_val_dl_reload_epoch = epoch
        self._max_batches = self._evaluating.measure(self._stage, self._limit())
        self._seen_batches_per_dataloader = defaultdict(int)

    def _limit(self) -> float:
        return getattr(self.trainer, f"limit_{self._kind}_batches")

    def reset(self) -> None:
        evaluating, self._uneven = self._evaluating, None
        self._builder.follow_swaps(evaluating.loaders)
        evaluating.loaders.runner.start_epoch(self.adapter.epoch, datasets=self._trainer_fn == "fit")
        self._max_batches = evaluating.measure(self._stage, self._limit())
        evaluating.reset(self, super().reset, assume_collectives=True, loader_done=self._loader_done)

    def on_run_start(self) -> None:
        # Swapped weights must not get into a checkpoint, and Lightning saves none in the sanity check.
        if self._trainer_fn != "fit" or self.trainer.sanity_checking:
            super().on_run_start()
            stoppable = self._trainer_fn != "fit"
        else:
            stoppable = not changes_weights(self.adapter, super().on_run_start)
        self._evaluating.preemption = self.adapter.preemption if stoppable else Preemption()
        model = self.trainer.strategy.model
        if self._evaluating.exact and isinstance(model, DistributedDataParallel):
            # DDP would do this in the first forward pass, where it would pass for a step that communicates.
            if model.will_sync_module_buffers():
                model._sync_buffers()
            model.require_forward_param_sync = False

    def _evaluation_step(self, *args: Any, **kwargs: Any) -> None:
        evaluating, results, model = self._evaluating, self._results, self.trainer.strategy.model
        step, guard = evaluating.source.current, evaluating.guard
        if not evaluating.exact or step is None or guard is None:
            return super()._evaluation_step(*args, **kwargs)
        with ExitStack() as stack:
            stack.enter_context(results.in_uneven_step(muted=step.replay))
            if step.replay:
                stack.enter_context(even_metrics.without_updates(self.adapter.metrics))
            if guard.uneven:  # for a step that gathers only now, when batches are unequal
                context = evaluating.loaders.runner.loaders[step.loader].context
                stack.enter_context(padding_gathers(self.adapter, context, guard))
            super()._evaluation_step(*args, **kwargs)
        if isinstance(model, DistributedDataParallel):
            model.require_forward_param_sync = False  # a step that turns gradients on sets it again
        return None

    def _loader_done(self, loader: PreparedLoader, samples: int, steps: int) -> None:
        adapter, ranks = self.adapter, self.adapter.run.ranks
        most, least, longest, shortest = ranks.all_reduce_max([samples, -samples, steps, -steps])
        if most != -least or longest != -shortest:
            self._uneven = loader.context
        even_metrics.align_states(adapter.metrics(), ranks)
        self._results.align_entries(adapter, idle=not steps)
        super()._store_dataloader_outputs()

    def _store_dataloader_outputs(self) -> None:
        """Lightning calls this when the loader changes, which uneven ranks do not see at the same time."""
        if not self._evaluating.exact:
            super()._store_dataloader_outputs()

    def on_run_end(self) -> Any:
        self._evaluating.source.drain()
        if not self._logged_outputs:
            super()._store_dataloader_outputs()
        with self.gathering_unevenly(), guarding_epoch_end(self._uneven):
            outputs = super().on_run_end()
        if self._evaluating.exact:
            even_metrics.tidy(self.adapter.metrics(), self.adapter.run.ranks)
        return outputs

    def _on_evaluation_end(self, *args: Any, **kwargs: Any) -> None:
        if self._trainer_fn == "fit" and (tracker := self.adapter.fit_loop.tracker) is not None:
            tracker.validation_ending()
        super()._on_evaluation_end(*args, **kwargs)

    def gathering_unevenly(self) -> AbstractContextManager[None]:
        uneven = self._uneven if self._combined_loader is not None else None
        return nullcontext() if uneven is None else padding_gathers(self.adapter, uneven)
