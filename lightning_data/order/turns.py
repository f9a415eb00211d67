"""Decides which source has each turn, so that every source is always less than one turn off its share.

The j-th turn of a source with share w must fall between the times (j - 1) / w and j / w, where turn t is at t + 1/2.
Of the sources whose time has come, the one that is due first goes. Stored positions depend on this sequence.
"""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from heapq import heapify, heappop, heappush
from itertools import compress, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_data.order.computed import Indices

Shares = tuple[int, ...]  # positive. The sequence repeats after as many turns as their sum

_FINEST = 2**61
_SIMPLE = 10**6  # the largest denominator that a float is taken to stand for
_RARE = 2**16, 16  # a source is rare with less than one turn in so many, and in so many for each source
_BLOCK = 2**14, 2**18  # the fewest and the most turns that are computed at a time


def whole_shares(weights: Sequence[float]) -> Shares:
    """Turns positive weights into whole numbers in the same proportion: 0.7, 0.2 and 0.1 become 7, 2 and 1."""
    exact = {weight: _fraction(weight) for weight in set(weights)}
    scale = Fraction(math.lcm(*(each.denominator for each in exact.values())))
    scale = min(
        scale / math.gcd(*(int(each * scale) for each in exact.values())), _FINEST / Fraction(math.fsum(weights))
    )
    whole = {weight: max(round(each * scale), 1) for weight, each in exact.items()}
    return tuple(whole[weight] for weight in weights)


def _fraction(weight: float) -> Fraction:
    simple = Fraction(weight).limit_denominator(_SIMPLE)
    return simple if float(simple) == weight else Fraction(weight)


def take_turns(shares: Shares, counts: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yields each next source and its number of earlier turns, for ever, starting after ``counts`` turns of each."""
    counts, period, now = list(counts), sum(shares), sum(counts)

    def due(source: int, turn: int) -> tuple[int, int]:
        return (2 * turn * period + shares[source] - 1) // (2 * shares[source]), source

    waiting, ready = [due(*each) for each in enumerate(counts)], list[tuple[int, int]]()
    heapify(waiting)
    while True:
        while waiting and waiting[0][0] <= now:
            source = heappop(waiting)[1]
            heappush(ready, due(source, counts[source] + 1))
        heappush(waiting, chosen := heappop(ready))
        yield chosen[1], counts[chosen[1]]
        counts[chosen[1]] += 1
        now += 1


def turns_at(shares: Shares, positions: Indices) -> tuple[Indices, Indices]:
    """Returns the source at each position and its earlier turns, in a time that does not grow with the position.

    A seek looks back over the gap between two turns of the rarest source. So very rare ones take their turns as one,
    and share those among themselves. That moves the others by half a turn, for which their windows leave room.
    """
    if not (is_rare := _rare(shares)).any():
        return _turns_at(shares, positions)
    before, after = (_rare_turns(shares, at.astype(object)).astype(np.int64) for at in (positions, positions + 1))
    sources, turns = np.empty_like(positions), np.empty_like(positions)
    for members, chosen, at in ((is_rare, after > before, before), (~is_rare, after == before, positions - before)):
        own, turns[chosen] = _turns_at(tuple(compress(shares, members)), at[chosen])
        sources[chosen] = np.flatnonzero(members)[own]
    return sources, turns


def counts_at(shares: Shares, position: int) -> Indices:
    """Returns the turns that each source has had before a position."""
    is_rare, counts = _rare(shares), np.zeros(len(shares), np.int64)
    rare = _rare_turns(shares, position)
    for members, at in ((is_rare, rare), (~is_rare, position - rare)):
        if own := tuple(compress(shares, members)):
            laps, within = divmod(at, sum(own))
            counts[members] = laps * np.array(own, np.int64) + _counts(own, within)
    return counts


def _rare(shares: Shares) -> NDArray[np.bool_]:
    is_rare = np.array(shares, np.int64) < sum(shares) // max(_RARE[0], _RARE[1] * len(shares))
    return is_rare & ~is_rare.all()


def _rare_turns(shares: Shares, positions: Any) -> Any:
    period = sum(shares)
    return (2 * sum(compress(shares, _rare(shares))) * positions + period) // (2 * period)


def _turns_at(shares: Shares, positions: Indices) -> tuple[Indices, Indices]:
    period = sum(shares)
    size = min(max(period // min(shares), _BLOCK[0]), _BLOCK[1])
    laps, within = np.divmod(positions, period)
    blocks, found = within // size, np.empty((len(positions), 2), np.int64)
    for block in np.unique(blocks).tolist():
        chosen = blocks == block
        found[chosen] = _block(shares, block * size, min(size, period - block * size))[within[chosen] % size]
    found[:, 1] += laps * np.array(shares, np.int64)[found[:, 0]]
    return found[:, 0], found[:, 1]


@lru_cache(maxsize=8)
def _block(shares: Shares, start: int, size: int) -> Indices:
    return np.array(list(islice(take_turns(shares, _counts(shares, start)), size)), np.int64)


def _counts(shares: Shares, position: int) -> list[int]:
    """Replays the turns shortly before a position from estimated counts, which are exact once all had a turn."""
    period = sum(shares)
    first = max(position - period // min(shares) - 3, 0)
    counts = [first * share // period for share in shares]
    partway = (source for source, share in enumerate(shares) if first * share % period)
    for source in islice(partway, first - sum(counts)):
        counts[source] += 1
    for source, before in islice(take_turns(shares, counts), position - first):
        counts[source] = before + 1
    return counts
