"""Loads a dataset's state as ``weights_only=True`` does, with NumPy's arrays, whichever versions saved it."""

import codecs
import io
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
    allowed = list(serialization.get_safe_globals())  # torch's own block for this would remove the user's entries too
    serialization.add_safe_globals(_PLAIN)
    try:
        return torch.load(io.BytesIO(data), weights_only=True)
    finally:
        serialization.clear_safe_globals()
        serialization.add_safe_globals(allowed)
