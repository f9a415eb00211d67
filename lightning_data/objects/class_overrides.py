"""Overrides a method in a class for a while, so that its instances hold nothing of ours and copies stay independent."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any

Replacement = Callable[..., Any]  # gets the instance, its own method, and the call's arguments

_lock = threading.RLock()  # ranks can be threads


class ClassOverrides:
    """Sends calls of one method through ``replacement``, for all instances of the classes that are added."""

    def __init__(self, name: str, replacement: Replacement) -> None:
        self._name, self._replacement = name, replacement
        self._stand_ins: set[_StandIn] = set()

    def add(self, kind: type) -> None:
        """Overrides the method in the class that defines it, or in ``kind`` if only instances have it."""
        holder = _defining_class(kind, self._name) or kind
        with _lock, suppress(TypeError):  # a built-in class cannot be changed
            found = vars(holder).get(self._name)
            if not isinstance(found, _StandIn):
                if hasattr(found, "__set__"):  # a property or a slot
                    return
                setattr(holder, self._name, found := _StandIn(holder, self._name, found))
            if found not in self._stand_ins:
                self._stand_ins.add(found)
                found.replacements.append(self._replacement)

    def covers(self, kind: type) -> bool:
        holder = _defining_class(kind, self._name)
        return holder is not None and any(vars(holder)[self._name] is each for each in self._stand_ins)

    def remove(self) -> None:
        """Gives the classes their own methods back, once no other `ClassOverrides` needs them."""
        with _lock:
            while self._stand_ins:
                self._stand_ins.pop().forget(self._replacement)


class _StandIn:
    """The descriptor that takes the method's place. Only a call on an instance sees it: not one through the class."""

    def __init__(self, holder: type, name: str, hidden: Any) -> None:
        self._holder, self._name, self._hidden = holder, name, hidden
        self.replacements: list[Replacement] = []

    def __get__(self, instance: Any, kind: Any = None) -> Any:
        if instance is None or _defining_class(type(instance), self._name) is not self._holder:  # as through `super()`
            return self._from_class(instance, kind)
        method = getattr(instance, "__dict__", {}).get(self._name, self)
        try:
            method = self._from_class(instance, kind) if method is self else method
        except AttributeError:
            if not hasattr(type(instance), "__getattr__"):
                raise
            method = instance.__getattr__(self._name)
        return _Method(instance, self._name, method, self.replacements) if callable(method) else method

    def _from_class(self, instance: Any, kind: Any) -> Any:
        if self._hidden is None:
            return getattr(super(self._holder, kind if instance is None else instance), self._name)
        return self._hidden.__get__(instance, kind) if hasattr(self._hidden, "__get__") else self._hidden

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self._name] = value

    def __delete__(self, instance: Any) -> None:
        del vars(instance)[self._name]

    def forget(self, replacement: Replacement) -> None:
        self.replacements.remove(replacement)
        if self.replacements or vars(self._holder).get(self._name) is not self:
            return
        if self._hidden is None:
            delattr(self._holder, self._name)
        else:
            setattr(self._holder, self._name, self._hidden)

    def __reduce__(self) -> Any:
        """A class that is pickled by value gets its own method."""
        if self._hidden is None:
            return _StandIn, (self._holder, self._name, None)
        return itemgetter(0), ([self._hidden],)


class _Method:
    """An instance's method, with the replacements around it. A copy or a pickle gets the plain method."""

    def __init__(self, instance: object, name: str, method: Any, replacements: list[Replacement]) -> None:
        self.__self__, self.__name__, self.__wrapped__, self._replacements = instance, name, method, replacements

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        method = self.__wrapped__
        for replacement in list(self._replacements):
            method = partial(replacement, self.__self__, method)
        return method(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == (other.__wrapped__ if isinstance(other, _Method) else other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, self.__name__)


def _defining_class(kind: type, name: str) -> type | None:
    return next((base for base in kind.__mro__ if name in vars(base)), None)


def classes_with(name: str) -> set[type]:
    """Returns every loaded class that defines or inherits this attribute. It runs no code of theirs."""
    defining = [kind for kind in _family(object) if name in vars(kind)]
    return {member for kind in defining for member in _family(kind)}


def _family(root: type) -> Iterator[type]:
    todo, seen = [root], set()
    while todo:
        if id(kind := todo.pop()) not in seen:
            seen.add(id(kind))
            todo += type.__subclasses__(kind)
            yield kind
