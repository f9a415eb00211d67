"""Defines the loader that a Fabric or plain torch loop iterates. It is a thin client of a `StageRunner`."""

import math
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

import torch

from lightning_data.connector.loop_epochs import LoopEpochs, ranks_that_may_differ
from lightning_data.connector.loop_job import LoopJob
from lightning_data.connector.runner import StageRunner
from lightning_data.iteration.combined import StepBatch
from lightning_data.iteration.evaluation import EvaluationSettings
from lightning_data.iteration.exact_evaluation import Collectives
from lightning_data.loaders.cycle_iterator import holds_loaders
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.options import Caller
from lightning_data.ranks.node import ranks_on_this_node
from lightning_data.report.long_waits import warning_of_long_waits
from lightning_data.report.table import Report, summarise


class LoopLoader:
    """This rank's share of a loader. Attributes that it does not have itself are those of the loader."""

    _runner: StageRunner
    _epochs: LoopEpochs
    _job: LoopJob
    _move: Callable[[Any], Any] | None
    device: torch.device | None

    def __init__(
        self, loader: PreparedLoader, job: LoopJob, device: torch.device | None, move: Callable[[Any], Any] | None
    ) -> None:
        runner = StageRunner([loader])
        vars(self).update(_runner=runner, _epochs=LoopEpochs(runner, job.rank), _job=job, _move=move, device=device)
        weakref.finalize(self, self._runner.release).atexit = False

    @property
    def _loader(self) -> PreparedLoader:
        return self._runner.loaders[0]

    def __getattr__(self, name: str) -> Any:
        if name in ("_runner", "_loader"):
            raise AttributeError(name)
        return getattr(self._loader.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self) and name in getattr(self._loader.loader, "__dict__", {}):
            setattr(self._loader.loader, name, value)
        else:
            vars(self)[name] = value

    def __len__(self) -> int:
        length = self._loader.cycle_to or self._loader.length()
        if length is None or length == math.inf:
            raise TypeError(f"{self._loader.name} has no length.")
        return int(length)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next iteration's epoch. Without it, a training loader's iterations count up from 0."""
        self._epochs.choose(int(epoch))

    def __iter__(self) -> Iterator[Any]:
        warning = warning_of_long_waits(self._runner.watched, self._job.rank, None, join=False)
        steps = self._epochs.train() if self._loader.context.stage == "train" else self._evaluate()
        with warning, closing(steps):
            for step in steps:
                yield step.data[0] if self._move is None else self._move(step.data[0])

    def _evaluate(self) -> Generator[StepBatch, None, None]:
        self._epochs.before_evaluation()
        ranks = ranks_that_may_differ(self._loader)
        replays = ranks.size > 1 and self._loader.context.pad  # an order is padded, and anything else by replays
        collectives = Collectives.CERTAIN if replays else Collectives.IGNORED
        settings = EvaluationSettings(ranks, [math.inf], [math.inf], collectives, may_leave_early=True)
        return self._runner.evaluate(settings)

    def gather_outputs(self, outputs: Any) -> Any:
        """Joins what the steps of the latest pass have made, with each sample's row once. Every rank must call it.

        Args:
            outputs: A list with an entry for each step: tensors, arrays or lists with a row for each sample, also in
                dicts and tuples.

        Returns:
            One such entry with the rows of all ranks, on the CPU. For indexable data they are in one device's order.

        Example:
            >>> scores = loader.gather_outputs([model(batch) for batch in loader])
        """
        if self._runner.evaluation is None:
            raise RuntimeError(
                f'`gather_outputs` needs an evaluation pass over {self._loader.name}. Give it `stage="val"`, `"test"`'
                ' or `"predict"`, and iterate it first.'
            )
        return self._runner.gather_outputs(outputs, 0, self._job.ranks())

    def data_report(self) -> Report:
        """Returns what has happened to this rank's data: a list of one dict, which prints as a table.

        It never communicates.
        """
        context = self._loader.context
        stats, local_ranks = [(context.rank, context.stats)], ranks_on_this_node(context.replicas)
        return Report([summarise(context.stage, 0, [self._job.rank], stats, context.options, local_ranks)])

    def state_dict(self) -> dict[str, Any]:
        """Returns the loader's position, as plain data. Call it on every rank, and save rank 0's.

        An evaluation pass is not resumed, so for such a loader it holds only the seeds.
        """
        return self._epochs.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next iteration yield what was left of the epoch in which the state was taken."""
        self._epochs.load_state_dict(state)


def check_one_loader(loader: object, caller: Caller) -> None:
    """Refuses a loader that has been prepared already, and a collection of loaders such as a ``CombinedLoader``."""
    if isinstance(loader, LoopLoader):
        raise ValueError(f"This loader has been through {caller.takes_loaders} already. Pass each loader once.")
    if hasattr(type(loader), "flattened") or holds_loaders(loader):
        raise TypeError(
            f"{caller.takes_loaders} takes single loaders, not a `{type(loader).__name__}` of them. Prepare each by"
            " itself, and `zip` the results. To repeat a short one, wrap it in `CycleIterator` first."
        )
