"""Defines orders that are computed from the position, in constant memory and time."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from lightning_data.order.keys import derive_seed, nth, nth_of_each

Indices = NDArray[np.int64]

# A Feistel network over few bits reaches few of the possible permutations, so small ones are sorted into a table.
_TABLE_LIMIT = 2**16
_ROUNDS = 4
_LOOKUP_BITS = 16  # a round with no more input bits than these is looked up, not computed


class Order(ABC):
    """A sequence of indices that can be read at any positions, without reading those before them."""

    length: int

    @abstractmethod
    def at(self, positions: Indices) -> Indices: ...


@dataclass(frozen=True)
class Computed(Order):
    """An order of ``length`` indices below ``size``. With a ``key`` they are drawn as by torch's RandomSampler."""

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
            return permute(positions, self.size, derive_seed(self.key, 0))
        laps, within = np.divmod(positions, self.size)
        indices = np.empty_like(positions)
        for lap in np.unique(laps):
            chosen = laps == lap
            indices[chosen] = permute(within[chosen], self.size, derive_seed(self.key, int(lap)))
        return indices


def permute(positions: Indices, size: int, key: int) -> Indices:
    """Returns where the permutation of ``range(size)`` with this key sends each position."""
    if size <= _TABLE_LIMIT:
        return _table(size, key)[positions]
    bits = (size - 1).bit_length()
    values = _feistel(positions, bits, key)
    outside = np.flatnonzero(values >= size)
    while outside.size:  # cycle walking: fewer than half of the values land outside each time
        again = _feistel(values[outside], bits, key)
        values[outside] = again
        outside = outside[again >= size]
    return values


@lru_cache(maxsize=4)
def _table(size: int, key: int) -> Indices:
    return np.argsort(nth_of_each(key, np.arange(size, dtype=np.uint64))).astype(np.int64)


def _feistel(values: Indices, bits: int, key: int) -> Indices:
    low_bits, high_bits = bits // 2, bits - bits // 2
    high, low = values >> low_bits, values & (2**low_bits - 1)
    for round_ in range(0, _ROUNDS, 2):
        high ^= _round(nth(key, round_), low_bits, high_bits)(low)
        low ^= _round(nth(key, round_ + 1), high_bits, low_bits)(high)
    return (high << low_bits) | low


@lru_cache(maxsize=4 * _ROUNDS)
def _round(key: int, bits_in: int, bits_out: int) -> Callable[[Indices], Indices]:
    def compute(half: Indices) -> Indices:
        return (nth_of_each(key, half.astype(np.uint64)) >> np.uint64(64 - bits_out)).astype(np.int64)

    return compute(np.arange(2**bits_in)).take if bits_in <= _LOOKUP_BITS else compute
