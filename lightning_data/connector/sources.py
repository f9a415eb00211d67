"""Where a stage's loaders come from."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning_data.objects.overrides import override_method
from lightning_data.objects.parts import is_torch_loader, overrides_iter
from lightning_data.workers.torch_names import MAKE_ITERATOR


def is_factory(value: object) -> bool:
    return callable(value) and not hasattr(type(value), "__iter__") and not hasattr(type(value), "__getitem__")


@dataclass
class Passed:
    """What was given to ``fit``, ``validate``, ``test`` or ``predict``: loaders, or a callable that makes them."""

    value: Any

    def __call__(self) -> Any:
        return self.value() if is_factory(self.value) else self.value


class EarlyBuilds:
    """What loader hooks return inside ``configure_optimizers``, where a call is the Trainer's build.

    A result is kept only if it consists of DataLoaders that can be seen not to have been iterated.
    """

    def __init__(self, members: Callable[[Any], list[Any]]) -> None:
        self._members = members
        self._results: dict[str, Any] = {}
        self._watching = ExitStack()
        self._in_hook = False  # a hook that calls another owns what it gets, and may change it
        self.spoiled: set[str] = set()  # the hooks whose result has been iterated

    @contextmanager
    def collecting(self, owner: object, hooks: list[str], applies: Callable[[], bool]) -> Iterator[None]:
        with self._watching as stack:
            for name in hooks:
                stack.enter_context(override_method(owner, name, partial(self._call, name, applies)))
            yield

    def _call(self, name: str, applies: Callable[[], bool], hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        builds = applies() and not (args or kwargs or self._in_hook)
        if builds and name in self._results:
            return self._results[name]
        outer, self._in_hook = self._in_hook, True
        try:
            result = hook(*args, **kwargs)
        finally:
            self._in_hook = outer
        if builds:
            self.keep(name, result)
        return result

    def keep(self, name: str, result: Any) -> None:
        members = self._members(result)
        if all(is_torch_loader(member) and not overrides_iter(member) for member in members):
            self._results[name] = result
            for member in members:
                self._watching.enter_context(override_method(member, MAKE_ITERATOR, partial(self._iterated, name)))

    def _iterated(self, name: str, make_iterator: Callable[[], Any]) -> Any:
        if self._results.pop(name, None) is not None:
            self.spoiled.add(name)
        return make_iterator()

    def peek(self, name: str) -> Any:
        return self._results.get(name)

    def take(self, name: str) -> Any:
        """None if there is no such result."""
        return self._results.pop(name, None)
