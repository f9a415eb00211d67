"""Reads loaders so that each sample counts once, and a step that communicates still meets equal batches everywhere.

Ranks are left uneven where the step is known not to communicate. Otherwise the uneven part is cut into equal
batches, and ranks that have none *replay* another's.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import count
from typing import Any, cast

from torch.utils.data import default_collate

from lightning_data.loaders.epoch import Epoch, Turn
from lightning_data.loaders.feed import Feed
from lightning_data.loaders.passes import DealtPass
from lightning_data.loaders.reading import open_pass
from lightning_data.objects.containers import likely_rows, rows, sliced
from lightning_data.objects.parts import is_torch_loader
from lightning_data.order.layout import BatchPlan, Tail
from lightning_data.order.tails import align, fill
from lightning_data.ranks.base import Ranks

_MANY = 2**30


class Evaluation:
    """One loader, or several in step.

    A ``careful`` evaluation takes a step that has not run yet to communicate, and leaves no rank without a step:
    code that gathers its outputs at the epoch's end counts on one.
    """

    def __init__(
        self, feeds: Sequence[Feed], mode: str, limit: float, ranks: Ranks, careful: bool, suspected: bool
    ) -> None:
        self._feeds, self._mode, self._limit, self._ranks, self._careful = feeds, mode, limit, ranks, careful
        self._traffic = ranks.traffic()
        self._suspected = suspected  # the step's code looks as if it communicates
        self.steps = 0  # that any rank has run
        self.replays = False  # some rank has replayed

    def as_is(self, read_ahead: bool = True) -> Generator[Turn, None, None]:
        """Without regard to other ranks."""
        with closing(self._epoch(read_ahead)) as epoch:
            while epoch.more():
                yield epoch.take()

    def exactly(self) -> Generator[Turn, None, None]:
        dealt = all(feed.dealt and feed.predictable and feed.cycle_to is None for feed in self._feeds)
        if dealt and (self._zipped() or self._mode == "max_size"):
            yield from self._dealt()
        else:
            for feed in self._feeds:
                if len(self._feeds) > 1 and feed.ordering is not None:
                    feed.ordering.tail = Tail.PAD  # a step needs a batch of each
            yield from self._in_lockstep()
        if (talked := self._ranks.all_reduce_max([self._talked()])[0]) or self.steps:
            for feed in self._feeds:
                feed.communicates = feed.communicates or bool(talked)

    def _epoch(self, read_ahead: bool = True) -> Epoch:
        caps = [feed.length() for feed in self._feeds]
        return Epoch(self._feeds, self._mode, Ranks(), caps, self._limit, read_ahead=read_ahead)

    def _zipped(self) -> bool:
        orderings = [feed.ordering for feed in self._feeds if feed.ordering is not None]
        shapes = {(ordering.entries(), ordering.layout) for ordering in orderings}
        return len(orderings) == 1 or (len(shapes) == 1 and orderings[0].layout.batching)

    def _talked(self) -> bool:
        now = self._ranks.traffic()
        return self._careful if now is None else now != self._traffic

    def _level(self, talked: bool, lacking: bool) -> bool:
        """Whether the next step needs equal batches on all ranks."""
        known = self._feeds[0].communicates
        return bool(talked or known or (self._suspected and lacking)) or (
            self._careful and not self.steps and (known is None or lacking)
        )

    def _dealt(self) -> Iterator[Turn]:
        tail = None if self._limit == math.inf and self._zipped() else Tail.RAGGED  # or steps must stay as they are
        passes = [cast(DealtPass, open_pass(feed, feed.start, Ranks(), feed.length(), tail)) for feed in self._feeds]
        try:
            yield from self._follow(passes)
        finally:
            for each in passes:
                each.close()

    def _follow(self, passes: list[DealtPass]) -> Iterator[Turn]:
        number, zipped, level = count(), self._zipped(), bool(self._feeds[0].communicates)
        ends: set[int] = set()  # of the steps of the order that have begun: one that is cut counts once
        recut = False
        while steps := [(each, step) for each in passes if (step := each.lap.upcoming()) is not None]:
            first = steps[0][1]
            if first.end not in ends and len(ends) >= self._limit:
                return
            if any(step.uneven and (step.last or self.steps < 3 or not each.whole_batches) for each, step in steps):
                level = self._decide(steps)
            if level and not recut:
                recut = True
                for each in passes:
                    each.recut(align if zipped else fill)
                continue
            self.steps += 1
            self.replays |= level and zipped and first.uneven
            if self._limit < math.inf:
                ends.add(first.end)
            taking = [each for each, step in steps if step.samples and (level or not step.replay)]
            batches = [each.take() if each in taking else each.skip() for each in passes]  # type: ignore[func-returns-value]
            if taking:
                last = all(step.last for _, step in steps)
                yield Turn(batches, next(number), last, replay=first.replay, step=first, place=first.end)

    def _decide(self, steps: list[tuple[DealtPass, BatchPlan]]) -> bool:
        """A collective."""
        talked = bool(self._ranks.all_reduce_max([self._talked()])[0])
        lacking = any(not step.parts or not all(step.parts) for _, step in steps if step.uneven)
        if steps[0][0].whole_batches and not (talked or lacking or self._suspected):
            return bool(self._feeds[0].communicates)  # a batch sampler's batches are not cut on a mere chance
        return self._level(talked, lacking)

    def _in_lockstep(self) -> Iterator[Turn]:
        number, tally = count(), self._feeds[0].tally
        turn: Turn | None = None
        sliceable = _collates_plainly(self._feeds[0].loader)
        with closing(self._epoch()) as epoch:
            while True:
                if turn is None and epoch.more():
                    turn = epoch.take()
                size = rows(turn.batches) if turn else None
                sliceable |= size is not None and size == getattr(self._feeds[0].loader, "batch_size", None)
                own = [self._ranks.rank, 0, not (size and sliceable), -(size or 0)] if turn else [-1, 1, 0, -_MANY]
                donor, lacking, whole, least, talked = self._ranks.all_reduce_max([*own, self._talked()])
                if donor < 0:
                    return
                level = self._level(bool(talked), bool(lacking))
                self.steps += 1
                piece, turn = turn, None
                if piece and level and not whole and size is not None and size > -least:
                    turn = piece._replace(batches=sliced(piece.batches, slice(-least, None)), step=None)
                    piece = piece._replace(batches=sliced(piece.batches, slice(-least)), last=False, step=None)
                if level and lacking:
                    self.replays = True
                    batches = self._ranks.broadcast(piece.batches if piece else [], donor)
                    if piece is None:
                        tally.samples += likely_rows(batches)
                        tally.repeated += likely_rows(batches)
                        piece = Turn(batches, 0, False, replay=True)
                if piece:  # whether it is the last is for all ranks to say
                    yield piece._replace(number=next(number), last=False)


def _collates_plainly(loader: Any) -> bool:
    return is_torch_loader(loader) and loader.batch_size is not None and loader.collate_fn is default_collate


def effective_limit(limit: float, length: float) -> float:
    """A limit that cuts nothing is none, since the last step may become two."""
    return math.inf if limit >= length else limit
