"""The order of a mix: sources take turns, and each is walked in an order of its own that is new in every lap."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lightning_data.order.computed import Indices, Order
from lightning_data.order.keys import mix, nth_of_each
from lightning_data.order.turns import Shares, turns_at

_ROUNDS = 16
_FEW = 16  # sources of one weight that keep their sequence, which is the most even. More are shuffled in each round


@dataclass(frozen=True, eq=False)
class Sources:
    """Runs of a dataset's indices. Those of one weight, as classes often are, take their turns as one team."""

    starts: Indices
    sizes: Indices
    shares: Shares  # 0 for one that is left out

    @cached_property
    def _teams(self) -> tuple[Shares, Indices, Indices, Indices]:
        """Their shares, their members one team after another, where each team begins among those, and its size."""
        shares = np.array(self.shares, np.int64)
        members = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)]
        negated, firsts, counts = np.unique(-shares[members], return_index=True, return_counts=True)
        return tuple((-negated * counts).tolist()), members, firsts, counts

    def turns_at(self, positions: Indices, key: int) -> tuple[Indices, Indices]:
        shares, members, firsts, counts = self._teams
        teams, turns = turns_at(shares, positions)
        rounds, places = np.divmod(turns, counts[teams])
        if (many := counts[teams] > _FEW).any():
            places[many] = _shuffled(places[many], counts[teams[many]], _keys(key, teams[many], rounds[many]))
        return members[firsts[teams] + places], rounds


@dataclass(frozen=True, eq=False)
class Mixed(Order):
    """One epoch of an endless order. Each epoch begins with a whole group."""

    sources: Sources
    length: int
    group_size: int
    key: int
    epoch: int

    @property
    def _groups(self) -> int:
        return -(-self.length // self.group_size)

    @cached_property
    def _unused(self) -> Indices:
        """For each source, what the ends of earlier epochs have cut off its groups. It gives those samples next."""
        cut = -self.length % self.group_size
        ends = np.arange(1, self.epoch + 1 if cut else 0, dtype=np.int64) * self._groups - 1
        last, _ = self.sources.turns_at(ends, mix(self.key, "turns"))
        return cut * np.bincount(last, minlength=len(self.sources.sizes))

    def at(self, positions: Indices) -> Indices:
        groups, places = np.divmod(positions, self.group_size)
        sources, turns = self.sources.turns_at(groups + self.epoch * self._groups, mix(self.key, "turns"))
        sizes = self.sources.sizes[sources]
        laps, within = np.divmod(turns * self.group_size + places - self._unused[sources], sizes)
        return self.sources.starts[sources] + _shuffled(within, sizes, _keys(self.key, sources, laps))


def _keys(key: int, owners: Indices, laps: Indices) -> NDArray[np.uint64]:
    return nth_of_each(key, nth_of_each(key, owners.astype(np.uint64)) + laps.astype(np.uint64))


def _shuffled(values: Indices, sizes: Indices, keys: NDArray[np.uint64]) -> Indices:
    """Each value under a permutation of its own size and key: the swap-or-not shuffle of Hoang, Morris and Rogaway."""
    for round_ in range(_ROUNDS):
        drawn = nth_of_each(round_, keys)
        partners = ((drawn >> np.uint64(1)).view(np.int64) - values) % sizes
        swaps = nth_of_each(0, drawn + np.maximum(values, partners).view(np.uint64)) >> np.uint64(63)
        values = values + (partners - values) * swaps.view(np.int64)
    return values
