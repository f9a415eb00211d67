"""Where a stage's loaders come from. Each source is a callable that can be pickled."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lightning_data.connector.hook_inputs import names_used, read_inputs, same_inputs

_NOTHING: Any = object()


def is_factory(value: object) -> bool:
    return callable(value) and not hasattr(type(value), "__iter__") and not hasattr(type(value), "__getitem__")


@dataclass
class Passed:
    """What was given to ``fit``, ``validate``, ``test`` or ``predict``: loaders, or a callable that makes them."""

    value: Any

    def __call__(self) -> Any:
        return self.value() if is_factory(self.value) else self.value


class HookMemory:
    """Makes a loader hook run once, whether user code or the Trainer asks first.

    It runs again if an attribute that it reads has changed since, or if another loader hook calls it, which may go on
    to change the result.
    """

    def __init__(self, owner: object, name: str, running: list[str]) -> None:
        self._owner, self._name, self._running = owner, name, running
        self._result = _NOTHING
        self._inputs: dict[str, list[Any]] = {}
        self._written: set[str] = set()  # by the hook itself, such as a log: what others add to these is no input
        self.served = False  # the Trainer has had a result

    def __call__(self, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or self._running:
            return hook(*args, **kwargs)
        names = names_used(self._owner, self._name)
        now = read_inputs(self._owner, names)
        if self._result is not _NOTHING and self._unchanged(now):
            return self._result
        self._running.append(self._name)
        try:
            result = hook()
        finally:
            self._running.pop()
        if not isinstance(result, Iterator):  # one that can be read only once cannot serve two
            self._result, self._inputs = result, read_inputs(self._owner, names)
            self._written = {name for name in names if not same_inputs(now[name], self._inputs[name])}
        return result

    def _unchanged(self, now: dict[str, list[Any]]) -> bool:
        return all(
            same_inputs(then[:1], now[name][:1]) if name in self._written else same_inputs(then, now[name])
            for name, then in self._inputs.items()
            if name in now
        )

    def forget(self) -> None:
        self._result, self._inputs, self.served = _NOTHING, {}, False
