"""Hides a method of one object for a while, without touching its class."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

_NOTHING: Any = object()


class Shadow:
    """A copy or pickle of the object gets the plain method back."""

    def __init__(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        self._owner, self._name, self._replacement = owner, name, replacement
        self._own = vars(owner).get(name, _NOTHING)
        self.__wrapped__ = getattr(owner, name)  # by this Lightning sees whether the method is overridden

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> Any:
        if self._own is not _NOTHING:
            return partial, (self._own,)
        return _from_class, (self._owner, self._name)

    def remove(self) -> None:
        if vars(self._owner).get(self._name) is self:  # unless the user has put something else there
            del vars(self._owner)[self._name]
            if self._own is not _NOTHING:
                vars(self._owner)[self._name] = self._own


def _from_class(owner: object, name: str) -> Any:
    return inspect.getattr_static(type(owner), name).__get__(owner, type(owner))


@contextmanager
def shadowed(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """``replacement`` gets the hidden method as its first argument."""
    shadow = vars(owner)[name] = Shadow(owner, name, replacement)
    try:
        yield
    finally:
        shadow.remove()
