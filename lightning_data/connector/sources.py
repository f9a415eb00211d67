"""Where a stage's loaders come from. Each source is a callable that can be pickled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

_NOTHING: Any = object()


def is_factory(value: object) -> bool:
    return callable(value) and not hasattr(type(value), "__iter__") and not hasattr(type(value), "__getitem__")


@dataclass
class Passed:
    """What was given to ``fit``, ``validate``, ``test`` or ``predict``: loaders, or a callable that makes them."""

    value: Any

    def __call__(self) -> Any:
        return self.value() if is_factory(self.value) else self.value


class Shadow:
    """Hides a method of one object for a while. A copy or pickle of the object gets the plain method back."""

    def __init__(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        self._owner, self._name, self._replacement = owner, name, replacement
        self._own = vars(owner).get(name, _NOTHING)
        self.__wrapped__ = getattr(owner, name)  # by this Lightning sees whether the method is overridden

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> Any:
        if self._own is not _NOTHING:
            return partial, (self._own,)
        return partial, (_call_on_class, self._owner, self._name)

    def remove(self) -> None:
        if vars(self._owner).get(self._name) is self:  # unless the user has put something else there
            del vars(self._owner)[self._name]
            if self._own is not _NOTHING:
                vars(self._owner)[self._name] = self._own


def _call_on_class(owner: object, name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(owner), name)(owner, *args, **kwargs)


@contextmanager
def shadowed(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """``replacement`` gets the hidden method as its first argument."""
    shadow = vars(owner)[name] = Shadow(owner, name, replacement)
    try:
        yield
    finally:
        shadow.remove()


class HookMemory:
    """Makes a loader hook run once, whether user code or the Trainer asks first."""

    def __init__(self) -> None:
        self._result = _NOTHING
        self.served = False  # the Trainer has had this result
        self._running = False

    def __call__(self, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or self._running:
            return hook(*args, **kwargs)
        if self._result is not _NOTHING:
            return self._result
        self._running = True
        try:
            result = hook()
        finally:
            self._running = False
        if not isinstance(result, Iterator):  # one that can be read only once cannot serve two
            self._result = result
        return result

    def forget(self) -> None:
        self._result, self.served = _NOTHING, False
