"""Finds the parts of a user's loader: the samplers, datasets and generators nested in it, and what they can do."""

import inspect
import io
import random
from collections.abc import Callable
from itertools import islice
from types import ModuleType
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_data.objects.walk import find

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# The objects behind the functions of `numpy.random` and `random` have no public names.
_GLOBAL_GENERATORS = (torch.default_generator, vars(np.random.mtrand)["_rand"], vars(random)["_inst"])


def is_generator(value: object) -> bool:
    """Whether it is a random generator with a state of its own."""
    own = isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)
    return own and all(value is not each for each in _GLOBAL_GENERATORS)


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
    given = {id(root) for root in roots if root is not None}

    def is_part(value: object) -> bool:
        return id(value) in given or belongs(value)

    return list(find(roots, is_part, is_part, depth=32).values())
