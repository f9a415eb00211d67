"""Overrides a method of one object for a while, without touching its class."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


class Override:
    """Hides a method from within the object's ``__dict__``. A deep copy or pickle of the object has the plain one.

    ``replacement`` gets the hidden method as its first argument.
    """

    def __init__(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        self._owner, self._name = owner, name
        self._replacement: Callable[..., Any] | None = replacement
        self._hidden, self._was_own = getattr(owner, name), name in vars(owner)
        # By this Lightning sees whether a hook is overridden. It looks only one level down.
        self.__wrapped__: Any = self._hidden.__wrapped__ if isinstance(self._hidden, Override) else self._hidden
        vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._replacement is None:
            return self._hidden(*args, **kwargs)
        return self._replacement(self._hidden, *args, **kwargs)

    def __reduce__(self) -> Any:
        """Pickles as the hidden method, so that a pickled model loads where this package is not installed."""
        return (partial, (self._hidden,)) if self._was_own else (getattr, (self._owner, self._name))

    def remove(self) -> None:
        """Ends this override, in any order among others. What the user has put in its place since stays there."""
        self._replacement, own = None, vars(self._owner)
        while isinstance(top := own.get(self._name), Override) and top._replacement is None:
            if top._was_own:
                own[self._name] = top._hidden
            else:
                del own[self._name]


@contextmanager
def override_method(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    override = Override(owner, name, replacement)
    try:
        yield
    finally:
        override.remove()
