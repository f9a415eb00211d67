"""Measures and opens a stage's loaders for the evaluation and prediction loops."""

import math
from collections.abc import Callable
from typing import Any

from lightning_data.iteration.evaluation import EvaluationSettings
from lightning_data.iteration.exact_evaluation import Collectives
from lightning_data.iteration.step_guard import StepGuard
from lightning_data.trainer.adapter import Adapter
from lightning_data.trainer.combined_loader import LoadersMixin
from lightning_data.trainer.fetcher_source import FetcherSource
from lightning_data.trainer.preemption import preemption_of


class EvaluatedLoaders:
    """Holds one build of the loaders. If ``exact``, each sample is evaluated once, on ranks that may be uneven."""

    def __init__(self, adapter: Adapter, loaders: LoadersMixin, exact: bool) -> None:
        self._adapter, self.loaders = adapter, loaders
        self.exact = exact and adapter.run.ranks.size > 1 and not loaders.custom
        self.source = FetcherSource()
        self.preemption = preemption_of(adapter)
        self._lengths: list[float] = []
        self._limits: list[float] = []

    def measure(self, stage: Any, limit: float) -> list[float]:
        """Returns each loader's number of steps on the rank that has most, so that all decide alike. A collective."""
        runner, lightning = self.loaders.runner, self._adapter.lightning
        loaders = list(runner.loaders[0].leaves()) if self.loaders.custom else runner.loaders
        own = [loader.length() for loader in loaders]
        most = self._adapter.run.ranks.all_reduce_max([length or 0 for length in own] + [each is None for each in own])
        unsized = most[len(loaders) :]
        self._lengths = [each.cycle_to or (math.inf if unsized[at] else most[at]) for at, each in enumerate(loaders)]
        for loader, length in zip(loaders, self._lengths, strict=True):
            if not length:
                lightning.warn(
                    f"Total length of `{type(loader.outer).__name__}` across ranks is zero. Please make sure this was"
                    f" your intention: {loader.name} is skipped."
                )
        self._limits = [lightning.parse_limit(stage, length, limit) for length in self._lengths]
        opens = [self.exact and loader.has_opening() for loader in loaders]
        return [limit + 1 if limit and opening else limit for limit, opening in zip(self._limits, opens, strict=True)]

    def reset(self, loop: Any, reset: Callable[[], None], assume_collectives: bool, **settings: Any) -> None:
        """Lets Lightning's ``reset`` make its fetcher over nothing, and then gives that our steps."""
        run, runner = self._adapter.run, self.loaders.runner
        self.source = loop._combined_loader = FetcherSource(self._adapter, self.loaders)
        try:
            reset()
        finally:
            loop._combined_loader = self.loaders
        limits, lengths = list(map(min, self._limits, loop.max_batches)), self._lengths  # with the sanity check's
        length = math.inf if self.exact else runner.mode.length(limits)
        if self.loaders.custom:  # the user's subclass keeps to its members' limits itself
            runner.loaders[0].original.combined.limits = limits
            limits, lengths = [math.inf if runner.mode.in_turn else max(limits)], [math.inf]
        collectives = Collectives.SUSPECTED if assume_collectives else Collectives.WATCHED
        how = EvaluationSettings(
            run.ranks,
            limits,
            lengths,
            collectives if self.exact else Collectives.IGNORED,
            look_ahead=not isinstance(loop._data_fetcher, self._adapter.lightning.IterFetcher),
            between_steps=lambda by_all: self.preemption.between_steps(by_all),
            **settings,
        )
        self.source.drive(loop._data_fetcher, runner.evaluate(how), length=length)
        run.evaluated = runner

    @property
    def guard(self) -> StepGuard | None:
        return None if (evaluation := self.loaders.runner.evaluation) is None else evaluation.guard

    def __reduce__(self) -> Any:
        return type(None), ()
