"""Says which items of one file have been consumed in one pass, whichever readers consumed them.

Readers that share a file each take a stripe of it: every k-th item. A reader that has it alone takes the only stripe.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lightning_data.order.computed import Indices

END = 2**62  # in place of an item's number: past the last


class Seen(NamedTuple):
    """Records what a file has given, so that a resume notices if it gives other items."""

    items: int = 0
    digest: int = 0  # of all those
    ended: bool = False  # it had no more


@dataclass(frozen=True)
class FileProgress:
    # For each number of stripes that the file was read in, the item of each stripe before which all are consumed.
    before: Mapping[int, Sequence[int]] = field(default_factory=dict)
    others: frozenset[int] = frozenset()  # consumed out of turn, from a shuffle buffer
    seen: Seen = field(default_factory=Seen)

    def has_consumed(self, item: int) -> bool:
        return item in self.others or any(item < ends[item % stripes] for stripes, ends in self.before.items())

    def unconsumed(self, items: Indices) -> Indices:
        for stripes, ends in self.before.items():
            items = items[items >= np.array(ends)[items % stripes]]
        return items[~np.isin(items, list(self.others))] if self.others else items

    def of_stripe(self, stripe: int, stripes: int) -> "FileProgress":
        """Returns as much of this as the reader of one stripe needs."""
        return FileProgress(self.before, frozenset(item for item in self.others if item % stripes == stripe), self.seen)

    def encode(self) -> list[Any]:
        return [[list(ends) for ends in self.before.values()], to_steps(sorted(self.others)), self.seen]

    @classmethod
    def decode(cls, stored: Sequence[Any]) -> "FileProgress":
        return cls({len(ends): ends for ends in stored[0]}, frozenset(from_steps(stored[1])), Seen(*stored[2]))


class StripeLeft(NamedTuple):
    """Says what one reader has left of its stripe of a file."""

    stripe: int
    stripes: int
    inherited: FileProgress  # as it was when the file was dealt
    start: int = 0  # all items of the stripe before this one are consumed
    consumed: Iterable[int] = ()  # and so are these
    seen: Seen = Seen()


def joined(left: Sequence[StripeLeft]) -> FileProgress:
    """Returns a file's progress, given its unfinished stripes."""
    before, stripes = dict(left[0].inherited.before), left[0].stripes
    ends = [END] * stripes
    for each in left:
        ends[each.stripe] = each.start
    if any(ends):
        before[stripes] = list(map(max, ends, before.get(stripes, ends)))
    others = np.array([item for each in left for item in (*each.inherited.others, *each.consumed)], np.int64)
    seen = max(seen for each in left for seen in (each.seen, each.inherited.seen))
    return FileProgress(before, frozenset(FileProgress(before).unconsumed(others).tolist()), seen)


def to_steps(numbers: Sequence[int]) -> list[int]:
    """Returns each number less the one before it, which compresses well."""
    return np.diff(np.array(numbers, np.int64), prepend=0).tolist()


def from_steps(steps: Sequence[int]) -> list[int]:
    return np.cumsum(np.array(steps, np.int64)).tolist()
