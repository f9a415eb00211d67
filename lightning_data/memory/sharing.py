"""Defines `share`, which builds a dataset once per node."""

import ctypes
import gc
import pickle
import random
import re
import sys
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

from lightning_data.memory.handover import once_per_node
from lightning_data.memory.packing import pack, unpack
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.walk import members
from lightning_data.ranks.base import describe_failure
from lightning_data.ranks.node import current_node

P = ParamSpec("P")
T = TypeVar("T")

_SIMPLE = (str, bytes, Number, PurePath, range, slice)


def share(factory: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls ``factory(*args, **kwargs)`` once per node and returns its result on every local rank.

    Tensors, arrays and long lists in the result lie in memory that all local ranks and their workers read. A write
    to them stays in the process that makes it. The factory must not communicate with other ranks.

    On other systems than Linux, each rank calls the factory and keeps its own result.
    """
    if not callable(factory):
        raise TypeError(
            f"`share` takes a function or class that builds the data, not a `{type(factory).__name__}`."
            " Write `share(MyDataset, path)` instead of `share(MyDataset(path))`."
        )
    if sys.platform != "linux":
        return factory(*args, **kwargs)

    def build() -> int:
        before = list(map(fingerprint, _random_states()))
        result = factory(*args, **kwargs)
        fd = pack((result, pickle.dumps((before, _random_states()))))
        del result
        _release_heap()
        return fd

    node = current_node()
    if node.ranks == 1:
        return _receive(build())
    caller = sys._getframe(1)  # `inspect.stack` would read every frame's source
    call = f"{caller.f_code.co_name}:{caller.f_lineno}:{_identity(partial(factory, *args, **kwargs))}"
    node.calls[call] += 1
    doing = f"`share({getattr(factory, '__qualname__', type(factory).__name__)})`"
    fd = once_per_node(node, f"{call}/{node.calls[call]}", build, partial(describe_failure, node.rank, doing))
    return _receive(fd)


def _random_states() -> tuple[Any, ...]:
    """Reads the global generators. `RngState.take` would discard NumPy's spare normal draw, which is the user's."""
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def _receive(fd: int) -> Any:
    """Returns the factory's result, and advances each global generator that was in the same state as the builder's."""
    result, draws = unpack(fd)
    setters: list[Any] = [torch.set_rng_state, np.random.set_state, random.setstate]
    for setter, own, before, after in zip(setters, _random_states(), *pickle.loads(draws), strict=True):
        if fingerprint(own) == before:
            setter(after)
    return result


def _identity(value: Any, depth: int = 5) -> str:
    """Describes a factory or an argument, so that ranks that ask for different data do not get each other's."""
    if value is None or isinstance(value, _SIMPLE):
        return repr(value)
    if isinstance(value, torch.Tensor | np.ndarray):
        return str(fingerprint(value))
    if isinstance(value, Enum):
        return str(value)
    name = f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', type(value).__qualname__)}"
    parts: list[Any] = []
    if isinstance(value, FunctionType):
        code = value.__code__
        name += f":{fingerprint([code.co_firstlineno, code.co_code, code.co_names, code.co_consts])}"
    if isinstance(value, partial | MethodType | FunctionType | list | tuple):
        parts = [part for _, part in members(value)]
    elif isinstance(value, Mapping):
        parts = [part for item in value.items() for part in item]
    elif isinstance(value, set | frozenset):
        parts = sorted(_identity(part, depth - 1) for part in value)
    elif not isinstance(value, type | ModuleType) and not hasattr(type(value), "prepare_data"):
        # A configuration, say. Modules and DataModules hold much that differs by rank and has no bearing on the data.
        parts = [part for key, part in members(value) if str(key)[0] != "_" or isinstance(part, _SIMPLE)]
        if not hasattr(value, "__dict__"):  # such as a date
            parts.append(re.sub("0x[0-9a-f]+", "", repr(value)))
    return f"{name}({','.join(_identity(part, depth - 1) for part in parts) if depth else ''})"


def _release_heap() -> None:
    """Gives the original's memory back to the system; glibc keeps what small objects took."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
