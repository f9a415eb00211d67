"""The validation and test loop: each sample counts once."""

from collections import defaultdict
from contextlib import AbstractContextManager, ExitStack, nullcontext
from time import perf_counter
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_data.integration import metrics
from lightning_data.integration.building import build
from lightning_data.integration.host import run_of
from lightning_data.integration.passing import PassingMixin
from lightning_data.integration.progress import Next
from lightning_data.integration.resuming import as_in_epoch
from lightning_data.integration.uneven_gather import padding_gathers, warn_of_zipped_gather
from lightning_data.loaders.context import Context, Stage
from lightning_data.loaders.feed import Feed


class EvaluationLoopMixin(PassingMixin):
    _results: Any
    _stage: Any
    _trainer_fn: Any
    _data_source: Any
    _has_run: bool
    _logged_outputs: list[Any]
    _should_reload_val_dl: bool

    built_in_epoch: int | None = None  # after a resume, the epoch that the reload schedule last built loaders in
    _uneven: str | None = None  # the name of a loader that left ranks with different numbers of outputs

    @property
    def _kind(self) -> Stage:
        return "test" if self._trainer_fn == "test" else "val"

    def run(self) -> Any:
        trainer, run = self.trainer, run_of(self.trainer)
        in_training = self._trainer_fn == "fit" and not trainer.sanity_checking
        progress = trainer.fit_loop.progress
        if in_training:
            trainer.fit_loop.epoch_loop.before_validation()
        elif trainer.sanity_checking:  # Lightning undoes what it draws
            progress.fixed = progress.mark(Next.EPOCH)
        started = perf_counter()
        try:
            return super().run()  # type: ignore[misc]
        finally:
            self._turns.reset()
            if in_training:
                run.add_time("train", started - perf_counter())
            elif trainer.sanity_checking:
                progress.fixed = None
                for feed in run.feeds.get("val", ()):
                    feed.tally.samples = feed.tally.repeated = feed.tally.dropped = 0

    def setup_data(self) -> None:
        trainer, in_fit = self.trainer, self._trainer_fn == "fit"
        if self._combined_loader is not None and in_fit and not self._should_reload_val_dl:
            return
        step = self._step_name = "test_step" if self._kind == "test" else "validation_step"
        if self._limit() == 0 or not trainer._api.is_overridden(step, trainer.lightning_module):
            return
        run, epoch, self.built_in_epoch = run_of(trainer), self.built_in_epoch, None
        with nullcontext() if epoch is None else as_in_epoch(trainer, epoch):
            # A sanity check in an epoch without validation does not count for the schedule, as in Lightning.
            if in_fit and (
                epoch is not None
                or not trainer.sanity_checking
                or trainer.fit_loop.epoch_loop._should_check_val_epoch()
            ):
                self._last_val_dl_reload_epoch = trainer.current_epoch
            exact = run.options.exact_evaluation and not self._takes_iterator(step)
            self._combined_loader = build(trainer, self._kind, self._data_source, pad=not exact)
        self._exact = exact and run.ranks.size > 1 and not self._combined_loader.custom
        self._max_batches = self._measure(self._stage, self._limit())
        self._seen_batches_per_dataloader: dict[int, int] = defaultdict(int)

    def _limit(self) -> float:
        limit: float = getattr(self.trainer, f"limit_{self._kind}_batches")
        return limit

    def reset(self) -> None:
        for feed in self._combined_loader.feeds:
            feed.set_epoch(self.trainer.fit_loop.epoch_progress.current.processed, datasets=self._trainer_fn == "fit")
        self._max_batches = self._measure(self._stage, self._limit())
        self._uneven = None
        self._reset_with(super().reset, careful=True)  # type: ignore[misc]

    def on_run_start(self) -> None:
        super().on_run_start()  # type: ignore[misc]
        model = self.trainer.strategy.model
        if self._exact and isinstance(model, DistributedDataParallel):
            # DDP would do this in the first forward pass, where it would pass for a step that communicates.
            if model.will_sync_module_buffers():
                model._sync_buffers()
            model.require_forward_param_sync = False

    def _evaluation_step(self, *args: Any, **kwargs: Any) -> None:
        step = super()._evaluation_step  # type: ignore[misc]
        if not self._exact:
            step(*args, **kwargs)
            return
        results, model = self._results, self.trainer.strategy.model
        turn = self._turns.current
        replay = turn is not None and turn.replay
        parts = turn.step.parts if turn and turn.step else ()
        results.stepping, results.muted = True, replay
        try:
            with ExitStack() as stack:
                if replay:
                    stack.enter_context(metrics.unchanged(metrics.metrics_of(self.trainer)))
                elif turn and parts and all(parts):  # for a step that gathers only now, when batches are unequal
                    stack.enter_context(padding_gathers(self.trainer, self._combined_loader.feeds[turn.loader].context))
                step(*args, **kwargs)
        finally:
            results.stepping = results.muted = False
        if isinstance(model, DistributedDataParallel):
            model.require_forward_param_sync = False  # a step that turns gradients on sets it again

    def _loader_done(self, feed: Feed, samples: int, steps: int) -> None:
        trainer, ranks = self.trainer, run_of(self.trainer).ranks
        most, least, longest, shortest = ranks.all_reduce_max([samples, -samples, steps, -steps])
        if most != -least or longest != -shortest:
            self._uneven = feed.name
            warn_of_zipped_gather(trainer, self._step_name.removesuffix("_step"), feed.context)
        metrics.level(metrics.metrics_of(trainer), ranks)
        self._results.level(trainer, ranks, idle=not steps)
        super()._store_dataloader_outputs()  # type: ignore[misc]

    def _store_dataloader_outputs(self) -> None:
        """Lightning calls this when the loader changes, which uneven ranks do not see at the same time."""
        if not self._exact:
            super()._store_dataloader_outputs()  # type: ignore[misc]

    def on_run_end(self) -> Any:
        self._turns.drain()
        if not self._logged_outputs:
            super()._store_dataloader_outputs()  # type: ignore[misc]
        with self.gathering_unevenly():
            outputs = super().on_run_end()  # type: ignore[misc]
        if self._exact:
            metrics.tidy(metrics.metrics_of(self.trainer), run_of(self.trainer).ranks)
        return outputs

    def _on_evaluation_end(self, *args: Any, **kwargs: Any) -> None:
        self.trainer.fit_loop.progress.validated = True
        super()._on_evaluation_end(*args, **kwargs)  # type: ignore[misc]

    def gathering_unevenly(self) -> AbstractContextManager[None]:
        feeds = self._combined_loader.feeds if self._uneven and self._combined_loader is not None else ()
        context: Context | None = next((feed.context for feed in feeds if feed.name == self._uneven), None)
        return nullcontext() if context is None else padding_gathers(self.trainer, context)
