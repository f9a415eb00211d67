"""Keeps what loader hooks return inside ``configure_optimizers``, so that the Trainer need not call them again."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning_data.objects.overrides import override_method
from lightning_data.objects.parts import is_torch_loader, overrides_iter
from lightning_data.workers.torch_names import MAKE_ITERATOR


class HookResults:
    """Keeps a result only if it consists of DataLoaders that can be seen not to have been iterated."""

    def __init__(self, members: Callable[[Any], list[Any]]) -> None:
        self._members = members
        self.results: dict[str, Any] = {}  # by the name of the hook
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
        if builds and name in self.results:
            return self.results[name]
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
            self.results[name] = result
            for member in members:
                self._watching.enter_context(override_method(member, MAKE_ITERATOR, partial(self._iterated, name)))

    def _iterated(self, name: str, make_iterator: Callable[[], Any]) -> Any:
        if self.results.pop(name, None) is not None:
            self.spoiled.add(name)
        return make_iterator()
