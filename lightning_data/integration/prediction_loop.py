"""The prediction loop: no sample twice, batch indices for writers, and all predictions in order if asked."""

import pickle
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from lightning_data.integration.building import build
from lightning_data.integration.host import run_of
from lightning_data.integration.passing import PassingMixin
from lightning_data.loaders.context import Split
from lightning_data.objects.containers import around_frozen
from lightning_data.objects.overrides import override_method
from lightning_data.objects.pickling import CopyingPickler


class PredictionLoopMixin(PassingMixin):
    _data_source: Any
    _predictions: list[list[Any]]
    _return_predictions: bool
    epoch_batch_indices: list[list[Any]]

    gathers = False
    _step_name = "predict_step"
    _kept: list[list[tuple[int, Any]]]  # for each loader: places in its order, and predictions

    @property
    def return_predictions(self) -> bool:
        return self._return_predictions

    @return_predictions.setter
    def return_predictions(self, wanted: bool | None) -> None:
        self.gathers = self.trainer.data_connector.options.gather_predictions and wanted is not False
        try:
            super(PredictionLoopMixin, type(self)).return_predictions.fset(self, False if self.gathers else wanted)  # type: ignore[misc]
        except self.trainer._api.Misconfiguration as error:
            error.add_note("To get them all the same, pass `Trainer(data=DataOptions(gather_predictions=True))`.")
            raise

    def setup_data(self) -> None:
        trainer = self.trainer
        if trainer.limit_predict_batches == 0:
            return
        loaders = self._combined_loader = build(trainer, "predict", self._data_source, pad=False)
        for feed in loaders.feeds:
            feed.set_epoch(trainer.fit_loop.epoch_progress.current.processed, datasets=False)
        self._exact = run_of(trainer).ranks.size > 1 and not loaders.custom and not self._takes_iterator("predict_step")
        self.max_batches = self._measure(trainer._api.RunningStage.PREDICTING, trainer.limit_predict_batches)

    def reset(self) -> None:
        strategies = self.trainer._api.strategies
        sharded = strategies.FSDPStrategy, strategies.DeepSpeedStrategy, strategies.ModelParallelStrategy
        self._reset_with(super().reset, careful=isinstance(self.trainer.strategy, sharded))  # type: ignore[misc]
        self.epoch_batch_indices = [[] for _ in self.max_batches]
        self._predictions = [[] for _ in self.max_batches]
        self._kept = [[] for _ in self.max_batches]

    def run(self) -> Any:
        try:
            return super().run()  # type: ignore[misc]
        finally:
            self._turns.reset()

    def _predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        trainer, turn = self.trainer, self._turns.current
        callbacks, returning = trainer.callbacks, self._return_predictions
        replay = turn is not None and turn.replay
        if replay:
            trainer.callbacks = [each for each in callbacks if not isinstance(each, trainer._api.PredictionWriter)]
            self._return_predictions = False
        try:
            with (
                override_method(trainer.strategy, "predict_step", self._keep)
                if self.gathers and not replay
                else nullcontext()
            ):
                super()._predict_step(batch, batch_idx, dataloader_idx, dataloader_iter)  # type: ignore[misc]
        finally:
            trainer.callbacks, self._return_predictions = callbacks, returning

    def _keep(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        prediction, turn = step(*args, **kwargs), self._turns.current
        assert turn is not None
        self._kept[turn.loader].append((turn.place, around_frozen(self.trainer._api.move, prediction, "cpu")))
        return prediction

    def _store_data_for_prediction_writer(self, batch_idx: int, dataloader_idx: int) -> bool:
        writers = [each for each in self.trainer.callbacks if isinstance(each, self.trainer._api.PredictionWriter)]
        on_epoch = any(writer.interval.on_epoch for writer in writers)
        step = self._turns.current and self._turns.current.step
        if writers and not step:
            self.current_batch_indices: list[Any] = []
            loader = self._combined_loader.flattened[dataloader_idx]
            self.trainer._api.warn(
                f"Couldn't infer the batch indices fetched from your dataloader: `{type(loader).__name__}`"
            )
        elif writers and step:
            indices = step.indices.tolist() if hasattr(step.indices, "tolist") else step.indices
            self.current_batch_indices = indices if isinstance(indices, list) else [indices]
            if on_epoch:
                self.epoch_batch_indices[dataloader_idx].append(self.current_batch_indices)
        return on_epoch

    def on_run_end(self) -> Any:
        self._turns.drain()
        own = super().on_run_end()  # type: ignore[misc]
        if not self.gathers:
            return own
        run, kept, self._kept = run_of(self.trainer), self._kept, []
        parts = {run.rank: kept}
        if run.ranks.size > 1:
            parts = {
                rank: pickle.loads(data)
                for rank, data in dict(run.ranks.gather((run.rank, CopyingPickler.dumps(kept)))).items()
            }
        ordered = [
            self._in_order(index, {rank: part[index] for rank, part in parts.items()}) for index in range(len(kept))
        ]
        return ordered[0] if len(ordered) == 1 else ordered

    def _in_order(self, index: int, parts: dict[int, list[tuple[int, Any]]]) -> list[Any]:
        feeds = self._combined_loader.feeds
        feed = feeds[min(index, len(feeds) - 1)]
        if feed.tally.split is Split.SAME:
            parts = {0: parts[min(parts)]}
        elif (
            len(parts) > 1 and not feed.dealt and not (feed.splitters and all(each.strides for each in feed.splitters))
        ):
            feed.context.warn(
                "order",
                f"{feed.name} is split by its own means or not at all, so its predictions are gathered step by step and"
                " rank by rank, with any repeats. For the order of one device, pass an indexable loader without a"
                " `DistributedSampler`, or return an id with each prediction.",
            )
        entries = [(place, rank, prediction) for rank, part in parts.items() for place, prediction in part]
        return [prediction for _, _, prediction in sorted(entries, key=lambda entry: entry[:2])]
