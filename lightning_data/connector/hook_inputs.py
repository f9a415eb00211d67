"""What a user's method depends on, as far as its code shows without running it."""

import inspect
from collections.abc import Mapping
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

_LIBRARIES = ("torch", "pytorch_lightning", "lightning", "lightning_fabric", "torchmetrics", "lightning_data")
_COUNTERS = ("current_epoch", "global_step")  # properties of the Trainer, which a resume moves
_DEPTH, _WIDTH = 3, 32


def names_used(owner: object, *methods: str) -> set[str]:
    """The attribute and global names in these methods' code, and in that of the methods and functions that it names."""
    names: set[str] = set()
    seen: set[CodeType] = set()
    todo = [function for method in methods for function in _methods(owner, method)]
    while todo:
        function = todo.pop()
        if function.__code__ in seen:
            continue
        seen.add(function.__code__)
        for name in _names_in(function.__code__):
            names.add(name)
            todo += [*_methods(owner, name), *_functions([function.__globals__.get(name)])]
    return names


def _names_in(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _methods(owner: object, name: str) -> list[FunctionType]:
    members = [vars(kind).get(name) for kind in type(owner).__mro__]
    return _functions([member.fget if isinstance(member, property) else member for member in members])


def _functions(values: list[Any]) -> list[FunctionType]:
    wrappers: list[Any] = [each for each in values if isinstance(each, FunctionType | staticmethod | classmethod)]
    unwrapped = map(inspect.unwrap, wrappers)
    return [
        each
        for each in unwrapped
        if isinstance(each, FunctionType) and (each.__module__ or "").partition(".")[0] not in _LIBRARIES
    ]


def read_inputs(owner: object, names: set[str]) -> dict[str, list[Any]]:
    """For each name, the owner's attribute and then a bounded part of what that holds."""
    held = {**getattr(owner, "hparams", {}), **vars(owner)}
    if (trainer := held.get("_trainer") or held.get("trainer")) is not None:
        held.update({name: getattr(trainer, name) for name in _COUNTERS})
    return {name: _contents(held.get(name), names, _DEPTH) for name in names}


def _contents(value: Any, names: set[str], depth: int) -> list[Any]:
    if not depth or isinstance(value, ModuleType | type):
        return [value]
    found: list[Any] = [value]
    if isinstance(value, dict | list | set):
        found.append(len(value))
        members = list(islice(value.values() if isinstance(value, dict) else value, _WIDTH))
    elif isinstance(value, Mapping) and hasattr(type(value), "__getattr__"):  # a configuration, such as OmegaConf's
        members = [value[name] for name in sorted(names) if name in value]
    else:
        members = [member for name, member in getattr(value, "__dict__", {}).items() if name in names]
    return found + [part for member in members for part in _contents(member, names, depth - 1)]


def same_inputs(then: list[Any], now: list[Any]) -> bool:
    return len(then) == len(now) and all(map(_same, then, now))


def _same(then: Any, now: Any) -> bool:
    return then is now or (type(then) is type(now) and isinstance(then, str | int | float) and then == now)
