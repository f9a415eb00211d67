"""Cuts drawn samples into batches that cost at most a budget.

Lengths fall into narrow buckets, and batches are planned on the longest of each. So the number of batches depends only
on how many samples each bucket has, while the order in which they were drawn decides which of them meet.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_data.order.keys import nth_of_each

Numbers = NDArray[Any]

CHUNK = 2**16  # samples that are handled at a time, which bounds the memory beside the result
_WIDTH = 1.04  # of a bucket, as a ratio. Half of the excess ends up as padding
_EXACT_FITS = 32  # no bucket straddles a length of which up to so many just fit
_ALIKE = 0.8  # batches whose costs are within this ratio count as equally dear
_RUN = 8  # equally dear batches in a row, so that the ranks of a step finish together


class Recipe(NamedTuple):
    """Describes ``times`` similar batches. From each part, the n-th takes the n-th run of ``count`` samples."""

    times: int
    parts: list[tuple[int, int]]  # start and count, among the samples in order of their buckets
    cost: float


@dataclass(frozen=True, eq=False)
class Buckets:
    of_sample: Numbers  # bucket 0 has the samples that are too long, and later ones have ever shorter samples
    longest: Numbers  # the greatest length in each bucket
    budget: float
    most: int  # samples in a batch
    padded: bool

    @classmethod
    def of(cls, lengths: Numbers, budget: float, most: int, padded: bool) -> "Buckets":
        shortest = min(float(lengths.min(where=lengths > 0, initial=lengths.max())) or 1, budget)
        steps = np.arange(int(np.log(budget / shortest) / np.log(_WIDTH)) + 1)
        edges = np.unique(np.concatenate([budget / _WIDTH**steps, budget / np.arange(1, _EXACT_FITS + 1)]))
        of_sample, longest = np.empty(len(lengths), np.uint16), np.full(len(edges) + 1, shortest)
        for at in range(0, len(lengths), CHUNK):
            some = lengths[at : at + CHUNK].astype(np.float64)
            of_sample[at : at + CHUNK] = own = len(edges) - np.searchsorted(edges, some)
            np.maximum.at(longest, own, some)
        return cls(of_sample, longest, budget, most, padded)

    def count(self, drawn: Numbers | None = None) -> Numbers:
        """Returns the number of samples in each bucket."""
        counts = np.zeros(len(self.longest), np.int64)
        for at in range(0, len(self.of_sample if drawn is None else drawn), CHUNK):
            some = slice(at, at + CHUNK)
            counts += np.bincount(self.of_sample[some if drawn is None else drawn[some]], minlength=len(counts))
        return counts

    def recipes(self, counts: Numbers) -> Iterator[Recipe]:
        """Yields recipes until no sample is left. Each takes the longest remaining samples that fit the budget."""
        ends, longest = np.cumsum(counts).tolist(), self.longest.tolist()
        left = {bucket: count for bucket, count in enumerate(counts.tolist()) if count}
        while left:
            taken, cost, room, first = {}, 0.0, self.most, next(iter(left))
            for bucket, count in left.items():
                each = longest[first if self.padded else bucket]
                if (fitting := min(count, room, int((self.budget - cost) // each))) > 0:
                    taken[bucket], cost, room = fitting, cost + fitting * each, room - fitting
                elif self.padded or not room:
                    break
            times = min(left[bucket] // count for bucket, count in taken.items())
            yield Recipe(times, [(ends[bucket] - left[bucket], count) for bucket, count in taken.items()], cost)
            left = {bucket: rest for bucket, count in left.items() if (rest := count - times * taken.get(bucket, 0))}

    def batches(self, drawn: Numbers) -> Iterator[list[int]]:
        """Yields the batches in about the order in which their samples were drawn, each with longer samples first."""
        counts = self.count(drawn)
        places, recipes = self._by_bucket(drawn, counts), list(self.recipes(counts))
        times = [recipe.times for recipe in recipes]
        firsts = np.cumsum([0, *times])
        order = _in_runs(
            np.concatenate([_moments(recipe, places) for recipe in recipes]),
            np.repeat([int(np.log(recipe.cost / self.budget) / np.log(_ALIKE)) for recipe in recipes], times),
        )
        for number in order:
            at = int(firsts.searchsorted(number, "right")) - 1
            nth = int(number - firsts[at])
            runs = [places[start + nth * count :][:count] for start, count in recipes[at].parts]
            yield drawn[np.concatenate(runs)].tolist()

    def _by_bucket(self, drawn: Numbers, counts: Numbers) -> Numbers:
        """Returns a stable ``argsort`` of the samples' buckets, in a quarter of the memory."""
        places, free = np.empty(len(drawn), np.min_scalar_type(len(drawn))), np.cumsum(counts) - counts
        for at in range(0, len(drawn), CHUNK):
            buckets = self.of_sample[drawn[at : at + CHUNK]]
            order, own = np.argsort(buckets, kind="stable"), np.bincount(buckets, minlength=len(counts))
            places[np.repeat(free - (np.cumsum(own) - own), own) + np.arange(len(order))] = order + at
            free += own
        return places


def starts_in_order(lengths: Iterable[Numbers], budget: float, most: int) -> Numbers:
    """Returns where each batch begins if it takes the next samples while their sum fits. ``lengths`` come in chunks."""
    found, done, rest = [], 0, np.empty(0)
    for chunk in lengths:
        some = np.concatenate([rest, chunk])
        sums, at, starts = np.concatenate([[0], np.cumsum(some)]), 0, []
        while (end := min(max(int(sums.searchsorted(sums[at] + budget, "right")) - 1, at + 1), at + most)) < len(some):
            starts.append(done + at)
            at = end
        found.append(np.array(starts, np.int64))
        done, rest = done + at, some[at:]
    return np.concatenate([*found, np.array([done], np.int64)])


def _moments(recipe: Recipe, places: Numbers) -> Numbers:
    """Returns when a random sample of each batch was drawn. Taking the first would bring large batches too early."""
    start, count = max(recipe.parts, key=lambda part: part[1])
    firsts = start + count * np.arange(recipe.times, dtype=np.int64)
    return places[firsts + (nth_of_each(0, places[firsts].astype(np.uint64)) % np.uint64(count)).astype(np.int64)]


def _in_runs(moments: Numbers, cheapness: Numbers) -> Numbers:
    """Orders the batches by their moments, but keeps runs of equally dear ones together."""
    order = np.lexsort((moments, cheapness))
    runs, rest = np.split(order, [len(order) - len(order) % _RUN])
    runs = runs.reshape(-1, _RUN)
    return np.concatenate([runs[np.argsort(moments[runs[:, _RUN // 2]])].ravel(), rest[np.argsort(moments[rest])]])
