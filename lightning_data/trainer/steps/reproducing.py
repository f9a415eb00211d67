"""`batches_at`: loads the batches of one optimizer step again, for each rank in turn."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from os import PathLike
from typing import Any, NamedTuple

from torch.utils._pytree import tree_unflatten  # as Lightning nests loaders

from lightning_data.checkpoint.step_log import points_of
from lightning_data.iteration.combined import CombinedIterator
from lightning_data.iteration.wrappers import copy_of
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
    route = run.route_to(int(step))
    with replay.opened(0, run.here()):  # only there can the order be compared with the run's
        last = run.last_step(replay.length)
    if route is None or step > last:
        raise run.out_of_range(step, last)
    windows = []
    for rank in range(run.replicas):
        route, window = replay.load(rank, route)
        if not window:
            raise refusal(f"the data of epoch {run.epoch} ends before step {step}. Use a checkpoint of a later epoch.")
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
        self.length = math.inf  # of the epoch in batches, once it has been opened
        self._undo = Undo(self.given.parts(), self.given.samplers())
        self._states = [(each, generators.get_state(each)) for each in self._undo.generators]

    @contextmanager
    def opened(self, rank: int, route: Route) -> Iterator[CombinedIterator]:
        """Opens a rank's loaders at the start of a route. Afterwards the user's objects are as before."""
        saved = SavedRank(self.run, self.given, rank)
        try:
            steps = saved.open(route)
            self.length = saved.length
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

    def load(self, rank: int, route: Route) -> tuple[Route, list[RankBatch]]:
        """Returns a shorter route for the other ranks, and this rank's batches, which are none past the epoch's end."""
        with self.opened(rank, route) as steps:
            for _ in range(route.windows):
                if not list(self._window(steps.pass_over)):
                    break
            points = points_of(steps.positions)
            if [each[0] for each in points] == [each[0] for each in route.points]:  # a later pass needs the earlier
                route = Route(steps.number, points, 0)
            window = []
            for step in self._window(lambda: next(steps, None)):
                indices = [None if plan is None else plain_index(plan.indices) for plan in step.plans]
                nested = (tree_unflatten(list(each), self.given.nesting) for each in (indices, map(_kept, step.data)))
                window.append(RankBatch(rank, *nested))
            return route, window
