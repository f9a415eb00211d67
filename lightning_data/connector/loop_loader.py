"""Defines the loader that a Fabric or plain torch loop iterates. It is a thin client of a `StageRunner`."""

import math
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch

from lightning_data.checkpoint import envelope, version_1
from lightning_data.checkpoint.format import FabricRecord
from lightning_data.connector.loop_job import LoopJob
from lightning_data.connector.runner import SavedStage, StageRunner
from lightning_data.iteration.combined import CombinedIterator, StepBatch
from lightning_data.iteration.evaluation import EvaluationSettings, timed
from lightning_data.iteration.exact_evaluation import Collectives
from lightning_data.iteration.opener import Opener
from lightning_data.loaders.position import Position
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.options import Caller
from lightning_data.randomness import generators
from lightning_data.ranks.base import Ranks
from lightning_data.ranks.node import ranks_on_this_node
from lightning_data.report.table import Report, summarise

_PATIENCE = 15.0  # seconds that rank 0 waits for the other ranks' states


@dataclass
class _Epoch:
    """Notes how far the iteration that is under way has come."""

    position: Position
    generators: dict[str, Any]  # as they were when it began
    batches: int = 0
    finished: bool = False


class LoopLoader:
    """This rank's share of a loader. Attributes that it does not have itself are those of the loader."""

    def __init__(
        self, loader: PreparedLoader, job: LoopJob, device: torch.device | None, move: Callable[[Any], Any] | None
    ) -> None:
        self._runner, self._job, self._move, self.device = StageRunner([loader]), job, move, device
        self._current: _Epoch | None = None
        self._loaded: tuple[FabricRecord, SavedStage] | None = None  # until the next iteration
        self._knows_epoch = loader.context.stage == "train"  # or datasets keep theirs until `set_epoch` is called
        weakref.finalize(self, self._runner.release).atexit = False

    @property
    def _loader(self) -> PreparedLoader:
        return self._runner.loaders[0]

    def __getattr__(self, name: str) -> Any:
        if name in ("_runner", "_loader"):
            raise AttributeError(name)
        return getattr(self._loader.loader, name)

    def __len__(self) -> int:
        length = self._loader.cycle_to or self._loader.length()
        if length is None or length == math.inf:
            raise TypeError(f"{self._loader.name} has no length.")
        return int(length)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next iteration's epoch. Without it, a training loader's iterations count up from 0."""
        self._runner.choose_epoch(epoch)
        self._current, self._knows_epoch = None, True

    def __iter__(self) -> Iterator[Any]:
        with closing(self._train() if self._loader.context.stage == "train" else self._evaluate()) as steps:
            for step in steps:
                yield step.data[0] if self._move is None else self._move(step.data[0])

    def _ranks_that_may_differ(self) -> Ranks:
        """Returns this rank alone if the steps follow from the order, so that a rank may iterate by itself."""
        loader = self._loader
        return Ranks() if loader.dealt and loader.predictable else loader.context.ranks

    def _train(self) -> Generator[StepBatch, None, None]:
        runner, stats = self._runner, self._loader.context.stats
        if self._current is not None:  # the last iteration was left early
            runner.choose_epoch(runner.epoch + 1)
        ranks, dropped = self._ranks_that_may_differ() if torch.is_grad_enabled() else Ranks(), stats.dropped
        current, steps = self._begin(ranks)
        self._current = current
        if steps is not None:
            try:
                for step in timed(steps, runner.loaders):
                    current.position, current.batches, current.finished = step.positions[0], steps.number, step.last
                    yield step
            finally:
                runner.end_epoch(steps.close())
        if self._current is current:
            runner.choose_epoch(runner.epoch + 1)
            self._current = None
        if ranks.size > 1 and stats.dropped > dropped and not getattr(self._loader.loader, "drop_last", False):
            self._loader.context.warn(
                "dropped",
                f"Rank {ranks.rank} left at least {stats.dropped - dropped} samples of {self._loader.name} unread, to"
                ' end the epoch with the other ranks. To read everything, as in evaluation, pass `stage="val"`.',
                everywhere=True,
            )

    def _begin(self, ranks: Ranks) -> tuple[_Epoch, CombinedIterator | None]:
        """Opens the next epoch, or the rest of a loaded one. It has no steps if all ran before the checkpoint."""
        runner, (record, saved), self._loaded = self._runner, self._loaded or (None, None), None
        done, ended = 0, False
        if record is not None and saved is not None:
            if saved.inside_epoch and saved.epoch == runner.epoch:
                done, ended = record["batch"], saved.ends_epoch
            runner.catch_up()
            self._restore_generators(record["epoch_generators" if done and not ended else "generators"])
        if ended:
            runner.end_epoch(runner.start_positions())
            return _Epoch(runner.starts[0], {}, done, finished=True), None
        at_start = generators.encode_all(self._loader.generators())
        runner.start_epoch(runner.epoch)
        steps = runner.train(runner.start_positions(), Opener(ranks), done=done)
        if record is not None and done:
            self._restore_generators(record["generators"])
        return _Epoch(steps.positions[0], at_start, done), steps

    def _evaluate(self) -> Generator[StepBatch, None, None]:
        runner, ranks = self._runner, self._ranks_that_may_differ()
        if self._loaded is not None:
            self._restore_generators(self._loaded[0]["generators"])
            self._loaded = None
        runner.start_epoch(runner.epoch, datasets=self._knows_epoch)
        replays = ranks.size > 1 and self._loader.context.pad  # an order is padded, and anything else by replays
        collectives = Collectives.CERTAIN if replays else Collectives.IGNORED
        return runner.evaluate(EvaluationSettings(ranks, [math.inf], [math.inf], collectives))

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
        if self._loaded is not None:
            return envelope.seal(self._loaded[0])
        loader, runner, epoch = self._loader, self._runner, self._runner.epoch
        current = self._current or _Epoch(runner.starts[0].in_epoch(epoch), {})
        (record,) = runner.records([current.position], epoch + 1 if current.finished else None)
        own = record, generators.encode_all(loader.generators()), current.generators
        key = f"{loader.context.salt}/{epoch}/{current.batches}"
        alike = record["is_global"] or loader.context.stage != "train"
        ranks = [own] if alike else loader.context.ranks.collect(key, own, _PATIENCE)
        if None in ranks and loader.context.ranks.rank == 0:
            loader.context.warn(
                "absent",
                f"Some ranks did not ask for the state of {loader.name} with rank 0, so it lacks their places in the"
                " data. Call `state_dict()` on every rank, even if only rank 0 saves it.",
            )
        loaders, now, at_start = map(list, zip(*(each or (None, None, None) for each in ranks), strict=True))
        progress = {"epoch": epoch, "batch": current.batches, "finished": current.finished}
        return envelope.seal({**progress, "loaders": loaders, "generators": now, "epoch_generators": at_start})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next iteration yield what was left of the epoch in which the state was taken."""
        stored: Any = envelope.unseal(state, "To start afresh, leave the loader out of the state that you load.")
        record = version_1.fabric_record(stored) if stored["version"] == 1 else stored
        own = self._own(record["loaders"])
        saved = SavedStage(
            records=[own or next(filter(None, record["loaders"]))],
            epoch=record["epoch"],
            inside_epoch=record["batch"] > 0,
            finished=record["finished"],
            borrowed=own is None,
            from_next_epoch=self._loader.context.options.resume_from_next_epoch,
        )
        self._runner.load(saved)
        self._loaded, self._current = (record, saved), None

    def _own(self, by_rank: list[Any]) -> Any:
        return by_rank[self._job.rank] if self._job.rank < len(by_rank) else None

    def _restore_generators(self, by_rank: list[Any]) -> None:
        generators.restore_all(self._loader.generators(), self._own(by_rank) or next(filter(None, by_rank), {}))


def check_not_prepared(loader: object, caller: Caller) -> None:
    if isinstance(loader, LoopLoader):
        raise ValueError(f"This loader has been through {caller.takes_loaders} already. Pass each loader once.")
