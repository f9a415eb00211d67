"""Orders that are a function of the position: constant memory, and any position in constant time."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from lightning_data.order.keys import mix, nth, nth_of_each

Indices = NDArray[np.int64]

# A Feistel network over few bits reaches few of the possible permutations, so small ones are sorted into a table.
_TABLE_LIMIT = 2**16
_ROUNDS = 4


@dataclass(frozen=True)
class Computed:
    """``length`` indices below ``size``: in sequence, or drawn with ``key`` as torch's RandomSampler would."""

    size: int
    length: int
    key: int | None = None
    replacement: bool = False

    def at(self, positions: Indices) -> Indices:
        if self.key is None:
            return positions
        if self.replacement:
            return (nth_of_each(self.key, positions.astype(np.uint64)) % np.uint64(self.size)).astype(np.int64)
        if self.length <= self.size:
            return permute(positions, self.size, mix(self.key, 0))
        laps, within = np.divmod(positions, self.size)
        indices = np.empty_like(positions)
        for lap in np.unique(laps):
            chosen = laps == lap
            indices[chosen] = permute(within[chosen], self.size, mix(self.key, int(lap)))
        return indices


def permute(positions: Indices, size: int, key: int) -> Indices:
    """Where the permutation of ``range(size)`` with this key sends each position."""
    if size <= _TABLE_LIMIT:
        return _table(size, key)[positions]
    bits = (size - 1).bit_length()
    values = _feistel(positions.astype(np.uint64), bits, key)
    outside = np.flatnonzero(values >= size)
    while outside.size:  # cycle walking: fewer than half of the values land outside each time
        again = _feistel(values[outside], bits, key)
        values[outside] = again
        outside = outside[again >= size]
    return values.astype(np.int64)


@lru_cache(maxsize=4)
def _table(size: int, key: int) -> Indices:
    return np.argsort(nth_of_each(key, np.arange(size, dtype=np.uint64))).astype(np.int64)


def _feistel(values: NDArray[np.uint64], bits: int, key: int) -> NDArray[np.uint64]:
    low_bits = bits // 2
    high, low = values >> np.uint64(low_bits), values & np.uint64(2**low_bits - 1)
    for round_ in range(0, _ROUNDS, 2):
        high ^= nth_of_each(nth(key, round_), low) >> np.uint64(64 - (bits - low_bits))
        low ^= nth_of_each(nth(key, round_ + 1), high) >> np.uint64(64 - low_bits)
    return (high << np.uint64(low_bits)) | low
