"""One evaluation pass over a stage's loaders, for any loop. It notes which samples each step had."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from time import perf_counter

from lightning_data.iteration.combined import CombinedIterator, StepBatch
from lightning_data.iteration.exact_evaluation import Collectives, ExactEvaluation
from lightning_data.iteration.modes import MinSize, Mode, epoch_length
from lightning_data.iteration.opener import Opener
from lightning_data.iteration.outputs import StepLog
from lightning_data.iteration.step_guard import StepGuard
from lightning_data.loaders.position import Position
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.options import TRAINER
from lightning_data.ranks.base import Ranks


@dataclass(frozen=True)
class EvaluationSettings:
    """How a loop wants to evaluate."""

    ranks: Ranks  # that evaluate at the same time
    limits: Sequence[float]  # the most steps of each loader
    lengths: Sequence[float]  # the steps that each has, on the rank that has most
    collectives: Collectives = Collectives.IGNORED
    look_ahead: bool = True
    may_leave_early: bool = False  # a rank that reads to the end must then wait for no other
    between_steps: Callable[[bool], None] = lambda by_all: None  # is told whether every rank passes this point
    # Called on all ranks after a loader was evaluated exactly, with this rank's samples (replays too) and real steps.
    loader_done: Callable[[PreparedLoader, int, int], None] = lambda loader, samples, steps: None


class Evaluation:
    def __init__(self, loaders: Sequence[PreparedLoader], mode: Mode, settings: EvaluationSettings) -> None:
        self._loaders, self._mode, self._settings = loaders, mode, settings
        self.guard: StepGuard | None = None  # of the loaders that are being evaluated exactly
        self.logs = [StepLog(loader) for loader in loaders]

    def _turns(self) -> list[tuple[range, Mode, float]]:
        """Returns the groups of loaders that are read in step, each with its mode and its limit."""
        limits, lengths = self._settings.limits, self._settings.lengths
        turns: list[tuple[range, Mode, float, float]]
        if self._mode.in_turn:
            turns = [(range(at, at + 1), MinSize(), limit, lengths[at]) for at, limit in enumerate(limits)]
        else:
            limit, length = (epoch_length(self._loaders, counts, self._mode) for counts in (limits, lengths))
            turns = [(range(len(limits)), self._mode, limit, length)]
        return [(members, mode, math.inf if 0 < length <= limit else limit) for members, mode, limit, length in turns]

    def steps(self, start_of: Callable[[int], Position]) -> Generator[StepBatch, None, None]:
        """Yields all steps. ``start_of`` gives a loader's seeded position, and is asked when its turn has come."""
        turns = self._turns()
        final = max((number for number, (_, _, limit) in enumerate(turns) if limit), default=0)
        for number, (members, mode, limit) in enumerate(turns):
            if not limit:
                continue
            loaders = [self._loaders[at] for at in members]
            with closing(self._steps_of(loaders, [start_of(at) for at in members], mode, limit)) as steps:
                for step in steps:
                    for place, at in enumerate(members):
                        self.logs[at].add(None if step.replay else step.rows[place], step.replay)
                    yield step._replace(loader=number, last=step.last and number == final)
                    del step

    def _steps_of(
        self, loaders: list[PreparedLoader], positions: list[Position], mode: Mode, limit: float
    ) -> Generator[StepBatch, None, None]:
        how, ranks, exact = self._settings, self._settings.ranks, None
        samples = real = 0
        repeated, distinct = _avoidable_repeats(loaders), list(map(_distinct_samples, loaders))
        steps: Generator[StepBatch, None, None] | CombinedIterator
        if how.collectives is Collectives.IGNORED:
            opener = Opener(ranks, together=False, look_ahead=how.look_ahead)
            steps = CombinedIterator(loaders, positions, mode, opener, limit)
        else:
            exact = ExactEvaluation(loaders, mode, limit, ranks, how.collectives, lambda: how.between_steps(True))
            steps, self.guard = exact.run(positions), exact.guard
        with closing(steps):
            for step in timed(steps, loaders):
                if exact is None:
                    how.between_steps(False)
                samples += step.samples
                real += 0 if step.replay else 1
                yield step
                del step
        for loader, before in zip(loaders, distinct, strict=True):
            _check_for_good_samples(loader, before)
        if ranks.size > 1 and exact is None:  # for ranks that had fewer steps
            how.between_steps(True)
        if loaders[0].context.ranks.size > 1 and loaders[0].context.options.exact_evaluation:
            found = [exact is not None and exact.replays, _avoidable_repeats(loaders) > repeated]
            _warn_of_repeats(loaders[0], *(found if how.may_leave_early else ranks.all_reduce_max(found)))
        if exact is not None and exact.steps:
            how.loader_done(loaders[0], samples, real)


def timed(steps: Iterator[StepBatch], loaders: Sequence[PreparedLoader]) -> Iterator[StepBatch]:
    """Passes the steps on, and keeps the loop's time up to date in the loaders' counters."""
    before, started = [loader.context.stats.elapsed for loader in loaders], perf_counter()

    def note_time() -> None:
        for loader, earlier in zip(loaders, before, strict=True):
            loader.context.stats.elapsed = earlier + perf_counter() - started

    for step in steps:
        note_time()
        yield step
        del step
    note_time()


def _distinct_samples(loader: PreparedLoader) -> int:
    return loader.context.stats.samples - loader.context.stats.repeated


def _check_for_good_samples(loader: PreparedLoader, before: int) -> None:
    """Raises if all samples of the pass that has ended were bad. The loader had given ``before`` when it began."""
    config = None if loader.copy is None else loader.copy.config
    if config is not None and config.bad_samples is not None and config.leaves_out_bad_samples:
        config.bad_samples.end_evaluation(_distinct_samples(loader) > before, split=loader.context.replicas > 1)


def _avoidable_repeats(loaders: Sequence[PreparedLoader]) -> int:
    return sum(loader.context.stats.repeated for loader in loaders if loader.pads_avoidably)


def _warn_of_repeats(loader: PreparedLoader, replayed: int, padded: int) -> None:
    if replayed:
        loader.context.warn(
            "repeats",
            f"The samples of {loader.name} do not go round the ranks evenly, and the step communicates or a rank would"
            " have none, so some ranks replay another's. Logged metrics, torchmetrics objects, returned predictions"
            " and `trainer.gather_outputs` leave the repeats out, but lists that you fill yourself include them.",
        )
    elif padded:
        in_trainer = ", as a loader by itself or in a list, to a step that takes `batch` rather than `dataloader_iter`"
        loader.context.warn(
            "repeats",
            f"Some samples of {loader.name} are repeated to give ranks equal lengths, and they count in its metrics."
            " For exact results, pass it without a `DistributedSampler`"
            f"{in_trainer if loader.context.caller is TRAINER else ''}.",
        )
