"""Notes the attributes of some objects, so that what a call then does to them can be seen and undone."""

import io
import multiprocessing.queues
import queue
from collections import deque
from collections.abc import Iterable
from operator import is_not
from typing import Any, NamedTuple

import numpy as np

from lightning_data.objects.parts import is_dataset, is_plain_iterator, length_of
from lightning_data.objects.walk import attributes

Attribute = tuple[int, str]  # the holder's place in the snapshot, and the name

_QUEUES = queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue


class _Value(NamedTuple):
    value: Any
    length: int | None  # of a collection that can change in place


_ABSENT = _Value(object(), None)


def _values(holder: object) -> dict[str, _Value]:
    return {
        name: _Value(value, len(value) if isinstance(value, list | dict | deque | set) else None)
        for name, value in attributes(holder).copy().items()  # other threads may be loading
    }


class Snapshot:
    """Holds each attribute's value, and a collection's length. It copies lists and arrays up to ``room`` members."""

    def __init__(self, holders: Iterable[object], room: int = 0) -> None:
        self._holders = list(holders)
        self._before = list(map(_values, self._holders))
        self._copies: list[tuple[int, Any, Any]] = []  # each with its holder's place and its original
        for place, values in enumerate(self._before if room else ()):
            for value, _ in values.values():
                if 1 < (size := _size_to_copy(value)) <= room:
                    self._copies.append((place, value, value.copy()))
                    room -= size

    def changes(self) -> dict[Attribute, tuple[_Value, _Value]]:
        """Returns the attributes that have another value or length now, each as it was and as it is."""
        found = {}
        for place, (before, now) in enumerate(zip(self._before, map(_values, self._holders), strict=True)):
            for name in before.keys() | now.keys():
                old, new = before.get(name, _ABSENT), now.get(name, _ABSENT)
                if old.value is not new.value or old.length != new.length:
                    found[place, name] = old, new
        return found

    def has_new_attribute(self) -> bool:
        """Returns whether something other than a file was assigned to an attribute that was absent or None."""
        return any(
            (old is _ABSENT or old.value is None)
            and new is not _ABSENT
            and new.value is not None
            and not isinstance(new.value, io.IOBase)
            for old, new in self.changes().values()
        )

    def has_new_order(self, dataset: object) -> bool:
        """Returns whether a collection with a member for each sample, as a split has and a buffer has not, is new.

        It is if it was empty, or if it was replaced or shuffled while a flag turned True.
        """
        changes = self.changes()
        flagged = any(old.value is False and new.value is True for old, new in changes.values())
        found = [(at, _members(old, new)) for (at, _), (old, new) in changes.items() if flagged or old.length == 0]
        found += [(at, len(value)) for at, value, copy in self._copies if flagged and _differs(value, copy)]
        for place, members in found:
            holder = self._holders[place]
            samples = length_of(holder if is_dataset(holder) else dataset)
            if samples and members >= max(samples, 2):
                return True
        return False

    def undo_shuffles(self) -> None:
        for _, value, copy in self._copies:
            if len(value) == len(copy) and _differs(value, copy):
                value[:] = copy

    def can_undo(self) -> bool:
        """Returns False if something may have been used up: a collection has shrunk, or a queue or iterator is held."""
        held = (now.value for holder in self._holders for now in _values(holder).values())
        if any(isinstance(each, _QUEUES) or is_plain_iterator(each) for each in held):
            return False
        return all(old.length is None or len(old.value) >= old.length for old, _ in self.changes().values())

    def undo(self, changed: Iterable[Attribute]) -> None:
        """Gives these attributes their values back, and takes from their collections what has been added."""
        for place, name in self.changes().keys() & changed:
            holder, old = self._holders[place], self._before[place].get(name, _ABSENT)
            own = getattr(holder, "__dict__", {})
            if name in own and old is _ABSENT:
                del own[name]
            elif name in own:
                own[name] = old.value
            elif old is _ABSENT:  # a slot
                object.__delattr__(holder, name)
            else:
                object.__setattr__(holder, name, old.value)
            if old.length is not None:
                _shorten(old.value, old.length)


def _shorten(collection: Any, length: int) -> None:
    if isinstance(collection, set) and length:  # it does not tell which members are new
        return
    while len(collection) > length:
        if isinstance(collection, dict):
            collection.popitem()
        else:
            collection.pop()


def _members(old: _Value, new: _Value) -> int:
    """Returns the new length. A dict that was assigned, as named splits are and a cache is not, counts its longest."""
    inner = new.value.values() if isinstance(new.value, dict) and new.value is not old.value else ()
    return max(length_of(each) or 0 for each in (new.value, *inner))


def _size_to_copy(value: Any) -> int:
    """Returns the size of a list or an array that may be shuffled in place, and that no other process shares."""
    if type(value) is np.ndarray and value.ndim and value.flags.writeable and _is_private(value):
        return value.size
    return len(value) if type(value) is list else 0


def _is_private(memory: Any) -> bool:
    """Returns whether an array's memory is this process's own. One that was unpickled may lie in the pickle's bytes."""
    if isinstance(memory, np.ndarray):
        return memory.base is None or _is_private(memory.base)
    return _is_private(memory.obj) if isinstance(memory, memoryview) else isinstance(memory, bytes | bytearray)


def _differs(value: Any, copy: Any) -> bool:
    return any(map(is_not, value, copy)) if isinstance(value, list) else value.tobytes() != copy.tobytes()
