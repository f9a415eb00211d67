"""Where a stage's loaders come from. Each source is a callable that can be pickled."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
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


def names_used(owner: object, method: str) -> set[str]:
    """The attribute and global names in a method's code, and in that of the owner's other methods that it names."""
    names: set[str] = set()
    todo: list[Any] = [method]
    while todo:
        item = todo.pop()
        if isinstance(item, CodeType):
            todo += [*item.co_names, *(each for each in item.co_consts if isinstance(each, CodeType))]
        elif item not in names:
            names.add(item)
            members = [vars(kind)[item] for kind in type(owner).__mro__ if item in vars(kind) and _is_users(kind)]
            functions = [inspect.unwrap(getattr(member, "fget", member)) for member in members]
            todo += [function.__code__ for function in functions if isinstance(function, FunctionType)]
    return names


def _is_users(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in ("torch", "pytorch_lightning", "lightning", "lightning_fabric")


class HookMemory:
    """Makes a loader hook run once, whether user code or the Trainer asks first.

    It runs again if an attribute that it reads has been set since, or if another loader hook calls it, which may go on
    to change the result.
    """

    def __init__(self, owner: object, name: str, running: list[str]) -> None:
        self._owner, self._name, self._running = owner, name, running
        self._result = _NOTHING
        self._inputs: dict[str, Any] = {}
        self.served = False  # the Trainer has had a result

    def __call__(self, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or self._running:
            return hook(*args, **kwargs)
        now = self._read()
        if self._result is not _NOTHING and all(_same(value, now.get(name)) for name, value in self._inputs.items()):
            return self._result
        self._running.append(self._name)
        try:
            result = hook()
        finally:
            self._running.pop()
        if not isinstance(result, Iterator):  # one that can be read only once cannot serve two
            self._result, self._inputs = result, self._read()
        return result

    def _read(self) -> dict[str, Any]:
        held = {**getattr(self._owner, "hparams", {}), **vars(self._owner)}
        return {name: held.get(name) for name in names_used(self._owner, self._name)}

    def forget(self) -> None:
        self._result, self._inputs, self.served = _NOTHING, {}, False


def _same(then: Any, now: Any) -> bool:
    return then is now or (type(then) is type(now) and isinstance(then, str | int | float) and then == now)
