"""Extends the prediction loop: predicts no sample twice, gives writers their indices, and can gather all in order."""

import pickle
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lightning_data.objects.containers import around_frozen
from lightning_data.objects.notes import add_note
from lightning_data.objects.overrides import override_method
from lightning_data.objects.pickling import CopyingPickler
from lightning_data.trainer.adapter import Adapter, adapter_of
from lightning_data.trainer.building import LoaderBuilder
from lightning_data.trainer.fetcher_source import takes_iterator
from lightning_data.trainer.loops.evaluated_loaders import EvaluatedLoaders
from lightning_data.trainer.loops.uneven_gather import padding_gathers
from lightning_data.trainer.names import PredictionLoopBase

Kept = list[tuple[int, Any]]  # of one loader: places in its order, and predictions


class PredictionLoopMixin(PredictionLoopBase):
    gathers = False
    _evaluated: EvaluatedLoaders
    _kept: list[Kept]

    @property
    def adapter(self) -> Adapter:
        return adapter_of(self.trainer)

    @property
    def return_predictions(self) -> bool:
        return self._return_predictions

    @return_predictions.setter
    def return_predictions(self, wanted: bool | None) -> None:
        lightning = self.adapter.lightning
        self.gathers = self.adapter.run.options.gather_predictions and wanted is not False
        try:
            lightning.PredictionLoop.return_predictions.fset(self, False if self.gathers else wanted)
        except lightning.Misconfiguration as error:
            add_note(error, "To get them all the same, pass `Trainer(data=DataOptions(gather_predictions=True))`.")
            raise

    def setup_data(self) -> None:
        adapter, limit = self.adapter, self.trainer.limit_predict_batches
        if limit == 0:
            return
        options = replace(adapter.run.options, gather_predictions=self.gathers)
        loaders = self._combined_loader = LoaderBuilder(adapter, "predict", False, options).build(self._data_source)
        loaders.runner.start_epoch(adapter.epoch, datasets=False)
        self._evaluated = EvaluatedLoaders(adapter, loaders, exact=not takes_iterator(adapter.module.predict_step))
        self.max_batches = self._evaluated.measure(adapter.lightning.RunningStage.PREDICTING, limit)

    def reset(self) -> None:
        strategies = self.adapter.lightning.strategies
        sharded = strategies.FSDPStrategy, strategies.DeepSpeedStrategy, strategies.ModelParallelStrategy
        self._evaluated.reset(self, super().reset, assume_collectives=isinstance(self.trainer.strategy, sharded))
        self.epoch_batch_indices = [[] for _ in self.max_batches]
        self._predictions = [[] for _ in self.max_batches]
        self._kept = [[] for _ in self.max_batches]

    def run(self) -> Any:
        try:
            return super().run()
        finally:
            if self._combined_loader is not None:
                self._evaluated.source.reset()

    def _predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        adapter, step, guard = self.adapter, self._evaluated.source.current, self._evaluated.guard
        callbacks, returning = adapter.callbacks, self._return_predictions
        try:
            with ExitStack() as stack:
                if step is not None and step.replay:
                    others = [each for each in callbacks if not isinstance(each, adapter.lightning.PredictionWriter)]
                    vars(self.trainer)["callbacks"], self._return_predictions = others, False
                elif self.gathers:
                    stack.enter_context(override_method(self.trainer.strategy, "predict_step", self._keep))
                if guard is not None and guard.uneven:
                    context = self._evaluated.loaders.runner.loaders[dataloader_idx].context
                    stack.enter_context(padding_gathers(adapter, context, guard))
                super()._predict_step(batch, batch_idx, dataloader_idx, dataloader_iter)
        finally:
            vars(self.trainer)["callbacks"], self._return_predictions = callbacks, returning

    def _keep(self, predict: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        prediction, step = predict(*args, **kwargs), self._evaluated.source.current
        assert step is not None
        self._kept[step.loader].append((step.place, around_frozen(self.adapter.lightning.move, prediction, "cpu")))
        return prediction

    def _store_data_for_prediction_writer(self, batch_idx: int, dataloader_idx: int) -> bool:
        lightning, step = self.adapter.lightning, self._evaluated.source.current
        writers = [each for each in self.adapter.callbacks if isinstance(each, lightning.PredictionWriter)]
        on_epoch, plan = any(writer.interval.on_epoch for writer in writers), step and step.plan
        if writers and not plan:
            self.current_batch_indices = []
            kind = type(self._evaluated.loaders.flattened[dataloader_idx]).__name__
            lightning.warn(f"Couldn't infer the batch indices fetched from your dataloader: `{kind}`")
        elif writers and plan:
            indices = plan.indices.tolist() if hasattr(plan.indices, "tolist") else plan.indices
            self.current_batch_indices = indices if isinstance(indices, list) else [indices]
            if on_epoch:
                self.epoch_batch_indices[dataloader_idx].append(self.current_batch_indices)
        return on_epoch

    def on_run_end(self) -> Any:
        self._evaluated.source.drain()
        own = super().on_run_end()
        if not self.gathers:
            return own
        ranks, replica, kept, self._kept = self.adapter.run.ranks, self.adapter.placement().rank, self._kept, []
        parts = {replica: kept}
        if ranks.size > 1:
            gathered = dict(ranks.gather((replica, CopyingPickler.dumps(kept))))
            parts = {rank: pickle.loads(data) for rank, data in gathered.items()}
        ordered = [self._in_order(at, {rank: part[at] for rank, part in parts.items()}) for at in range(len(kept))]
        return ordered[0] if len(ordered) == 1 else ordered

    def _in_order(self, index: int, parts: dict[int, Kept]) -> list[Any]:
        loaders = self._evaluated.loaders.runner.loaders
        loader = loaders[min(index, len(loaders) - 1)]
        if loader.same_on_all_ranks:
            parts = {0: parts[min(parts)]}
        elif len(parts) > 1 and not loader.dealt:
            loader.context.warn(
                "order",
                f"{loader.name} is split by its own means or not at all, so its predictions are gathered step by step"
                " and rank by rank, with any repeats. For the order of one device, pass an indexable loader without a"
                " `DistributedSampler`, or return an id with each prediction.",
            )
        entries = [(place, rank, prediction) for rank, part in parts.items() for place, prediction in part]
        return [prediction for _, _, prediction in sorted(entries, key=lambda entry: entry[:2])]
