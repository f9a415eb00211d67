"""Copies users' loaders and samplers without calling their ``__init__``."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from lightning_data.objects.overrides import Override
from lightning_data.objects.parts import is_generator, is_sampler
from lightning_data.objects.walk import slots_of

_LARGE = 2**24  # bytes


def shallow_copy(value: Any) -> Any:
    """Copies an object's attributes. Unlike ``copy.copy``, it runs none of the object's code."""
    kind: type = type(value)
    twin: Any = object.__new__(kind)
    vars(twin).update({name: each for name, each in vars(value).items() if not isinstance(each, Override)})
    for slot in slots_of(kind):
        with suppress(AttributeError):
            slot.__set__(twin, slot.__get__(value))
    return twin


def trial_copy(sampler: Any, dataset: object, shared: Iterable[Any] = (), lean: bool = False) -> Any:
    """Copies a sampler to be run without advancing the original. The dataset and ``shared`` are not copied.

    A ``lean`` copy has read-only views of large arrays, so it raises ``ValueError`` if it shuffles one in place.
    """
    return _copy(sampler, {id(each): each for each in (dataset, *shared)}, lean)


def _copy_array(array: Any, lean: bool) -> Any:
    if isinstance(array, torch.Tensor):
        plain = type(array) is torch.Tensor and array.is_cpu and array.layout is torch.strided
        # A copy on write has no public name. torch refuses one of memory that it does not own.
        if plain and array.nbytes > _LARGE and array.untyped_storage().resizable() and not array.is_pinned():
            with suppress(RuntimeError):  # it also refuses shared memory
                return torch._lazy_clone(array.detach())
        return array.detach().clone()
    if not lean or array.nbytes <= _LARGE:
        return array.copy()
    view = array.view()
    view.flags.writeable = False
    return view


def _copy(value: Any, made: dict[int, Any], lean: bool) -> Any:
    if id(value) in made:
        return made[id(value)]
    if is_generator(value):
        made[id(value)] = copy.deepcopy(value)
    elif isinstance(value, np.ndarray | torch.Tensor):
        made[id(value)] = _copy_array(value, lean)
    elif isinstance(value, dict):
        twin = made[id(value)] = copy.copy(value)
        twin.update({key: _copy(item, made, lean) for key, item in value.items()})
    elif type(value) in (list, tuple, deque, set):
        flat = isinstance(next(iter(value), 0), int | float | str)
        made[id(value)] = copy.copy(value) if flat else type(value)(_copy(item, made, lean) for item in value)
    elif is_sampler(value):
        with suppress(TypeError):  # it derives from a built-in type
            twin = made[id(value)] = shallow_copy(value)
            vars(twin).update({name: _copy(item, made, lean) for name, item in vars(twin).items()})
    elif isinstance(value, Iterator):
        with suppress(TypeError):  # a generator
            made[id(value)] = copy.copy(value)
    return made.get(id(value), value)
