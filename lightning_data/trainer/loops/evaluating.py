"""What the evaluation and prediction loops share: lengths that hold for all ranks, and a pass over their loaders."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from inspect import signature
from time import perf_counter
from typing import Any

from lightning_data.iteration.combined import CombinedIterator, StepBatch
from lightning_data.iteration.exact_evaluation import ExactEvaluation
from lightning_data.iteration.group import epoch_length
from lightning_data.iteration.modes import MinSize, Mode
from lightning_data.iteration.opener import Opener
from lightning_data.iteration.step_guard import StepGuard
from lightning_data.loaders.indexed.loader import IndexedLoader
from lightning_data.loaders.indexed.orders import is_torchs
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.trainer.adapter import Adapter
from lightning_data.trainer.combined_loader import FetcherSource, LoadersMixin

LoaderDone = Callable[[PreparedLoader, int, int], None]  # on all ranks, with samples (replays too) and real steps


def takes_iterator(step: Callable[..., Any]) -> bool:
    """Such a step fetches for itself, so we cannot replay it."""
    return "dataloader_iter" in signature(step).parameters


class Evaluating:
    """For one build of the loaders. If ``exact``, ranks take each sample once and agree on how to stay level."""

    def __init__(self, adapter: Adapter, loaders: LoadersMixin, exact: bool) -> None:
        self._adapter, self.loaders = adapter, loaders
        self.exact = exact and adapter.run.ranks.size > 1 and not loaders.custom
        self.source = FetcherSource()
        self.guard: StepGuard | None = None
        self.preemption = adapter.preemption
        self._lengths: list[float] = []
        self._limits: list[float] = []

    def measure(self, stage: Any, limit: float) -> list[float]:
        """A collective. Each loader's number of steps on the rank that has most, so that all ranks decide alike."""
        group, lightning = self.loaders.group, self._adapter.lightning
        loaders = list(group.loaders[0].leaves()) if self.loaders.custom else group.loaders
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
        opens = [
            self.exact and isinstance(each, IndexedLoader) and each.predictable and each.order.has_opening
            for each in loaders
        ]
        return [limit and limit + opening for limit, opening in zip(self._limits, opens, strict=True)]

    def reset(
        self, loop: Any, reset: Callable[[], None], assume_collectives: bool, done: LoaderDone | None = None
    ) -> None:
        """Lets Lightning's ``reset`` make its fetcher over nothing, and then gives that our steps."""
        self.source = loop._combined_loader = FetcherSource(self._adapter, self.loaders)
        try:
            reset()
        finally:
            loop._combined_loader = self.loaders
        limits = list(map(min, self._limits, loop.max_batches))  # the latter knows of the sanity check
        looks_ahead = not isinstance(loop._data_fetcher, self._adapter.lightning.IterFetcher)
        length = math.inf if self.exact else self.loaders.group.mode.length(limits)
        self.source.drive(loop._data_fetcher, self._steps(limits, assume_collectives, looks_ahead, done), length=length)

    def _passes(self, limits: list[float]) -> list[tuple[range, Mode, float]]:
        """The loaders that are read in step, how, and for how long. A limit that cuts nothing is none."""
        group = self.loaders.group
        if self.loaders.custom:
            group.loaders[0].original.combined.limits = limits
            return [(range(1), MinSize(), math.inf if group.mode.in_turn else max(limits))]
        if group.mode.in_turn:
            passes = [
                (range(at, at + 1), MinSize(), *each) for at, each in enumerate(zip(limits, self._lengths, strict=True))
            ]
            return [
                (members, mode, math.inf if 0 < length <= limit else limit) for members, mode, limit, length in passes
            ]
        limit, length = (epoch_length(group.loaders, counts, group.mode) for counts in (limits, self._lengths))
        return [(range(len(limits)), group.mode, math.inf if 0 < length <= limit else limit)]

    def _steps(
        self, limits: list[float], assume_collectives: bool, ahead: bool, done: LoaderDone | None
    ) -> Iterator[StepBatch]:
        run, group, passes = self._adapter.run, self.loaders.group, self._passes(limits)
        final = max((index for index, (_, _, limit) in enumerate(passes) if limit), default=0)
        for index, (members, mode, limit) in enumerate(passes):
            if not limit:
                continue
            loaders, started, real = [group.loaders[at] for at in members], perf_counter(), 0
            positions = [group.loaders[at].seed_epoch(group.starts[at].in_epoch(self._adapter.epoch)) for at in members]
            samples, repeated = 0, _avoidable_repeats(loaders)
            steps: Any
            if self.exact:
                exact = ExactEvaluation(
                    loaders, mode, limit, run.ranks, assume_collectives, self.preemption.between_steps
                )
                steps, self.guard = exact.run(positions), exact.guard
            else:
                opener = Opener(run.ranks, together=False, look_ahead=ahead)
                steps = CombinedIterator(loaders, positions, mode, opener, limit)
            with closing(steps):
                for step in steps:
                    if not self.exact:
                        self.preemption.between_steps(by_all=False)
                    samples, real = samples + step.samples, real + (not step.replay)
                    yield step._replace(loader=index, last=step.last and index == final)
                    del step
            if run.ranks.size > 1 and not self.exact:  # for ranks that had fewer steps
                self.preemption.between_steps()
            for loader in loaders:
                loader.context.stats.elapsed += perf_counter() - started
            if run.ranks.size > 1 and run.options.exact_evaluation:
                padded = _avoidable_repeats(loaders) > repeated
                _tell_of_repeats(loaders[0], run.ranks.all_reduce_max([self.exact and exact.replays, padded]))
            if self.exact and exact.steps and done is not None:
                done(loaders[0], samples, real)

    def __reduce__(self) -> Any:
        return type(None), ()


def _avoidable_repeats(loaders: Sequence[PreparedLoader]) -> int:
    """A `DistributedSampler` with its own ``__iter__`` does more than split, so leaving it out is no cure."""
    samplers = [each.order.distributed_sampler if isinstance(each, IndexedLoader) else None for each in loaders]
    pairs = zip(loaders, samplers, strict=True)
    return sum(loader.context.stats.repeated for loader, sampler in pairs if sampler is None or is_torchs(sampler))


def _tell_of_repeats(loader: PreparedLoader, found: Sequence[int]) -> None:
    replayed, padded = found
    if replayed:
        loader.context.warn(
            "repeats",
            f"The samples of {loader.name} do not go round the ranks evenly, and the step communicates or a rank would"
            " have none, so some ranks replay another's. Logged metrics, torchmetrics objects and returned predictions"
            " leave the repeats out, but what your own code collects or gathers includes them.",
        )
    elif padded:
        loader.context.warn(
            "repeats",
            f"Some samples of {loader.name} are repeated to give ranks equal lengths, and they count in its metrics."
            " For exact results, pass it without a `DistributedSampler`, as a loader by itself or in a list, to a step"
            " that takes `batch` rather than `dataloader_iter`.",
        )
