"""Puts users' objects back as they were, after their code has run on our behalf."""

import copy
from collections import deque
from collections.abc import Iterable
from multiprocessing.sharedctypes import Synchronized
from types import ModuleType
from typing import Any

import numpy as np
import torch

from lightning_data.objects.parts import GLOBAL_GENERATORS, generators_in
from lightning_data.objects.snapshot import Snapshot
from lightning_data.objects.walk import attributes

_ROOM = 2**22  # members of collections and arrays that are copied; whatever is larger is taken for data
_NESTED = 64  # members of a collection that are looked into


class Undo:
    """Notes the attributes of all that is found in ``roots``, and the contents of their collections and arrays.

    Those of the objects in ``in_full`` are copied whatever their size. Generators are left to the caller.
    """

    def __init__(self, roots: object, in_full: Iterable[object]) -> None:
        holders: list[object] = []

        def note(value: object) -> bool:
            if not isinstance(value, type | ModuleType):
                holders.append(value)
            return False

        self.generators = [*GLOBAL_GENERATORS, *generators_in(roots, skip=note).values()]
        self._attributes, self._room = Snapshot(holders), _ROOM
        self._contents: dict[int, tuple[Any, Any]] = {}
        for each in in_full:
            self._keep(each, bounded=False)
            for value in attributes(each).values():
                self._keep(value, bounded=False)
        values = [value for holder in holders for value in attributes(holder).values()]
        for value in sorted(values, key=_size):
            self._keep(value, bounded=True)

    def _keep(self, value: Any, bounded: bool) -> None:
        size = _size(value)
        if size < 0 or id(value) in self._contents or (bounded and size > self._room):
            return
        self._room -= size if bounded else 0
        if isinstance(value, Synchronized):
            self._contents[id(value)] = value, value.value
        elif isinstance(value, torch.Tensor):
            self._contents[id(value)] = value, value.clone()
        else:
            self._contents[id(value)] = value, copy.copy(value)
        if isinstance(value, list | dict) and (size <= _NESTED or not bounded):
            members = value.values() if isinstance(value, dict) else value
            for member in members if not isinstance(next(iter(members), 0), int | float | str) else ():
                self._keep(member, bounded)

    def undo(self) -> None:
        for value, kept in self._contents.values():
            _put_back(value, kept)
        self._attributes.undo(self._attributes.changes())


def _size(value: Any) -> int:
    """Returns the members of something that can change in place, or -1 for anything else."""
    if isinstance(value, list | dict | set | deque):
        return len(value)
    if type(value) is np.ndarray and value.flags.writeable and not value.dtype.hasobject:
        return value.size
    if type(value) is torch.Tensor and value.layout is torch.strided and not (value.requires_grad or value.is_nested):
        return value.numel() if value.is_cpu else -1
    return 1 if isinstance(value, Synchronized) else -1


def _put_back(value: Any, kept: Any) -> None:
    if isinstance(value, Synchronized):
        value.value = kept
    elif isinstance(value, torch.Tensor):  # it is written only if it differs, as its memory may be read-only
        if value.shape == kept.shape and ((value != kept) & ((value == value) | (kept == kept))).any():
            value.copy_(kept)
    elif isinstance(value, np.ndarray):
        if value.tobytes() != kept.tobytes():
            value[...] = kept
    elif isinstance(value, list):
        value[:] = kept
    else:
        value.clear()
        (value.extend if isinstance(value, deque) else value.update)(kept)
