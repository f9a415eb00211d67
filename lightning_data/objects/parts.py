"""Finds the parts of a user's loader, and asks what they can do. Every question about a duck type is asked here."""

import inspect
import io
import random
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_data.objects.stream_stage import StreamStage, source_streams
from lightning_data.objects.walk import attributes, find, find_thoroughly

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# The objects behind the functions of `numpy.random` and `random` have no public names.
GLOBAL_GENERATORS = (torch.default_generator, vars(np.random.mtrand)["_rand"], vars(random)["_inst"])
_NOT_DATA = ("pytorch_lightning", "lightning", "lightning_fabric", "logging", "multiprocessing", "threading", "pandas")


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class CodeWrapper:
    """An object of ours around a function or dataset of the user's. Searches go on inside it."""


def _accepts(value: object, method: str, *args: object) -> bool:
    if not callable(found := getattr(value, method, None)):
        return False
    try:
        inspect.signature(found).bind(*args)
    except (TypeError, ValueError):
        return False
    return True


def follows_epochs(value: object) -> bool:
    return _accepts(value, "set_epoch", 0)


def has_state(value: object) -> TypeGuard[Stateful]:
    """Returns whether it has both state methods, also through ``__getattr__``, which ``isinstance`` would miss."""
    return _accepts(value, "state_dict") and _accepts(value, "load_state_dict", {})


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError, ValueError):  # some samplers raise the last for "it depends"
        return None


def is_torch_loader(value: object) -> TypeGuard[DataLoader[Any]]:
    """Returns whether it is a DataLoader whose ``__init__`` has run."""
    return issubclass(type(value), DataLoader) and "collate_fn" in vars(value)


def overrides_iter(loader: Any) -> bool:
    return type(loader).__iter__ is not DataLoader.__iter__


def is_generator(value: object) -> bool:
    """Returns whether it is a random generator with a state of its own."""
    own = isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)
    return own and all(value is not each for each in GLOBAL_GENERATORS)


def is_sampler(value: object) -> bool:
    kind = type(value)
    if isinstance(value, Dataset | DataLoader | torch.nn.Module | io.IOBase) or not hasattr(value, "__dict__"):
        return False
    return isinstance(value, Sampler) or (hasattr(kind, "__iter__") and not hasattr(kind, "__getitem__"))


@cache
def is_dataset_type(kind: type) -> bool:
    duck = hasattr(kind, "__getitems__") or (hasattr(kind, "set_epoch") and hasattr(kind, "__getitem__"))
    return duck or issubclass(kind, Dataset)


def is_dataset(value: object) -> bool:
    kind: type = type(value)
    return is_dataset_type(kind) or isinstance(value, Dataset)


def samplers_in(*roots: object) -> list[Any]:
    """Returns the samplers and those nested in them, inner ones first."""
    return _nested(roots, is_sampler)


def datasets_in(*roots: object, sampled: bool = False) -> list[Any]:
    """Returns the datasets and those nested in them, inner ones first. If ``sampled``, only some of very many."""
    return _nested(roots, is_dataset, sampled)


def stages_in(stream: object) -> list[StreamStage]:
    """Returns the stream stages in a stream, outer ones first. It does not look inside `shard`'s wrapper."""
    return [part for part in reversed(datasets_in(stream, sampled=True)) if isinstance(part, StreamStage)]


def multi_source_stage(stream: object) -> StreamStage | None:
    """Returns the outermost stage that draws from several sources, which is the one that the report lists."""
    return next((stage for stage in stages_in(stream) if stage._source_sizes() is not None), None)


def is_epoch_listener(value: object) -> bool:
    return is_dataset(value) and hasattr(value, "set_epoch")


def epoch_listeners_in(root: object) -> list[Any]:
    """Returns the datasets that have ``set_epoch``, without a step for each of very many that have none."""
    found = list(find(root, is_epoch_listener, lambda value: value is root or is_dataset(value), depth=31).values())
    if not is_dataset(root) and hasattr(root, "set_epoch"):
        found.append(root)
    return found


def _nested(roots: tuple[object, ...], belongs: Callable[[object], bool], sampled: bool = False) -> list[Any]:
    given = {id(root) for root in roots if root is not None}

    def is_part(value: object) -> bool:
        return id(value) in given or belongs(value)

    return list(find(roots, is_part, is_part, 32, sampled).values())


@cache
def may_hold_data(kind: type) -> bool:
    """Returns False for a type that leads away from the data, as a reference to the Trainer or the model would."""
    ours = kind.__module__.startswith("lightning_data.") and not issubclass(kind, Dataset | Sampler | CodeWrapper)
    foreign = any(str(base.__module__).partition(".")[0] in _NOT_DATA for base in kind.__mro__)
    return not (ours or foreign or issubclass(kind, (*_GENERATORS, torch.Tensor, np.ndarray, io.IOBase)))


def leads_to_data(value: object) -> bool:
    kind: type = type(value)
    return may_hold_data(kind)


def epoch_setters_in(root: object) -> list[Any]:
    """Returns all that has a ``set_epoch`` of any signature, also transforms and collate functions."""
    found = find(root, lambda value: hasattr(type(value), "set_epoch") and leads_to_data(value), leads_to_data, 24)
    return [each for each in found.values() if not source_streams(each)]


def generators_in(
    root: object, skip: Callable[[object], bool] = lambda _: False, unsearched: list[str] | None = None
) -> dict[str, Any]:
    """Returns the random generators in an object by path, also those of classes, where MONAI keeps some.

    It adds to ``unsearched`` the paths of what may hold one and was too large or too deep to search.
    """
    kinds: dict[type, None] = {}

    def enter(value: object) -> bool:
        kind: type = type(value)
        if not may_hold_data(kind) or skip(value):
            return False
        kinds[kind] = None
        return True

    found, left = find_thoroughly(root, is_generator, enter, depth=24)
    if unsearched is not None:
        unsearched += left
    known = set(map(id, found.values()))
    of_classes = {name: each for kind in kinds for name, each in _class_generators(kind).items()}
    return found | {name: each for name, each in of_classes.items() if id(each) not in known}


def _class_generators(kind: type) -> dict[str, Any]:
    members = ((base, name, value) for base in kind.__mro__[:-1] for name, value in vars(base).items())
    return {f"{base.__name__}.{name}": value for base, name, value in members if is_generator(value)}


def direct_generators(parts: list[Any]) -> list[Any]:
    """Returns the random generators that are attributes of these very objects."""
    held = (value for part in parts for value in attributes(part).values())
    return list({id(value): value for value in held if is_generator(value)}.values())


def is_plain_iterator(value: object) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, Dataset | DataLoader | io.IOBase)


def holds_iterator(stream: object) -> bool:
    """Returns whether a stream holds an iterator, so that each pass may begin where the one before it ended."""
    held = find(stream, is_plain_iterator, lambda value: leads_to_data(value) and not isinstance(value, DataLoader), 8)
    return bool(held)
