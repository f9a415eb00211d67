"""`batches_at`: loads the batches of one optimizer step again, for each rank in turn."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from numbers import Integral
from os import PathLike
from typing import Any, NamedTuple

from torch.utils._pytree import tree_unflatten  # as Lightning nests loaders

from lightning_data.checkpoint.step_log import points_of
from lightning_data.iteration.combined import CombinedIterator
from lightning_data.iteration.wrappers import copy_of
from lightning_data.loaders.cycle_iterator import CycleIterator
from lightning_data.objects.undoing import Undo
from lightning_data.randomness import generators
from lightning_data.trainer.steps.saved_rank import GivenLoaders, SavedRank
from lightning_data.trainer.steps.saved_run import Route, SavedRun, refusal
from lightning_data.workers.errors import plain_index


class RankBatch(NamedTuple):
    """One rank's batch. For several loaders, ``indices`` and ``data`` are nested as the loaders are."""

    rank: int
    indices: Any
    data: Any


def batches_at(loader: Any, checkpoint: str | PathLike[str] | Mapping[str, Any], *, step: int) -> list[RankBatch]:
    """Loads the batches of one optimizer step as a run had them, with their augmentation. It needs no model or ranks.

    It serves indexable data, and the steps of the epoch in which the checkpoint resumes, from the run's last change of
    shape, weights or skip on. The loader and the random generators are left as they were.

    Args:
        loader: The training loader as the run built it, or its list, dict or ``CombinedLoader`` of loaders.
        checkpoint: The path of a checkpoint of that run, or the loaded dict.
        step: The ``global_step`` that ``training_step`` saw.

    Returns:
        Each rank's batch for each ``batch_idx`` of the accumulation window, with ``rank``, ``indices`` and ``data``.

    Example:
        >>> for batch in batches_at(loader, "last.ckpt", step=1234):
        ...     print(batch.rank, batch.indices, batch.data.isnan().any())
    """
    if not isinstance(step, Integral) or isinstance(step, bool):
        raise refusal(f"`step` is a `global_step`, which is a whole number, not {step!r}.")
    run = SavedRun(checkpoint)
    replay = _Replay(run, GivenLoaders(loader))
    if (route := run.route_to(int(step))) is None:
        raise replay.out_of_range(step)
    if step < run.steps["step"]:
        with replay.opened(0, run.here()):  # only there can the order be compared with the run's
            pass
    windows = []
    for rank in range(run.replicas):
        route, window = replay.load(rank, route)
        if not window:
            raise replay.out_of_range(step)
        windows.append(window)
    if replay.doubts:
        warnings.warn(
            f"`batches_at` may not give the batches that the run had: {'; '.join(replay.doubts)}.", stacklevel=2
        )
    return [batch for same_index in zip(*windows, strict=True) for batch in same_index]


def _kept(data: Any) -> Any:
    """Returns a copy of a batch, which may lie in a buffer that the next one refills."""
    try:
        return copy_of(data)
    except Exception:  # it holds something like an open file
        return data


@dataclass
class _Replay:
    run: SavedRun
    given: GivenLoaders

    def __post_init__(self) -> None:
        self.doubts: dict[str, None] = {}
        self._undo = Undo(self.given.parts(), self.given.samplers())
        self._states = [(each, generators.get_state(each)) for each in self._undo.generators]

    @contextmanager
    def opened(self, rank: int, route: Route) -> Iterator[CombinedIterator]:
        """Opens a rank's loaders at the start of a route. Afterwards the user's objects are as before."""
        saved = SavedRank(self.run, self.given, rank)
        try:
            steps = saved.open(route)
            try:
                yield steps
                self.doubts.update(dict.fromkeys(saved.doubts()))
            finally:
                steps.close()
        finally:
            saved.close()
            self._undo.undo()
            for generator, state in self._states:
                generators.set_state(generator, state)

    def _window(self, take: Callable[[], Any]) -> Iterator[Any]:
        while (step := take()) is not None:
            yield step
            if (step.number + 1) % self.run.accumulation == 0:
                return

    def _pass_over(self, steps: CombinedIterator, windows: float) -> int:
        """Passes over so many accumulation windows, and returns how many there were."""
        return next(done for done in count() if done >= windows or not list(self._window(steps.pass_over)))

    def load(self, rank: int, route: Route) -> tuple[Route, list[RankBatch]]:
        """Returns a shorter route for the other ranks, and this rank's batches, which are none past the epoch's end."""
        with self.opened(rank, route) as steps:
            self._pass_over(steps, route.windows)
            points = points_of(steps.positions)
            if [each[0] for each in points] == [each[0] for each in route.points]:  # a later pass needs the earlier
                route = Route(steps.number, points, 0)
            window = []
            for step in self._window(lambda: next(steps, None)):
                indices = [None if plan is None else plain_index(plan.indices) for plan in step.plans]
                nested = (tree_unflatten(list(each), self.given.nesting) for each in (indices, map(_kept, step.data)))
                window.append(RankBatch(rank, *nested))
            return route, window

    def out_of_range(self, step: int) -> ValueError:
        run = self.run
        cycled = all(isinstance(each, CycleIterator) and not each.length for each in self.given.members)
        lengths = [each and each["length"] for each in run.first["steps"]["loaders"]]
        endless = run.steps["limit"] is None and (cycled or None in lengths)
        with self.opened(0, run.here()) as steps:
            last = None if endless else run.last_step(self._pass_over(steps, math.inf))
        served = f"from {run.first_step} on" if last is None else f"{run.first_step} to {last}"
        if last is not None and last < run.first_step:
            served = "none"
        return refusal(
            f"step {step} is not among the steps that this checkpoint serves, which are {served}. They are those of"
            f" epoch {run.epoch}, since the run's last change of shape, weights or skip. Use a checkpoint that was"
            " saved shortly before your step."
        )
