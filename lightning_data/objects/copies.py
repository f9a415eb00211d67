"""Copies of users' loaders and samplers, made without calling their ``__init__``."""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from lightning_data.objects.parts import is_generator, is_sampler
from lightning_data.objects.walk import slots_of


def shallow_copy(value: Any) -> Any:
    """Runs none of the user's code, as ``copy.copy`` would through ``__getattr__``, ``__getstate__`` and the like."""
    twin = object.__new__(type(value))
    vars(twin).update(vars(value))
    for slot in slots_of(type(value)):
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
    elif is_sampler(value):
        with suppress(TypeError):  # it derives from a built-in type
            twin = made[id(value)] = shallow_copy(value)
            vars(twin).update({name: trial_copy(item, dataset, made) for name, item in vars(value).items()})
    elif isinstance(value, Iterator):
        with suppress(TypeError):  # a generator
            made[id(value)] = copy.copy(value)
    return made.get(id(value), value)
