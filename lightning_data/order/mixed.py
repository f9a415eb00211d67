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
        self._lasts: dict[tuple[int, int], Indices] = {}  # by the arguments of `lasts`, the source that ends each pass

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

    def lasts(self, first: int, turns: int, passes: int) -> Indices:
        """Returns how often each source has had the last of a pass's ``turns``, in passes from turn ``first`` on."""
        known = self._lasts.get((first, turns), np.empty(0, np.int64))
        new, _ = self.turns_at(first + np.arange(len(known) + 1, passes + 1, dtype=np.int64) * turns - 1)
        known = np.concatenate([known, new])
        if passes > 1:  # a sampler that is only told its epoch asks for one more each time
            self._lasts[first, turns] = known
        return np.bincount(known[:passes], minlength=self._sources)

    def _in_teams(self, teams: Indices, turns: Indices) -> tuple[Indices, Indices]:
        rounds, places = np.divmod(turns, sizes := self._sizes[teams])
        if (many := sizes > _FEW).any():
            places[many] = _shuffled(places[many], sizes[many], _keys(0, teams[many], rounds[many]))
        return self._members[self._firsts[teams] + places], rounds


_teams_of = lru_cache(maxsize=8)(_Teams)


@dataclass(frozen=True)
class Mix:
    """The settings of a mix, and where in its endless order a pass begins. No seed has a part in it."""

    sizes: tuple[int, ...]  # of the sources, which follow one another in the dataset
    shares: Shares  # 0 for one that is left out
    length: int  # of a pass, which begins with a whole group
    group_size: int
    since: int = 0  # the epoch of the pass
    given: tuple[int, ...] = ()  # each source's samples before it, less a whole group for each of its `turns`
    turns: int = 0  # that were taken with these shares before it
    start: int = 0  # the samples at its beginning that were taken with other shares, and count as before it

    @property
    def settings(self) -> "Mix":
        return Mix(self.sizes, self.shares, self.length, self.group_size)

    @cached_property
    def starts(self) -> Indices:
        return np.cumsum([0, *self.sizes], dtype=np.int64)[:-1]

    @cached_property
    def offsets(self) -> Indices:
        return np.array(self.given or [0] * len(self.sizes), np.int64)

    def after(self, samples: int) -> "Mix":
        """Returns the pass that follows if this one is left after so many samples."""
        return self._moved(max(samples - self.start, 0), 1)

    def skipping(self, passes: int) -> "Mix":
        """Returns the pass that follows so many whole ones."""
        if passes and self.start:
            return self.after(self.length).skipping(passes - 1)
        return self._moved(self.length, passes) if passes else self

    def _moved(self, samples: int, passes: int) -> "Mix":
        """Moves on by passes of so many samples. What the end of one cuts off a group is that source's next."""
        groups, given = -(-samples // self.group_size), self.given
        if cut := -samples % self.group_size:
            given = tuple((self.offsets - cut * _teams_of(self.shares).lasts(self.turns, groups, passes)).tolist())
        return replace(self, given=given, turns=self.turns + groups * passes, start=0)

    def changed_to(self, new: "Mix", at: int) -> "Mix":
        """Returns this pass with the settings of ``new`` from its sample ``at`` on."""
        if (self.sizes, self.shares, self.group_size) == (new.sizes, new.shares, new.group_size) and at >= self.start:
            return replace(self, length=new.length)
        return self.restarted(new, at)

    def restarted(self, new: "Mix", at: int) -> "Mix":
        """Lets the turns of ``new`` begin at sample ``at``. Sources of the same index and size go on."""
        rest = self.after(at)
        taken = _teams_of(self.shares).counts_at(rest.turns) * self.group_size + rest.offsets
        counts = dict(zip(enumerate(self.sizes), taken.tolist(), strict=True))
        given = tuple(counts.get(each, 0) for each in enumerate(new.sizes))
        return replace(new, since=self.since, given=given, turns=0, start=at)


class Mixed(Order):
    """One epoch of a mix's endless order. The epochs since that of ``mix`` count in full."""

    def __init__(self, mix: Mix, key: int, epoch: int) -> None:
        self._mix = mix if epoch >= mix.since else mix.settings
        self.length, self._key, self._epochs = mix.length, key, epoch - self._mix.since

    @cached_property
    def _parts(self) -> tuple[Mix, _Teams, Indices]:
        return self._mix.skipping(self._epochs), _teams_of(self._mix.shares), np.array(self._mix.sizes, np.int64)

    def at(self, positions: Indices) -> Indices:
        mix, teams, sizes = self._parts
        if mix.start:  # what came before is only asked for as padding, for which later samples serve
            positions = np.where(
                positions < mix.start, positions % max(mix.length - mix.start, 1), positions - mix.start
            )
        groups, places = np.divmod(positions, mix.group_size)
        sources, turns = teams.turns_at(groups + mix.turns)
        laps, within = np.divmod(turns * mix.group_size + places + mix.offsets[sources], sizes[sources])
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
