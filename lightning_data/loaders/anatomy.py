"""Finds the parts of a user's loader: where its indices come from, and what is nested in its samplers and datasets."""

import copy
import inspect
import io
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from types import ModuleType
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, Sampler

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
    return _nested(roots, _is_sampler)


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


def _is_sampler(value: object) -> bool:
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


def shallow_copy(value: Any) -> Any:
    """Runs none of the user's code, as ``copy.copy`` would through ``__getattr__``, ``__getstate__`` and the like."""
    twin = object.__new__(type(value))
    vars(twin).update(vars(value))
    for kind in type(value).__mro__:
        for slot in filter(inspect.ismemberdescriptor, vars(kind).values()):
            with suppress(AttributeError):
                slot.__set__(twin, slot.__get__(value))
    return twin


def trial_copy(value: Any, dataset: object, made: dict[int, Any] | None = None) -> Any:
    """A copy of a sampler that can be run without advancing the original. It shares the dataset."""
    made = {} if made is None else made
    if value is dataset or id(value) in made:
        return made.get(id(value), value)
    if is_generator(value):
        made[id(value)] = copy.deepcopy(value)
    elif isinstance(value, np.ndarray | torch.Tensor):
        made[id(value)] = value.detach().clone() if isinstance(value, torch.Tensor) else value.copy()
    elif isinstance(value, dict):
        twin = made[id(value)] = copy.copy(value)
        twin.update({key: trial_copy(item, dataset, made) for key, item in value.items()})
    elif type(value) in (list, tuple, deque, set):
        flat = isinstance(next(iter(value), 0), int | float | str)
        made[id(value)] = copy.copy(value) if flat else type(value)(trial_copy(item, dataset, made) for item in value)
    elif _is_sampler(value):
        with suppress(TypeError):  # it derives from a built-in type
            twin = made[id(value)] = shallow_copy(value)
            vars(twin).update({name: trial_copy(item, dataset, made) for name, item in vars(value).items()})
    elif isinstance(value, Iterator):
        with suppress(TypeError):  # a generator
            made[id(value)] = copy.copy(value)
    return made.get(id(value), value)


@dataclass(frozen=True)
class IndexSource:
    """Where a DataLoader's indices come from."""

    slot: str  # the attribute that torch iterates: "batch_sampler" or "sampler"
    whole: Any  # one pass of what torch would iterate
    batcher: Any  # `whole`, if it only groups the indices of an inner sampler
    repeater: tuple[Any, str] | None  # an endless wrapper, and its attribute that holds `whole`

    @property
    def sampler(self) -> Any:
        """What yields the entries that are dealt out. With a batch sampler, ``loader.sampler`` is a decoy."""
        return self.whole if self.batcher is None else self.batcher.sampler


def index_source(loader: DataLoader[Any]) -> IndexSource:
    slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
    whole, repeater = getattr(loader, slot), None
    if has_own_iter(loader) and (name := _repeated_attribute(whole)):
        whole, repeater = getattr(whole, name), (whole, name)
    plain = False
    if slot == "batch_sampler" and isinstance(whole, BatchSampler):
        from_arguments = (
            whole.sampler is loader.sampler and whole.batch_size == loader.batch_size if loader.batch_size else False
        )
        plain = type(whole).__iter__ is BatchSampler.__iter__ or (from_arguments and _only_groups(whole))
    return IndexSource(slot, whole, whole if plain else None, repeater)


def _tried(wrapper: Any, replacements: dict[str, Any], count: int) -> list[Any] | None:
    """The first things that a copy of the wrapper yields over made-up contents."""
    try:
        twin = trial_copy(wrapper, None, {id(getattr(wrapper, name)): None for name in replacements})
        vars(twin).update(replacements)
        return list(islice(twin, count))
    except Exception:  # it does more with its contents than the plain kind that we look for
        return None


def _only_groups(batcher: BatchSampler) -> bool:
    size = batcher.batch_size
    indices = list(range(2 * size))
    return _tried(batcher, {"sampler": indices}, 3) == [indices[:size], indices[size:]]


def _repeated_attribute(wrapper: Any) -> str | None:
    """The attribute that ``wrapper`` yields from again and again, if that is all it does."""
    if not _is_sampler(wrapper):
        return None
    for name, value in vars(wrapper).items():
        if _is_sampler(value) or type(value) is list:
            if _tried(wrapper, {name: [[0], [1]]}, 7) == [[0], [1]] * 3 + [[0]]:
                return name
    return None
