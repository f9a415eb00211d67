"""Reads one epoch from one or more loaders, a batch of each in every step."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lightning_data.iteration.modes import Mode, deciding
from lightning_data.iteration.opener import Opener
from lightning_data.loaders.batch import Batch, EmptyLoaderError
from lightning_data.loaders.position import Position
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.order.layout import BatchPlan
from lightning_data.order.rows import Rows


class StepBatch(NamedTuple):
    """What the loop gets for one step."""

    data: list[Any]  # one batch of each loader
    number: int
    last: bool
    positions: Sequence[Position] = ()  # after it; after the last, where the next passes start
    samples: int = 0  # of the first loader
    plan: BatchPlan | None = None  # likewise, if known
    place: int = 0  # orders the steps of all ranks; the same for the pieces of a step that was cut
    loader: int = 0  # which one, where they take turns
    replay: bool = False  # it keeps this rank in step with the others, and must not count
    rows: Sequence[Rows | None] = ()  # in evaluation, for each loader; None for one that has no batch in this step
    plans: Sequence[BatchPlan | None] = ()  # in training, for each loader


def count(loader: PreparedLoader, batch: Batch) -> None:
    """Enters a batch that has reached a step in the loader's counters."""
    stats = loader.context.stats
    stats.batches += 1
    stats.samples += batch.samples
    stats.repeated += batch.samples if batch.position.cycle else batch.repeats
    if stats.sources is not None:
        stats.sources.add(batch.sources)
        _reach(loader, batch.position)


def _count_as_dropped(loader: PreparedLoader, batch: Batch) -> None:
    """Enters a batch that was passed over. A `MixSampler` does not give its samples again."""
    stats = loader.context.stats
    stats.dropped += 0 if batch.position.cycle else batch.samples - batch.repeats
    if stats.sources is not None:
        _reach(loader, batch.position)


def _reach(loader: PreparedLoader, position: Position) -> None:
    if (progress := loader.context.mix_progress) is not None:
        progress.reach((position.epoch, position.cycle), position.entries)


def _warn_of_pairs(loader: PreparedLoader, loaders: Sequence[PreparedLoader]) -> None:
    """Warns after a bad sample if another loader has the same length, as the two may be meant to go row by row."""
    own = loader.indexed_length()
    if own is not None and [each.indexed_length() for each in loaders].count(own) > 1:
        loader.context.warn(
            "pairs",
            f"After a bad sample, the rows of {loader.name} no longer match those of the loaders that it is combined"
            " with. If they belong together, give one loader a `torch.utils.data.StackDataset` of their datasets.",
            everywhere=True,
        )


class CombinedIterator(Iterator[StepBatch]):
    """Reads loaders in step, from step ``number`` until the mode ends the epoch or step ``limit`` is reached."""

    def __init__(
        self,
        loaders: Sequence[PreparedLoader],
        positions: Sequence[Position],
        mode: Mode,
        opener: Opener,
        limit: float = math.inf,
        number: int = 0,
    ) -> None:
        self._loaders, self._mode, self._open, self._limit, self.number = loaders, mode, opener, limit, number
        self.positions, self._deciding = list(positions), deciding(loaders)
        self._members = [
            opener(loader, at, self._limit - self.number) for loader, at in zip(loaders, positions, strict=True)
        ]
        self._spent = [False] * len(loaders)  # the member's pass has given its last batch
        self._over, self._loads = False, True
        self._before = tuple(positions)  # the latest step

    def _has_ended(self, at: int) -> bool:
        if (steps := self._loaders[at].cycle_to) is not None:
            return self.number >= steps
        return self._spent[at] or self.positions[at].cycle > 0

    def _is_over(self) -> bool:
        return self.number >= self._limit or self._mode.is_over([self._has_ended(at) for at in self._deciding])

    def __next__(self) -> StepBatch:
        if self._over or self._is_over():
            raise StopIteration
        batches: list[Batch | None] = [None] * len(self._members)
        self._before = tuple(self.positions)
        for at in self._deciding:  # first those that may yet end unannounced
            if self._loaders[at].cycle_to is None and not self._has_ended(at):
                batches[at] = self._read(at)
                if batches[at] is None and self._is_over():
                    self._drop_rests(batches)
                    raise StopIteration
        for at, loader in enumerate(self._loaders):
            if (batch := batches[at] or self._read_on(at)) is not None:
                batches[at], self.positions[at], self._spent[at] = batch, batch.position, batch.last
                (count if self._loads else _count_as_dropped)(loader, batch)
            if loader.context.stats.bad_samples and len(self._loaders) > 1:
                _warn_of_pairs(loader, self._loaders)
        self.number += 1
        if last := self._is_over():
            self._drop_rests(())
        data, first = [None if batch is None else batch.data for batch in batches], batches[0]
        positions = self.close() if last else tuple(self.positions)
        samples, plan = (0, None) if first is None else (first.samples, first.plan)
        place = max(self.number, 0 if first is None else first.position.batches)  # which counts left-out batches
        rows = [None if batch is None else batch.rows for batch in batches]
        plans = [None if batch is None else batch.plan for batch in batches]
        return StepBatch(data, self.number - 1, last, positions, samples, plan, place, rows=rows, plans=plans)

    def pass_over(self) -> StepBatch | None:
        """Takes the next step, if there is one, and counts it as dropped. Indexable data is not loaded for it."""
        self._set_loading(False)
        try:
            return next(self, None)
        finally:
            self._set_loading(True)

    def _set_loading(self, loads: bool) -> None:
        self._loads = loads
        for member in self._members:
            member.set_loading(loads)

    def _read(self, at: int) -> Batch | None:
        batch = None if self._spent[at] else next(self._members[at], None)
        self._spent[at] |= batch is None
        return batch

    def _read_on(self, at: int) -> Batch | None:
        """Reads the next batch of a loader that has ended once, or that the user cycles."""
        loader = self._loaders[at]
        if self._has_ended(at) and not self._mode.restarts:
            if self.positions[at].batches or self.positions[at].cycle or loader.context.stage != "train":
                return None
        if (batch := self._read(at)) is None and (self.positions[at].batches or self.positions[at].cycle):
            self.positions[at], self._spent[at] = self._members[at].close(), False
            self._members[at] = self._open(loader, self.positions[at], self._limit - self.number)
            self._members[at].set_loading(self._loads)
            batch = self._read(at)
        if batch is None:
            again = " when it starts over" if self.positions[at].cycle else ""
            raise EmptyLoaderError(
                f"There is no batch in {loader.name}{again}, while other loaders have more. Remove it, or give it data"
                " that can be iterated more than once."
            )
        return batch

    def _drop_rests(self, unused: Sequence[Batch | None]) -> None:
        """Counts what the loaders have left as dropped, since the epoch has ended with another."""
        self._over = True
        for loader, batch in zip(self._loaders, unused, strict=False):
            loader.context.stats.dropped += 0 if batch is None else batch.samples
        if self.number < self._limit:
            for at, member in enumerate(self._members):
                if not (self._spent[at] or self._has_ended(at)):
                    member.drop_rest(read_on=False)

    def give_back(self) -> None:
        """Notes that the latest step was not trained on, so that a `MixSampler` gives its samples again."""
        for loader, position in zip(self._loaders, self._before, strict=True):
            _reach(loader, position)

    def empty_loaders(self) -> list[PreparedLoader]:
        return [loader for loader, spent in zip(self._loaders, self._spent, strict=True) if spent]

    def close(self) -> tuple[Position, ...]:
        """Returns where the next passes start."""
        self._over = True
        return tuple(member.close() for member in self._members)
