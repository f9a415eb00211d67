"""Computes the order of a mix. Sources take turns, and each is shuffled anew whenever it has been used up."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from lightning_data.order.computed import Indices, Order
from lightning_data.order.keys import nth_of_each
from lightning_data.order.turns import Shares, counts_at, turns_at

_ROUNDS = 16
_FEW = 16  # sources of one weight that keep their sequence, which is the most even. More are shuffled in each round


class _Teams:
    """Groups the sources of equal weight, as classes often are, into teams that take their turns as one."""

    def __init__(self, shares: Shares) -> None:
        given = np.array(shares, np.int64)
        self._members = np.argsort(-given, kind="stable")[: np.count_nonzero(given)]  # one team after another
        negated, self._firsts, self._sizes = np.unique(-given[self._members], return_index=True, return_counts=True)
        self._shares, self._sources = tuple((-negated * self._sizes).tolist()), len(shares)
        self._lasts: dict[int, Indices] = {}  # by an epoch's turns, the source that ends each epoch

    def turns_at(self, positions: Indices) -> tuple[Indices, Indices]:
        """Returns the source at each position, and how many turns it has had before."""
        return self._in_teams(*turns_at(self._shares, positions))

    def counts_at(self, position: int) -> Indices:
        """Returns the turns that each source has had before a position."""
        counts = np.zeros(self._sources, np.int64)
        rounds, rests = np.divmod(counts_at(self._shares, position), self._sizes)
        teams = np.repeat(np.arange(len(rounds)), self._sizes)
        places = np.arange(len(teams)) - self._firsts[teams]
        sources, _ = self._in_teams(teams, rounds[teams] * self._sizes[teams] + places)
        counts[sources] = rounds[teams] + (places < rests[teams])
        return counts

    def lasts(self, turns: int, epochs: int) -> Indices:
        """Returns how often each source has had the last of an epoch's ``turns``."""
        known = self._lasts.get(turns, np.empty(0, np.int64))
        new, _ = self.turns_at(np.arange(len(known) + 1, epochs + 1, dtype=np.int64) * turns - 1)
        known = self._lasts[turns] = np.concatenate([known, new])
        return np.bincount(known[:epochs], minlength=self._sources)

    def _in_teams(self, teams: Indices, turns: Indices) -> tuple[Indices, Indices]:
        rounds, places = np.divmod(turns, sizes := self._sizes[teams])
        if (many := sizes > _FEW).any():
            places[many] = _shuffled(places[many], sizes[many], _keys(0, teams[many], rounds[many]))
        return self._members[self._firsts[teams] + places], rounds


_teams_of = lru_cache(maxsize=8)(_Teams)


@dataclass(frozen=True)
class Mix:
    """The settings of a mix, and how far its sources had come when those began to hold. No seed has a part in it."""

    sizes: tuple[int, ...]  # of the sources, which follow one another in the dataset
    shares: Shares  # 0 for one that is left out
    length: int  # of an epoch, which begins with a whole group
    group_size: int
    since: int = 0  # the epoch from which these settings hold
    given: tuple[int, ...] = ()  # each source's samples before that

    @property
    def groups(self) -> int:
        return -(-self.length // self.group_size)

    @cached_property
    def starts(self) -> Indices:
        return np.cumsum([0, *self.sizes], dtype=np.int64)[:-1]

    def after(self, earlier: "Mix | None", epoch: int) -> "Mix":
        """Puts this mix in the place of ``earlier`` from ``epoch`` on. Sources of the same index and size go on."""
        if earlier is None or epoch < earlier.since:
            return replace(self, since=0, given=())
        if replace(self, since=earlier.since, given=earlier.given) == earlier:
            return earlier
        epochs = epoch - earlier.since
        taken = _teams_of(earlier.shares).counts_at(epochs * earlier.groups) * earlier.group_size
        counts = dict(zip(enumerate(earlier.sizes), (taken + earlier.offsets(epochs)).tolist(), strict=True))
        return replace(self, since=epoch, given=tuple(counts.get(each, 0) for each in enumerate(self.sizes)))

    def offsets(self, epochs: int) -> Indices:
        """Returns each source's offset from its whole groups. What an epoch's end cuts off a group comes next."""
        cut, given = -self.length % self.group_size, np.array(self.given or [0] * len(self.sizes), np.int64)
        return given - cut * _teams_of(self.shares).lasts(self.groups, epochs) if cut else given


class Mixed(Order):
    """One epoch of a mix's endless order."""

    def __init__(self, mix: Mix, key: int, epoch: int) -> None:
        self._mix = mix if epoch >= mix.since else mix.after(None, epoch)
        self.length, self._key, self._epochs = mix.length, key, epoch - self._mix.since

    @cached_property
    def _parts(self) -> tuple[_Teams, Indices, Indices]:
        return _teams_of(self._mix.shares), np.array(self._mix.sizes, np.int64), self._mix.offsets(self._epochs)

    def at(self, positions: Indices) -> Indices:
        mix, (teams, sizes, offsets) = self._mix, self._parts
        groups, places = np.divmod(positions, mix.group_size)
        sources, turns = teams.turns_at(groups + self._epochs * mix.groups)
        laps, within = np.divmod(turns * mix.group_size + places + offsets[sources], sizes[sources])
        return mix.starts[sources] + _shuffled(within, sizes[sources], _keys(self._key, sources, laps))


def _keys(key: int, owners: Indices, laps: Indices) -> NDArray[np.uint64]:
    return nth_of_each(key, nth_of_each(key, owners.astype(np.uint64)) + laps.astype(np.uint64))


def _shuffled(values: Indices, sizes: Indices, keys: NDArray[np.uint64]) -> Indices:
    """Permutes each value by its own size and key, with the swap-or-not shuffle of Hoang, Morris and Rogaway."""
    for round_ in range(_ROUNDS):
        drawn = nth_of_each(round_, keys)
        partners = ((drawn >> np.uint64(1)).view(np.int64) - values) % sizes
        swaps = nth_of_each(0, drawn + np.maximum(values, partners).view(np.uint64)) >> np.uint64(63)
        values = values + (partners - values) * swaps.view(np.int64)
    return values
