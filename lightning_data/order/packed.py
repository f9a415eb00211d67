"""Lays documents out in rows of equal length. Stored positions count these rows, so the layouts never change."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_data.order.keys import nth_of_each

Numbers = NDArray[Any]

_CHUNK = 2**18  # numbers that are sorted at a time, which bounds the memory
_TICKS = 2**16  # the stretches of an epoch over which the rows of each recipe are spread


class Piece(NamedTuple):
    """The tokens from ``start`` to ``stop`` of a document that has ``size`` of them."""

    document: int
    start: int
    stop: int
    size: int


class RowLayout(ABC):
    """Tells which tokens each row has. An empty document is in no row."""

    rows: int

    @abstractmethod
    def pieces(self, row: int) -> list[Piece]: ...


class SplitLayout(RowLayout):
    """Joins the documents in their order, and cuts after every ``length`` tokens."""

    def __init__(self, sizes: Numbers, length: int) -> None:
        self._length, self._starts = length, np.zeros(len(sizes) + 1, np.int64)
        self._starts[1:] = sizes
        np.cumsum(self._starts, out=self._starts)
        self.rows = -(-int(self._starts[-1]) // length)

    def pieces(self, row: int) -> list[Piece]:
        begin, end = row * self._length, (row + 1) * self._length
        first, last = self._starts.searchsorted((begin + 1, end)).tolist()
        starts = self._starts[first - 1 : last + 1].tolist()
        return [
            Piece(document, max(begin - start, 0), min(end, stop) - start, stop - start)
            for document, (start, stop) in enumerate(pairwise(starts), first - 1)
            if stop > start
        ]


class _Recipe(NamedTuple):
    """The sizes of the documents in a row, and the number of such rows."""

    sizes: list[int]
    times: int


class WholeLayout(RowLayout):
    """Keeps each document whole. None may be longer than ``length``.

    Rows are planned on the count of each size, so the work in Python does not grow with the documents. Each kind of
    row is spread evenly over the epoch, and documents of one size keep their order. So the rows are not sorted by
    size, and roughly follow the documents.
    """

    def __init__(self, sizes: Numbers, length: int) -> None:
        sizes = sizes.astype(np.min_scalar_type(length))
        counts = _count(sizes)
        recipes = list(_recipes(counts, length))
        self._starts, self._sizes = _lay_out(recipes, sizes.dtype)
        self.rows = len(self._starts) - 1
        by_size = np.empty(len(sizes), np.min_scalar_type(len(sizes)))
        for start, places in _sorted_places(sizes):
            by_size[places] = np.arange(start, start + len(places))
        self._documents = np.empty(len(self._sizes), by_size.dtype)
        for start, places in _sorted_places(self._sizes):
            self._documents[start : start + len(places)] = by_size[places + counts[0]]  # past the empty ones

    def pieces(self, row: int) -> list[Piece]:
        own = slice(*self._starts[row : row + 2].tolist())
        pairs = zip(self._documents[own].tolist(), self._sizes[own].tolist(), strict=True)
        return [Piece(document, 0, size, size) for document, size in pairs]


def _recipes(counts: Numbers, length: int) -> Iterator[_Recipe]:
    """Yields rows that use up the documents, of which ``counts[size]`` have each size.

    A row begins with the longest document that is left, and its room is shared equally by as few others as can fill
    it. Where sizes are much alike, taking the longest that fits would leave gaps too small for any document.
    """
    sizes = (np.flatnonzero(counts[1:]) + 1).tolist()
    left = dict(zip(sizes, counts[sizes].tolist(), strict=True))

    def take(size: int, count: int) -> None:
        left[size] -= count
        if not left[size]:
            del sizes[bisect_right(sizes, size) - 1]

    while sizes:
        row, room = Counter[int](), length
        while sizes and sizes[0] <= room:
            size, count = sizes[bisect_right(sizes, room) - 1], 1
            if row and size < room:
                shares = min(-(-room // sizes[-1]), room // sizes[0])
                size = sizes[bisect_right(sizes, room // shares) - 1]
                count = min(max(shares - 1, 1), left[size])
            take(size, count)
            row[size] += count
            room -= size * count
        if repeats := min(left[size] // count for size, count in row.items()):
            for size, count in row.items():
                take(size, repeats * count)
        yield _Recipe(list(row.elements()), 1 + repeats)


def _lay_out(recipes: list[_Recipe], dtype: Any) -> tuple[Numbers, Numbers]:
    """Returns where each row begins among the sizes of all rows' documents, and those sizes."""
    kind = np.min_scalar_type(sum(len(recipe.sizes) * recipe.times for recipe in recipes))
    draws = nth_of_each(0, np.arange(len(recipes), dtype=np.uint64))
    recipes = [recipes[number] for number in np.argsort(draws).tolist()]  # their order within a tick
    spans = list(pairwise(accumulate((recipe.times for recipe in recipes), initial=0)))
    ticks = np.empty(sum(recipe.times for recipe in recipes), np.uint16)
    for (first, last), draw in zip(spans, draws.tolist(), strict=True):
        times = last - first
        ticks[first:last] = np.arange(draw % _TICKS, times * _TICKS, _TICKS, dtype=np.int64) // times
    rows = np.empty(len(ticks), kind)  # those of each recipe lie together
    for start, places in _sorted_places(ticks):
        rows[start : start + len(places)] = places
    starts = np.zeros(len(rows) + 1, kind)
    for (first, last), recipe in zip(spans, recipes, strict=True):
        starts[1:][rows[first:last]] = len(recipe.sizes)
    np.cumsum(starts, dtype=kind, out=starts)
    sizes = np.empty(starts[-1], dtype)
    for (first, last), recipe in zip(spans, recipes, strict=True):
        sizes[starts[rows[first:last], None] + np.arange(len(recipe.sizes), dtype=kind)] = recipe.sizes
    return starts, sizes


def _count(values: Numbers) -> Numbers:
    """Returns how often each number occurs. One call of ``bincount`` would first widen all of them to 64 bits."""
    counts = np.zeros(int(values.max(initial=0)) + 1, np.int64)
    for start in range(0, len(values), _CHUNK):
        counts += np.bincount(values[start : start + _CHUNK], minlength=len(counts))
    return counts


def _sorted_places(values: Numbers) -> Iterator[tuple[int, Numbers]]:
    """Yields where each chunk of the values begins, and the places that a stable sort of all would give its members."""
    counts = _count(values)
    next_place = counts.cumsum() - counts
    for start in range(0, len(values), _CHUNK):
        chunk = values[start : start + _CHUNK]
        own, order = np.bincount(chunk, minlength=len(counts)), np.argsort(chunk, kind="stable")
        places = np.empty(len(chunk), np.int64)
        places[order] = np.arange(len(chunk)) + (next_place - own.cumsum() + own).repeat(own)
        next_place += own
        yield start, places
