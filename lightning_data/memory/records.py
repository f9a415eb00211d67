"""Notices changes to the records of a shared list, so that the list keeps them.

Each list, dict, set and object in a decoded record gets a subclass whose changing methods keep it. Parts are kept by
their paths and do not refer to their record, so one that was only read goes with its last reference.
"""

import copy
import weakref
from collections import OrderedDict, defaultdict
from contextlib import suppress
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch.utils._pytree import SUPPORTED_NODES  # torchvision's transforms open containers by their exact type

from lightning_data.objects.walk import members, slots_of

Path = tuple[Any, ...]  # a record's index, then keys and names

ATOMS = frozenset((type(None), bool, int, float, str, bytes))
_BUILT_IN = (dict, list, set, OrderedDict, defaultdict, SimpleNamespace)
_IMMUTABLE_TYPE = 1 << 8  # in `type.__flags__`
_CHANGES = """__setitem__ __delitem__ __iadd__ __imul__ __ior__ __iand__ __isub__ __ixor__ append extend insert add
remove discard pop popitem clear sort reverse update setdefault move_to_end difference_update intersection_update
symmetric_difference_update"""
# By the id of each part in use. It does not hold the kept parts, which would then outlive their list.
_homes: dict[int, tuple["weakref.ref[Changes]", Path, "weakref.ref[Any]"]] = {}


class Changes:
    """The parts of one list's records that this process has changed, and those that it still may."""

    def __init__(self, kept: dict[Path, Any]) -> None:
        self.kept = kept
        self._in_use: dict[Path, weakref.ref[Any]] = {}

    def get(self, path: Path) -> Any:
        return held() if (held := self._in_use.get(path)) else self.kept.get(path)

    def watch(self, value: Any, path: Path, done: dict[int, Any]) -> Any:
        """Returns a freshly decoded value in a form that reports changes. ``done`` preserves aliases and cycles."""
        kind: Any = type(value)
        if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make") and not kind.__dictoffset__):
            if ATOMS.issuperset(map(type, value)):
                return value
            return tuple.__new__(kind, [self.watch(each, (*path, key), done) for key, each in members(value)])
        if id(value) in done or (subclass := _watched_type(kind)) is None:
            return done.get(id(value), (value,))[0]
        if (part := self.get(path)) is not None:
            return done.setdefault(id(value), (part, value))[0]
        part = _recast(value, subclass)
        done[id(value)] = part, value  # the original is held, so that its id stays its own
        if kind.__dictoffset__ and kind not in _BUILT_IN:  # `vars(record).update(...)` is a change too
            object.__setattr__(part, "__dict__", self.watch(vars(value), (*path, "__dict__"), done))
        elif kind is SimpleNamespace:
            self._watch_members(vars(part), path, done)
        for slot in slots_of(kind):
            with suppress(AttributeError):  # it was never set
                slot.__set__(part, self.watch(slot.__get__(value), (*path, slot), done))
        if isinstance(part, (dict, list)):
            self._watch_members(part, path, done)
        held = self._in_use[path] = weakref.ref(part, partial(_forget, _homes, id(part), self._in_use, path))
        _homes[id(part)] = weakref.ref(self), path, held
        return part

    def _watch_members(self, part: Any, path: Path, done: dict[int, Any]) -> None:
        base: Any = list if isinstance(part, list) else dict
        if not ATOMS.issuperset(map(type, part if base is list else dict.values(part))):
            for key, each in members(part):
                if type(each) not in ATOMS:
                    base.__setitem__(part, key, self.watch(each, (*path, key), done))


def _forget(homes: dict[int, Any], address: int, in_use: dict[Path, Any], path: Path, held: object) -> None:
    del homes[address]
    if in_use.get(path) is held:  # or else another thread has read it again
        in_use.pop(path, None)


class _Watched:
    """A base of every reporting subclass. It gives their copies and pickles the record's plain type."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """Hides the subclass from the user's registries."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced: Any = super().__reduce_ex__(max(protocol, 2))
        call, arguments, *rest = reduced
        call, *plain = (self.__class__ if each is type(self) else each for each in (call, *arguments))
        return call, tuple(plain), *rest


def _reporting_change(method: Any) -> Any:
    def change(part: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (home := _homes.get(id(part))) and (changes := home[0]()):
            changes.kept[home[1]] = part
        return method(part, *args, **kwargs)

    return change


def pickles_plainly(kind: type) -> bool:
    return all(getattr(kind, name) is getattr(object, name) for name in ("__reduce_ex__", "__reduce__"))


@cache
def _watched_type(kind: Any) -> Any:
    """Returns a subclass that reports changes, or None for paths, enums, tensors and types that allow none."""
    if kind not in _BUILT_IN and (
        kind.__flags__ & _IMMUTABLE_TYPE
        or issubclass(kind, type | ModuleType | np.ndarray | _Watched)
        or (kind.__hash__ and not pickles_plainly(kind))
        or not (kind.__weakrefoffset__ or (slots_of(kind) and kind.__new__ is object.__new__))
    ):
        return None
    names = ["__setattr__", "__delattr__", *(_CHANGES.split() if issubclass(kind, dict | list | set) else ())]
    if issubclass(kind, defaultdict):
        names.append("__missing__")  # from Python 3.14 on, it does not call `__setitem__`
    body = {name: _reporting_change(getattr(kind, name)) for name in names if hasattr(kind, name)}
    body["__class__"] = property(lambda _: kind)  # a dataclass equals only what has the same `__class__`
    body["__slots__"] = () if kind.__weakrefoffset__ else ("__weakref__",)
    body["__new__"] = lambda _, /, *args, **kwargs: kind.__new__(kind, *args, **kwargs)  # for hand-written copies
    if kind in (set, SimpleNamespace):  # which print a subclass differently
        body["__repr__"] = lambda part: repr(copy.copy(part))
    # As a first base, `_Watched` would change the layout, and an object could not take the subclass in place.
    hooks: dict[str, Any] = {"mro": lambda cls: [cls, _Watched, *kind.__mro__]}
    hooks["__call__"] = staticmethod(kind)  # `type(record)(...)` is how libraries rebuild a container
    meta = type("Watching", (type(kind),), hooks)
    subclass = meta(kind.__name__, (kind,), {**body, "__module__": kind.__module__})
    if kind in SUPPORTED_NODES:
        SUPPORTED_NODES[subclass] = SUPPORTED_NODES[kind]
    return subclass


def _recast(value: Any, subclass: Any) -> Any:
    kind: Any = type(value)
    if kind in _BUILT_IN:
        part = kind.__new__(subclass)
        if kind is SimpleNamespace:
            vars(part).update(vars(value))
        else:
            kind.__init__(part, *([value.default_factory] if kind is defaultdict else ()), value)
        return part
    if not kind.__weakrefoffset__:  # its slots are filled by the caller
        return object.__new__(subclass)
    vars(object)["__class__"].__set__(value, subclass)
    return value
