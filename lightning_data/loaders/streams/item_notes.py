"""Keeps digests of some of a stream's items in shared memory, to check that ranks and workers read the same."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, Literal

import torch

from lightning_data.loaders.streams.shared_rows import SharedRow
from lightning_data.objects.fingerprint import fingerprint, leaves
from lightning_data.ranks.base import Ranks

ITEMS = 8  # consecutive items in a window
_FIELDS = 8  # digests of each item
_WINDOWS = 32  # windows of later items that are kept
_START, _COUNT, _SPLITS, _UNREAD, _VERSION_2 = range(5)  # the columns of a window's first row

ItemDigests = list[list[int]]  # for each item, a digest of each field


class ItemNotes:
    """Holds a window of the first items of each of two workers, and a ring of windows of worker 0's later items."""

    SHAPE = 2 + _WINDOWS, 1 + ITEMS, _FIELDS

    def __init__(self, row: SharedRow) -> None:
        self._row = row

    @property
    def _windows(self) -> torch.Tensor:
        return self._row.tensor

    def forget_first(self) -> None:
        self._windows[:2, 0, _COUNT] = 0

    def forget_later(self) -> None:
        self._windows[2:] = 0

    def note(self, worker: int, window: int, start: int, number: int, item: Any, splits_itself: bool) -> None:
        """Stores the digests of item ``number`` of a window, which begins at item ``start`` of the stream."""
        fields = list(leaves(item, sampled=True))
        rows = self._windows.numpy()[2 + window % _WINDOWS if window else worker]
        rows[0, _COUNT] = number
        rows[1 + number] = _digests(fields)
        if None in fields:
            rows[0, _UNREAD] = 1
        if not (worker or window or number):
            rows[0, _VERSION_2] = fingerprint(_digests(list(leaves(item, sampled=True, version=2))))
        rows[0, :3] = start, number + 1, splits_itself

    def first(self, worker: int = 0) -> ItemDigests:
        return self._windows[worker, 1 : 1 + int(self._windows[worker, 0, _COUNT])].tolist()

    def later(self) -> dict[int, ItemDigests]:
        """Returns the complete later windows, by the item at which they begin."""
        return {head[_START]: rows for head, *rows in self._windows[2:].tolist() if head[_COUNT] == ITEMS}

    @property
    def splits_itself(self) -> bool:
        """Whether the stream was seen to ask for the number of workers."""
        return bool(self._windows[0, 0, _SPLITS])

    @property
    def has_unread_parts(self) -> bool:
        """Whether some item held an object whose contents cannot be read."""
        return bool(self._windows[:, 0, _UNREAD].any())

    @property
    def first_in_version_2(self) -> int:
        """The digest of the first item, as checkpoint format 2 has it."""
        return int(self._windows[0, 0, _VERSION_2])


def _digests(fields: list[bytes | None]) -> list[int]:
    read = [field for field in fields if field is not None]
    digests = [*map(fingerprint, read[: _FIELDS - 1]), fingerprint(read[_FIELDS - 1 :])]
    return digests + [0] * (_FIELDS - len(digests))


def compare(readers: list[ItemDigests]) -> Literal["same", "partly", "different"]:
    """Compares readers' items. They agree "partly" if some field does, as ids would beside unseeded augmentation."""
    count = min(map(len, readers))
    fields = [[tuple(item[field] for item in seen[:count]) for seen in readers] for field in range(_FIELDS)]
    return _verdict([field[0] for field in fields if len(set(field)) == 1])


def _verdict(alike: Sequence[Sequence[int]]) -> Literal["same", "partly", "different"]:
    """Judges by the digests of those fields in which all readers agree."""
    if len(alike) == _FIELDS:
        return "same"
    return "partly" if any(len(set(values)) > 1 for values in alike) else "different"


def differing_windows(own: dict[tuple[int, int], ItemDigests], ranks: Ranks) -> list[tuple[int, int]]:
    """Returns the windows that all ranks hold and `compare` finds different. A collective.

    Each rank compares its items with rank 0's, so the cost does not grow with the ranks.
    """
    first, flags = dict(sorted(ranks.broadcast(own).items())), []
    for key, items in first.items():
        pairs = list(zip(items, own.get(key, ()), strict=False))
        flags += [-len(pairs), *(any(a[field] != b[field] for a, b in pairs) for field in range(_FIELDS))]
    agreed, found = iter(ranks.all_reduce_max(flags)), []
    for key, items in first.items():
        count, unlike = -next(agreed), list(islice(agreed, _FIELDS))
        alike = [[item[field] for item in items[:count]] for field in range(_FIELDS) if not unlike[field]]
        if count and _verdict(alike) == "different":
            found.append(key)
    return found
