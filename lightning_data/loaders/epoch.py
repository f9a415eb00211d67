"""One epoch over several loaders in step, in one of Lightning's modes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_data.loaders.feed import Feed, Position
from lightning_data.loaders.passes import EmptyLoaderError, Pass
from lightning_data.loaders.reading import open_pass
from lightning_data.order.layout import BatchPlan
from lightning_data.ranks.base import Ranks


class Turn(NamedTuple):
    """What the loop gets for one step."""

    batches: list[Any]  # one for each loader
    number: int
    last: bool
    loader: int = 0  # which one, where they take turns
    replay: bool = False  # it keeps this rank level with the others, and must not count
    step: BatchPlan | None = None  # of the first loader, if known
    place: int = 0  # orders the steps of all ranks; the same for the pieces of a step that was cut


def epoch_length(feeds: Sequence[Feed], lengths: Sequence[float], mode: str) -> float:
    """An endless `CycleIterator` lasts as long as the others."""
    counted = [length for feed, length in zip(feeds, lengths, strict=True) if feed.cycle_to != math.inf] or lengths
    return min(counted) if mode == "min_size" else sum(counted) if mode == "sequential" else max(counted)


class Epoch:
    """``ranks`` are those with which each loader must end together, and ``caps`` the lengths agreed with them."""

    def __init__(
        self,
        feeds: Sequence[Feed],
        mode: str,
        ranks: Ranks,
        caps: Sequence[int | None],
        limit: float = math.inf,
        number: int = 0,
        read_ahead: bool = True,
    ) -> None:
        self._mode, self._ranks, self._caps, self._limit = mode, ranks, caps, limit
        self._read_ahead = read_ahead
        self.number, self._ended = number, False
        self.passes = [open_pass(feed, feed.start, ranks, cap) for feed, cap in zip(feeds, caps, strict=True)]
        self._deciding = [i for i, feed in enumerate(feeds) if feed.cycle_to != math.inf] or list(range(len(feeds)))

    @property
    def positions(self) -> tuple[Position, ...]:
        return tuple([each.position for each in self.passes])

    def next_starts(self) -> tuple[Position, ...]:
        return tuple(each.next_start() for each in self.passes)

    def _member_more(self, member: Pass, certain: bool) -> bool:
        if member.feed.cycle_to is not None:
            return self.number < member.feed.cycle_to
        if self._mode == "max_size_cycle" and member.position.cycle:
            return False
        return member.more() if certain else member.may_have_more(self._read_ahead)

    def more(self, certain: bool = True) -> bool:
        """If not ``certain``, may say yes wrongly rather than read ahead where that is unsafe."""
        if self.number >= self._limit:
            return False
        decisive = self._mode != "min_size"  # the answer by which one member decides for all
        for i in self._deciding:
            if self._member_more(self.passes[i], certain) == decisive:
                return decisive
        return not decisive

    def take(self) -> Turn:
        """Only after `more`."""
        batches = [self._take(i) for i in range(len(self.passes))]
        self.number += 1
        self._ended = not self.more(certain=False)
        return Turn(batches, self.number - 1, self._ended, step=self.passes[0].step, place=self.number)

    def _take(self, i: int) -> Any:
        member = self.passes[i]
        feed = member.feed
        if self._mode == "max_size" and feed.cycle_to is not None and self.number >= feed.cycle_to:
            return None
        if not member.more():
            if (
                self._mode == "max_size"
                and feed.cycle_to is None
                and (member.position.batches or feed.context.stage != "train")
            ):
                return None
            member.close()
            if member.position.batches:
                start = feed.start._replace(cycle=member.position.cycle + 1)
                member = self.passes[i] = open_pass(feed, start, self._ranks, self._caps[i])
            if not member.more():
                raise EmptyLoaderError(
                    f"There is no batch in {feed.name}"
                    + " when it starts over" * bool(member.position.cycle)
                    + ", while"
                    " other loaders have more. Remove it, or give it data that can be iterated more than once."
                )
        return member.take()

    def close(self) -> None:
        for member in self.passes:
            if self._mode == "min_size" and len(self.passes) > 1 and self._ended and self.number < self._limit:
                member.count_unread()
            member.close()
