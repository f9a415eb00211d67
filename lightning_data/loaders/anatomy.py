"""Finds the parts of a user's loader: the samplers, datasets and generators nested in it, and what they can do."""

import inspect
import io
from collections.abc import Callable
from itertools import islice
from types import ModuleType
from typing import Any, Protocol, runtime_checkable

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_data.workers.generators import is_generator

_DEPTH = 16


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError, ValueError):  # some samplers raise the last for "it depends"
        return None


def follows_epochs(value: object) -> bool:
    """Whether it has a ``set_epoch`` that takes an epoch."""
    try:
        inspect.signature(value.set_epoch).bind(0)  # type: ignore[attr-defined]
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def is_torch_loader(value: object) -> bool:
    """A DataLoader whose ``__init__`` has run."""
    return issubclass(type(value), DataLoader) and "collate_fn" in vars(value)


def has_own_iter(loader: object) -> bool:
    return type(loader).__iter__ is not DataLoader.__iter__  # type: ignore[attr-defined]


def samplers_in(*roots: object) -> list[Any]:
    """The samplers and those nested in them, inner ones first."""
    return _nested(roots, is_sampler)


def datasets_in(*roots: object) -> list[Any]:
    """The datasets and those nested in them, inner ones first."""
    return _nested(roots, _is_dataset)


def generators_in(parts: list[Any]) -> list[Any]:
    held = (value for part in parts for value in _attributes(part).values())
    return list({id(value): value for value in held if is_generator(value)}.values())


def generator_holder(value: Any, depth: int = 6) -> object:
    """Some object within a dataset, such as a transform, that holds a random generator; or None."""
    if not depth or isinstance(value, type | ModuleType):
        return None
    members = value if type(value) in (list, tuple) else (value if type(value) is dict else _attributes(value)).values()
    for member in islice(members, 32):
        if is_generator(member):
            return value
        if not isinstance(member, torch.nn.Module) and (holder := generator_holder(member, depth - 1)) is not None:
            return holder
    return None


def _attributes(value: object) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


def is_sampler(value: object) -> bool:
    kind = type(value)
    if isinstance(value, Dataset | DataLoader | torch.nn.Module | io.IOBase) or not hasattr(value, "__dict__"):
        return False
    return isinstance(value, Sampler) or (hasattr(kind, "__iter__") and not hasattr(kind, "__getitem__"))


def _is_dataset(value: object) -> bool:
    kind = type(value)
    duck = hasattr(kind, "__getitems__") or (hasattr(kind, "set_epoch") and hasattr(kind, "__getitem__"))
    return duck or isinstance(value, Dataset)


def _nested(roots: tuple[object, ...], belongs: Callable[[object], bool]) -> list[Any]:
    found: dict[int, Any] = {}
    seen: set[int] = set()

    def visit(part: object, depth: int) -> None:
        if part is None or id(part) in seen or depth > _DEPTH:
            return
        seen.add(id(part))
        for value in list(_attributes(part).values()):
            members = value.values() if isinstance(value, dict) else value if type(value) in (list, tuple) else [value]
            if any(map(belongs, islice(members, 4))):  # a long list of anything else is not read through
                for member in filter(belongs, members):
                    visit(member, depth + 1)
        found[id(part)] = part

    for root in roots:
        visit(root, 0)
    return list(found.values())
