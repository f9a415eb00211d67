"""Reads loaders so that each sample counts once, and a step that communicates still meets equal batches everywhere.

Ranks are left uneven until a step is seen to communicate. From then on uneven batches are cut into equal ones, and
ranks that have none *replay* another's. That holds for the rest of the run, since a CUDA graph shows its collectives
only while it is recorded.
"""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, nullcontext
from enum import Enum, auto
from typing import Any

from torch.utils.data import default_collate

from lightning_data.iteration.combined import CombinedIterator, StepBatch, count
from lightning_data.iteration.modes import MaxSize, Mode
from lightning_data.iteration.opener import Opener
from lightning_data.iteration.step_guard import StepGuard
from lightning_data.iteration.wrappers import is_time_to_compare
from lightning_data.loaders.batch import BatchIterator
from lightning_data.loaders.position import Position
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.objects.containers import likely_rows, rows, sliced
from lightning_data.objects.parts import is_torch_loader
from lightning_data.order.layout import Tail
from lightning_data.order.tails import align, fill
from lightning_data.ranks.base import Ranks

_MANY = 2**30


class Collectives(Enum):
    """What a loop knows of whether its evaluation steps communicate."""

    IGNORED = auto()  # ranks take their steps without regard to each other, so `ExactEvaluation` is not used
    WATCHED = auto()  # a step is taken not to, until it is seen to
    SUSPECTED = auto()  # a step that has not run yet is taken to. No rank goes without a step, as gathers count on one
    CERTAIN = auto()


class ExactEvaluation:
    """One pass over one loader, or over several in step."""

    def __init__(
        self,
        loaders: Sequence[PreparedLoader],
        mode: Mode,
        limit: float,
        ranks: Ranks,
        collectives: Collectives,
        before_step: Callable[[], None],
    ) -> None:
        self._before_step = before_step  # on all ranks, also on one that has no batch
        self._loaders, self._mode, self._limit, self._ranks = loaders, mode, limit, ranks
        self._suspects, self._watches = collectives is Collectives.SUSPECTED, collectives is not Collectives.CERTAIN
        self._context = loaders[0].context
        known = self._context.stage in self._context.communicating
        self._communicates = known or collectives is Collectives.CERTAIN
        # One rank may record a graph while another replays one, so then only steps that we make uneven are checked.
        self.guard = StepGuard(ranks, self._context, checks_even_steps=not known)
        self.steps = 0  # that any rank has run
        self.replays = False  # this rank has replayed

    def run(self, positions: Sequence[Position]) -> Generator[StepBatch, None, None]:
        watching = self._ranks.watching_collectives(self.guard.before_collective) if self._watches else nullcontext()
        with watching as visible:
            self._assumed = self._suspects and not visible
            passes = self._open_planned(positions)
            try:
                yield from self._follow_plans(passes) if passes else self._in_lockstep(positions)
            finally:
                for each in passes:
                    each.close()
            self._agree()  # meets a rank that is about to communicate alone

    def _agree(self, *values: int) -> list[int]:
        """Returns the maximum of each value, and tells all ranks whether a step has communicated. A collective."""
        talked, *rest = self.guard.agree([self.guard.seen or self._assumed, *values])
        self._communicates |= bool(talked)
        if talked and not self._assumed:
            self._context.communicating.add(self._context.stage)
        return rest

    def _needs_equal_batches(self, lacking: bool, cuts: bool = True) -> bool:
        """Whether the next step needs equal batches on all ranks. Only what ``cuts`` well is cut on suspicion."""
        return self._communicates or (self._suspects and not self.steps and (lacking or cuts))

    def _guarded(self, step: StepBatch | None, uneven: bool, last: bool = False) -> Iterator[StepBatch]:
        """Runs a step, or waits in its place on a rank that has none."""
        self._before_step()
        number, checks = self.steps, True
        self.steps += 1
        if step is None:
            if (called := self.guard.wait_idle()) is None:
                return
            step, checks = self._replay(called[0])._replace(last=last), called[1]
        self.replays |= step.replay
        with self.guard.step(step.samples, step.data, uneven):
            if not checks:
                self.guard.stop_checking()
            yield step._replace(number=number)

    def _replay(self, data: list[Any]) -> StepBatch:
        stats, samples = self._loaders[0].context.stats, likely_rows(data)
        stats.samples, stats.repeated = stats.samples + samples, stats.repeated + samples
        return StepBatch(data, 0, False, samples=samples, replay=True)

    def _open_planned(self, positions: Sequence[Position]) -> list[BatchIterator]:
        """Opens the loaders if every rank can tell from their orders what each will have in each step."""
        layouts = [layout for loader in self._loaders if (layout := loader.step_layout()) is not None]
        if len(layouts) < len(self._loaders):
            return []
        self._zipped = len(layouts) == 1 or (len(set(layouts)) == 1 and layouts[0][1].batching)
        if not (self._zipped or isinstance(self._mode, MaxSize)):
            return []
        self._whole_batches = layouts[0][1].divisible
        tail = None if self._limit == math.inf and self._zipped else Tail.RAGGED  # or steps must stay as they are
        opener = Opener(self._ranks, together=False, foresee=True, tail=tail, stops_at_most=False)
        passes = [opener(loader, at, self._limit) for loader, at in zip(self._loaders, positions, strict=True)]
        if all(each.equal_steps for each in passes):
            return passes
        for each in passes:
            each.close()
        return []

    def _follow_plans(self, passes: list[BatchIterator]) -> Iterator[StepBatch]:
        """Yields the steps of the orders. The ranks need an agreement only before one that is uneven."""
        ends: set[int] = set()  # of the steps of the order that have begun: one that is cut counts once
        equal = False
        while plans := [(each, plan) for each in passes if (plan := each.upcoming()) is not None]:
            first, uneven = plans[0][1], [plan for _, plan in plans if plan.uneven]
            if first.end not in ends and len(ends) >= self._limit:
                return
            if uneven and not equal:
                self._agree()
                equal = self._needs_equal_batches(not all(all(plan.parts) for plan in uneven), not self._whole_batches)
                if equal:
                    for each in passes:
                        each.recut(align if self._zipped else fill)
                    continue
            if self._limit < math.inf:
                ends.add(first.end)
            batches = {each: next(each) for each, plan in plans if plan.samples}
            for each, _ in plans:
                if each in batches:
                    count(self._loaders[passes.index(each)], batches[each])
                else:
                    each.skip()
            places = [batches[each].rows if each in batches else None for each in passes]
            data = [batches[each].data if each in batches else None for each in passes]
            samples, last = sum(batch.samples for batch in batches.values()), all(plan.last for _, plan in plans)
            step = None
            if batches:
                step = StepBatch(data, 0, last, (), samples, first, first.end, replay=first.replay, rows=places)
            del batches, data
            yield from self._guarded(step, bool(uneven) and not equal, last)

    def _in_lockstep(self, positions: Sequence[Position]) -> Iterator[StepBatch]:
        """Yields the steps of loaders whose batches show only by reading, with an agreement before each."""
        tail = Tail.PAD if len(self._loaders) > 1 else None  # a step needs a batch of each
        opener = Opener(self._ranks, together=False, tail=tail)
        steps = CombinedIterator(self._loaders, positions, self._mode, opener, self._limit)
        with closing(steps):
            yield from self._agreed_steps(steps)
        self._compare_ranks()

    def _agreed_steps(self, steps: Iterator[StepBatch]) -> Iterator[StepBatch]:
        loader = self._loaders[0].loader
        sliceable = is_torch_loader(loader) and loader.batch_size is not None and loader.collate_fn is default_collate
        rest: StepBatch | None = None
        while True:
            step, rest = rest or next(steps, None), None
            size = rows(step.data) if step else None
            sliceable |= size is not None and size == getattr(loader, "batch_size", None)
            own = [-1, 1, 0, -_MANY, 0]
            if step is not None:
                own = [self._ranks.rank, 0, not (size and sliceable), -(size or step.samples), size or step.samples]
            donor, lacking, whole, least, most = self._agree(*own)
            if donor < 0:
                return
            if is_time_to_compare(self.steps):
                self._compare_ranks()
            equal = self._needs_equal_batches(bool(lacking))
            if step and equal and not whole and size is not None and size > -least:
                step, rest = _part(step, slice(-least), -least), _part(step, slice(-least, None), size + least)
            if equal and lacking:
                data = self.guard.share(step.data if step else [], donor)
                step = step or self._replay(data)
            uneven = bool(most != -least and (whole or not equal)) or bool(lacking and not equal)
            yield from self._guarded(step and step._replace(last=False), uneven)  # all ranks say which is the last

    def _compare_ranks(self) -> None:
        for loader in self._loaders:
            loader.compare_ranks(self._ranks)


def _part(step: StepBatch, which: slice, samples: int) -> StepBatch:
    """Returns a step over some rows of this one."""
    plan = step.plan
    by_row = plan is not None and plan.samples == rows(step.data) and plan.samples > 1
    plan = plan._replace(indices=plan.indices[which], samples=samples) if plan and by_row else None
    places = [each and each.sliced(which, samples) for each in step.rows]
    return step._replace(data=sliced(step.data, which), plan=plan, samples=samples, rows=places)
