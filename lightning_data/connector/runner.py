"""`StageRunner`: the engine under the Trainer, Fabric and a plain torch loop.

A loop calls `start_epoch`, lets the user's hooks run, and then reads the steps of `train` or of `evaluate`. On a
resume it first calls `load` and `catch_up`, and `start_positions` then gives the checkpoint's positions.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_data.checkpoint.format import LoaderRecord
from lightning_data.checkpoint.loaders import StoredLoader, record_of
from lightning_data.iteration.combined import CombinedIterator, StepBatch
from lightning_data.iteration.evaluation import Evaluation, EvaluationSettings
from lightning_data.iteration.modes import MinSize, Mode
from lightning_data.iteration.opener import Opener
from lightning_data.loaders.position import Position
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.ranks.base import Ranks
from lightning_data.report.long_waits import Watched


@dataclass(frozen=True)
class SavedStage:
    """What a checkpoint says of a stage's loaders, as one rank of a resumed run reads it."""

    records: Sequence[LoaderRecord]
    epoch: int  # in which the checkpoint was saved
    inside_epoch: bool  # that epoch had begun
    finished: bool  # all batches of that epoch had run, so the positions are those of the next
    borrowed: bool  # this rank's records are missing, and these are another's
    from_next_epoch: bool  # the option `resume_from_next_epoch`
    user_loads: bool = False  # code of the user's has seen the checkpoint
    of_all_ranks: Sequence[Sequence[LoaderRecord]] = ()  # the records of each rank that has any

    @property
    def skips_rest(self) -> bool:
        return self.from_next_epoch and self.inside_epoch and not self.finished

    @property
    def ends_epoch(self) -> bool:
        """Whether the resumed run has no batch left in the checkpoint's epoch."""
        return self.finished or self.skips_rest


class StageRunner:
    """Runs the loaders of one stage, and owns their epoch, their positions, their workers and their saved state."""

    def __init__(self, loaders: Sequence[PreparedLoader], mode: Mode | None = None) -> None:
        self.loaders, self.mode = list(loaders), mode or MinSize()
        self.epoch = 0  # that is under way, or else the next
        self.starts = [Position()] * len(loaders)  # where each loader's next pass starts
        self.evaluation: Evaluation | None = None  # the latest
        self._saved: SavedStage | None = None  # until `start_positions` has used it
        self._stored: dict[int, StoredLoader] = {}  # by loader, the records that apply

    # The loaders.

    def take_over(self, earlier: "StageRunner") -> None:
        """Lets each loader go on where ``earlier`` left off, if a reload has given it the same data."""
        for at, (old, new) in enumerate(zip(earlier.loaders, self.loaders, strict=False)):
            if (readers := old.readers_record(earlier.starts[at])) is not None:
                self.starts[at] = new.start_after_reload(readers)
            elif old.source is new.source:
                self.starts[at], self.loaders[at] = earlier.starts[at], replace(new, integers=old.integers)

    def swap(self, at: int, prepare: Callable[[], PreparedLoader]) -> None:
        """Ends a loader, and starts the one that ``prepare`` gives afresh in its place."""
        self.loaders[at].release()
        self.loaders[at], self.starts[at] = prepare(), Position()

    def release(self) -> None:
        for loader in self.loaders:
            loader.release()

    def watched(self) -> list[Watched]:
        return [(loader.context.stats, loader.waiting_for) for loader in self.loaders]

    def generators(self) -> dict[str, Any]:
        """Returns the user's generators in all loaders, by the paths under which checkpoints hold their states."""
        found = enumerate(loader.generators() for loader in self.loaders)
        return {f"{number}/{path}": each for number, own in found for path, each in own.items()}

    # An epoch.

    def choose_epoch(self, epoch: int) -> None:
        """Makes this the next epoch, without telling any loader yet."""
        self.epoch = epoch

    def start_epoch(self, epoch: int, datasets: bool = True, only: Sequence[PreparedLoader] | None = None) -> None:
        """Calls ``set_epoch`` on the samplers, and on the datasets unless ``datasets`` is False. A collective.

        Loaders that are swapped in after that call get one of their own, as ``only``.
        """
        self.epoch = epoch
        for loader in self.loaders if only is None else only:
            loader.set_epoch(epoch, datasets)

    def start_positions(self) -> list[Position]:
        """Returns where the epoch begins, which for the first after `load` may be inside it."""
        if self._saved is None:
            return [start.in_epoch(self.epoch) for start in self.starts]
        self._check_resume(self._saved)
        positions = [self._stored_position(at, self._stored.get(at)) for at in range(len(self.loaders))]
        self._saved, self._stored = None, {}  # only now, so that a refusal is repeated
        return positions

    def seed_epoch(self, positions: Sequence[Position]) -> list[Position]:
        """Returns the positions with the epoch's seeds, as the loaders' generators give them now. A collective."""
        return [loader.seed_epoch(position) for loader, position in zip(self.loaders, positions, strict=True)]

    def train(
        self, positions: Sequence[Position], opener: Opener, limit: float = math.inf, done: int = 0
    ) -> CombinedIterator:
        """Opens a training epoch of at most ``limit`` steps, of which some may be ``done``. A collective."""
        return CombinedIterator(self.loaders, self.seed_epoch(positions), self.mode, opener, limit, done)

    def end_epoch(self, next_starts: Sequence[Position]) -> None:
        """Notes where the loaders' next passes start, which closing the steps of `train` returns."""
        self.starts = list(next_starts)

    def evaluate(self, settings: EvaluationSettings) -> Generator[StepBatch, None, None]:
        """Returns the steps of one evaluation pass."""
        self.evaluation = Evaluation(self.loaders, self.mode, settings)
        return self.evaluation.steps(lambda at: self.loaders[at].seed_epoch(self.starts[at].in_epoch(self.epoch)))

    def gather_outputs(self, outputs: Any, loader: int, ranks: Ranks) -> Any:
        """Joins all ranks' outputs of the latest evaluation pass over one loader. A collective."""
        assert self.evaluation is not None
        if loader not in range(len(self.loaders)):
            raise ValueError(
                f"`gather_outputs` got `dataloader_idx={loader!r}`, and the latest evaluation had {len(self.loaders)}"
                " loader(s). Give the index that the steps got."
            )
        return self.evaluation.logs[loader].gather(outputs, ranks)

    # Saving and resuming.

    def records(self, positions: Sequence[Position], next_epoch: int | None = None) -> list[LoaderRecord]:
        """Returns what a checkpoint holds of each loader. Between two epochs, give the number of the next."""
        at = positions if next_epoch is None else [position.in_epoch(next_epoch) for position in positions]
        return list(map(record_of, self.loaders, at))

    def load(self, saved: SavedStage, is_old_source: Callable[[object], bool] | None = None) -> None:
        """Gives the loaders their stored seeds, and keeps their positions for `start_positions`.

        Loaders that were due for a reload are new, but for the samplers and streams that ``is_old_source``.
        """
        self._saved, self._stored, self.epoch = saved, {}, saved.epoch
        for at, (loader, record) in enumerate(zip(self.loaders, saved.records, strict=False)):
            all_ranks = [records[at] for records in saved.of_all_ranks if at < len(records)]
            stored = StoredLoader(record, saved.epoch + saved.finished, saved.borrowed, saved.user_loads, all_ranks)
            stored.restore_mix(loader.context)
            if is_old_source is None:
                loader = self.loaders[at] = stored.with_stored_seeds(loader)
            has_state = loader.keeps_own_state or loader.keeps_stream_states
            goes_on = is_old_source is None or is_old_source(loader.source) or "readers" in record
            same = len(saved.records) == len(self.loaders) and goes_on
            if same and not (saved.skips_rest or (saved.from_next_epoch and has_state)):
                self._stored[at] = replace(stored, reloaded=is_old_source is not None)

    def catch_up(self) -> None:
        """Brings the user's samplers and streams to where the checkpoint's epoch began. A collective."""
        for at, stored in self._stored.items():
            stored.catch_up(self.loaders[at])

    def _check_resume(self, saved: SavedStage) -> None:
        before, now = len(saved.records), len(self.loaders)
        if before != now and saved.inside_epoch and not saved.ends_epoch:
            raise RuntimeError(
                f"Cannot resume inside the epoch: the number of training loaders was {before} and is now {now}."
                f" {self.loaders[0].context.resume_cure}"
            )
        for loader in self.loaders if saved.skips_rest else ():
            if loader.indexed_length() is None and loader.length() is None:
                loader.context.warn(
                    "restart",
                    f"With `resume_from_next_epoch`, {loader.name} starts again from its first item. If it is endless,"
                    " all that it has given is repeated: move it on yourself, or resume without that option.",
                )

    def _stored_position(self, at: int, stored: StoredLoader | None) -> Position:
        if stored is None or (stored.inside_epoch and stored.epoch != self.epoch):  # the loop has chosen another
            return Position(self.epoch)
        position = stored.position(self.loaders[at])
        if position.restored_by_user:  # the next checkpoint must know the loader as it is without that code
            self.loaders[at] = replace(self.loaders[at], integers=stored.record["integers"])
        return position._replace(epoch=self.epoch)

    def steps_done(self, positions: Sequence[Position], length: float, stored: int) -> int:
        """Counts the steps before these positions anew, as the epoch's ``length`` less what remains.

        Where only cycled loaders could tell, the ``stored`` count stands.
        """
        counted = [(each, at) for each, at in zip(self.loaders, positions, strict=True) if each.cycle_to is None]
        left = [each.steps_left(at) for each, at in counted]
        if length != math.inf and (known := [steps for steps in left if steps is not None]):
            return max(int(length - self.mode.length(known)), 0)
        read = (at.batches for (_, at), steps in zip(counted, left, strict=True) if steps is None and not at.cycle)
        return max(read, default=stored)
