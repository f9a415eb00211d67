"""Searches users' objects. It runs none of their code, and its cost does not grow with their data."""

import gc
import inspect
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import compress, islice, repeat
from operator import is_
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

_ATOMS = frozenset((type(None), bool, int, float, str, bytes, range, torch.Tensor, torch.nn.Parameter, np.ndarray))
_COLLECTIONS = (list, tuple, dict, deque)
_SHORT, _SAMPLE = 32, 4  # a longer collection is read on only if something is found in its first few members
_MANY_PARTS, _PARTS_SAMPLE = 2000, 32  # the same for datasets and transforms, which are sampled throughout
_PATIENCE = 20_000  # objects in a row without a find, after which no more collections are opened
_SCANNED, _ALWAYS_SCANNED = 2**15, 2**8  # objects in long collections: in a thorough search, and then still in each
_MOST_ATTRIBUTES = 4_000_000
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))

_fruitless_searches: deque[int] = deque(maxlen=64)  # of very many parts; a sample is enough next time


def attributes(value: object) -> dict[str, Any]:
    """Returns an object's own attributes, including those in slots."""
    kind: type = type(value)
    own: dict[str, Any] = getattr(value, "__dict__", {}) if kind.__dictoffset__ else {}
    if not (slots := slots_of(kind)):
        return own
    found = dict(own)
    for slot in slots:
        try:
            found[slot.__name__] = slot.__get__(value)
        except AttributeError:  # it was never set
            continue
    return found


@cache
def slots_of(kind: type) -> tuple[Any, ...]:
    declared = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return tuple(filter(inspect.ismemberdescriptor, declared))


def members(value: Any) -> Iterable[tuple[Any, Any]]:
    """Returns what an object holds directly, each member with its key or name."""
    if isinstance(value, dict):
        return dict.items(value)
    if isinstance(value, _COLLECTIONS):
        return enumerate(value)
    if isinstance(value, torch.nn.Module):
        own = [item for item in vars(value).items() if item[0] not in _MODULE_INTERNALS]
        return [*vars(value).get("_modules", {}).items(), *own]  # `named_children` skips one that has two names
    if isinstance(value, partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if isinstance(value, MethodType):
        return [("__self__", value.__self__)]
    if isinstance(value, FunctionType):
        return _closure(value)
    return () if isinstance(value, type | ModuleType) else list(attributes(value).items())


def _closure(function: FunctionType) -> Iterable[tuple[str, Any]]:
    yield "__defaults__", function.__defaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # it is not bound yet
            continue


def find(
    root: object, wanted: Callable[[Any], bool], enter: Callable[[Any], bool], depth: int = 16, sampled: bool = False
) -> dict[str, Any]:
    """Returns the ``wanted`` objects in ``root`` by their paths, each once, and inner ones first.

    The search goes through lists, tuples and dicts, and through the other objects that ``enter`` allows. Steps from a
    ``torch.nn.Module`` to its submodules do not count towards ``depth``. If ``sampled``, only some of very many
    datasets in a list are looked at.
    """
    search = _Search(wanted, enter, sampled)
    search.visit("", root, depth)
    return search.found


def find_thoroughly(
    root: object, wanted: Callable[[Any], bool], enter: Callable[[Any], bool], depth: int
) -> tuple[dict[str, Any], list[str]]:
    """Like `find`, but also scans long collections. Returns the finds, and the paths at which it stopped short."""
    search = _ThoroughSearch(wanted, enter, sampled=False)
    search.visit("", root, depth)
    return search.found, search.unsearched


class _Search:
    def __init__(self, wanted: Callable[[Any], bool], enter: Callable[[Any], bool], sampled: bool) -> None:
        self._wanted, self._enter, self._sampled = wanted, enter, sampled
        self.found: dict[str, Any] = {}
        self._seen: set[int] = set()
        self._fruitless = 0

    def visit(self, path: str, value: Any, depth: int) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        self._fruitless += 1
        if not depth or (isinstance(value, _COLLECTIONS) and self._fruitless >= _PATIENCE):
            self._stop_at(path, value)
        elif isinstance(value, _COLLECTIONS):
            self._visit_collection(path, value, depth - 1)
        elif self._enter(value):
            is_module = isinstance(value, torch.nn.Module)
            for key, member in members(value):
                if is_module and isinstance(member, torch.nn.Module):
                    self.visit(f"{path}.{key}", member, depth)
                elif type(member) not in _ATOMS:
                    self.visit(f"{path}.{key}", member, depth - 1)
        if self._wanted(value):
            self.found[path], self._fruitless = value, 0

    def _visit_collection(self, path: str, collection: Any, depth: int) -> None:
        held, before = iter(members(collection)), len(self.found)
        sample = list(islice(held, _SAMPLE if len(collection) > _SHORT else None))
        if len(sample) < len(collection) and (isinstance(sample[0][1], Dataset) or callable(sample[0][1])):
            return self._visit_parts(path, collection, depth)
        self._visit_members(path, sample, depth)
        if len(self.found) > before or any(self._wanted(member) for _, member in sample):
            self._visit_members(path, held, depth)
        elif len(sample) < len(collection):
            self._visit_data(path, collection, depth)

    def _visit_data(self, path: str, collection: Any, depth: int) -> None:
        """Is called for a long collection with no find in its first members, which is taken for data."""

    def _stop_at(self, path: str, value: Any) -> None:
        """Is called for what is too deep, or comes after too many fruitless objects."""

    def _visit_parts(self, path: str, collection: Any, depth: int) -> None:
        if len(collection) > _MANY_PARTS:
            parts = list(collection.values() if isinstance(collection, dict) else collection)
            sample = list(enumerate(parts[:: len(parts) // _PARTS_SAMPLE]))
            if self._sampled:
                return self._visit_members(path, sample, depth)
            trial = type(self)(self._wanted, self._enter, sampled=True)
            trial._seen = set(self._seen)
            trial._visit_members(path, sample, depth)
            key = hash((getattr(self._wanted, "__code__", None), *map(id, parts)))
            if not trial.found and (key in _fruitless_searches or not self._has_wanted_kind(parts, depth)):
                return _fruitless_searches.append(key)
        self._visit_members(path, members(collection), depth)

    def _has_wanted_kind(self, level: list[Any], depth: int) -> bool:
        """Returns whether a wanted type occurs in these objects or below. Only one object of each type is tested."""
        for number in range(depth):
            types, inner = list(map(type, level)), list[Any]()
            for kind in set(types) - _ATOMS:
                one = level[types.index(kind)]
                if self._wanted(one):
                    return True
                is_collection = isinstance(one, _COLLECTIONS)
                if is_collection or (not isinstance(one, type | ModuleType | FunctionType) and self._enter(one)):
                    alike = list(compress(level, map(is_, types, repeat(kind))))
                    if is_collection:
                        alike = list(compress(alike, map(_SHORT.__ge__, map(len, alike))))
                    elif number:  # parts often share one, which may lead back to them
                        alike = list(dict(zip(map(id, alike), alike, strict=True)).values())
                    inner += gc.get_referents(*alike)  # unlike `vars`, it makes no dict for each
            level = inner if len(inner) < _MOST_ATTRIBUTES else []
        return False

    def _visit_members(self, path: str, held: Iterable[tuple[Any, Any]], depth: int) -> None:
        for number, (key, member) in enumerate(held):
            if type(member) not in _ATOMS:  # paths are compared between processes, so they hold no addresses
                name = key if isinstance(key, str | int) else f"#{len(self.found)}/{number}"
                self.visit(f"{path}.{name}", member, depth)


class _ThoroughSearch(_Search):
    """Scans the types in a long collection, which is far cheaper than visiting it, and visits it if one is wanted."""

    def __init__(self, wanted: Callable[[Any], bool], enter: Callable[[Any], bool], sampled: bool) -> None:
        super().__init__(wanted, enter, sampled)
        self.unsearched: list[str] = []
        self._budget = _SCANNED

    def _visit_data(self, path: str, collection: Any, depth: int) -> None:
        holds = self._scan(collection, depth)
        if holds or (holds is None and isinstance(collection, dict) and len(collection) <= _ALWAYS_SCANNED):
            fruitless, self._fruitless = self._fruitless, 0
            self._visit_members(path, members(collection), depth)
            self._fruitless = min(fruitless, self._fruitless)
        elif holds is None:
            self._stop_at(path, collection)

    def _scan(self, collection: Any, depth: int) -> bool | None:
        """Returns whether something wanted and not yet seen is in there, or None if there is too much to tell."""
        collections, objects, room = [collection], list[Any](), self._budget + _ALWAYS_SCANNED
        for _ in range(2 * depth + 1):  # an object's `__dict__` can be a level of its own
            if sum(map(len, collections)) + len(objects) > room:
                return None
            level = gc.get_referents(*collections, *objects)
            room -= len(level)
            self._budget = max(min(self._budget, room), 0)
            types, collections, objects = list(map(type, level)), [], []
            for kind in set(types) - _ATOMS:
                new = {id(each): each for each in compress(level, map(is_, types, repeat(kind)))}
                alike = [each for key, each in new.items() if key not in self._seen]
                if issubclass(kind, _COLLECTIONS):
                    collections += alike
                elif any(map(self._wanted, alike[:2])):  # one may be a global generator
                    return True
                elif kind is FunctionType:  # its referents would include its module's globals
                    collections += [[member for _, member in _closure(each)] for each in alike]
                elif alike and not issubclass(kind, type | ModuleType) and self._enter(alike[0]):
                    objects += alike
            if not collections and not objects:
                return False
        return None

    def _stop_at(self, path: str, value: Any) -> None:
        if not self._wanted(value) and not self._is_plain_data(value, 4):
            self.unsearched.append(path)

    def _is_plain_data(self, value: Any, depth: int) -> bool:
        """Returns whether it shows nothing that could hold a find. A collection is judged by both of its ends."""
        if isinstance(value, _COLLECTIONS):
            held = dict.values(value) if isinstance(value, dict) else value
            ends = (*islice(held, _SAMPLE), *islice(reversed(held), _SAMPLE))
            return depth > 0 and all(self._is_plain_data(each, depth - 1) for each in ends)
        if type(value) in _ATOMS or isinstance(value, PurePath):
            return True
        return not self._wanted(value) and not (self._enter(value) and any(True for _ in members(value)))
