"""Loads a dataset's state as ``weights_only=True`` does, with NumPy's arrays, whichever versions saved it."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

import numpy as np
import torch
from torch import serialization


def _as_if_in(module: str, function: Any) -> Any:
    alias = update_wrapper(partial(function), function)
    alias.__module__ = module
    return alias


_REBUILDERS = np.empty(0).__reduce__()[0], np.int64(0).__reduce__()[0]
_PLAIN: list[Any] = [
    np.ndarray,
    np.dtype,
    *(getattr(np.dtypes, name) for name in np.dtypes.__all__),
    # Pickles of NumPy 1 name the first module, and those of NumPy 2 the second.
    *(_as_if_in(f"numpy.{core}.multiarray", each) for core in ("core", "_core") for each in _REBUILDERS),
    *(codecs.encode, bytearray, set, complex),  # which the latest torch allows by itself
]


def load_plain(data: bytes) -> Any:
    allowed = serialization.get_safe_globals()  # leaving the block would take the user's own away too
    with getattr(serialization, "safe_globals", _safe_globals)([each for each in _PLAIN if each not in allowed]):
        return torch.load(io.BytesIO(data), weights_only=True)


@contextmanager
def _safe_globals(more: list[Any]) -> Iterator[None]:
    """For torch 2.4."""
    before = list(serialization.get_safe_globals())
    serialization.add_safe_globals(more)
    try:
        yield
    finally:
        serialization.clear_safe_globals()
        serialization.add_safe_globals(before)
