"""Looks into batches of any type, and rebuilds them with their types."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch


def _is_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def children(value: Any) -> list[Any] | None:
    """Returns the members of a dataclass, mapping, list or tuple, and None for anything else."""
    if _is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else None


def rebuilt(value: Any, contents: list[Any]) -> Any:
    """Returns a container like ``value`` that holds ``contents``."""
    if _is_dataclass(value):
        twin = copy.copy(value)
        for field, child in zip(dataclasses.fields(value), contents, strict=True):
            object.__setattr__(twin, field.name, child)
        return twin
    if isinstance(value, Mapping):
        items = dict(zip(value, contents, strict=True))
        if not isinstance(value, dict):
            return type(value)(items)  # type: ignore[call-arg]
        twin = copy.copy(value)
        twin.update(items)
        return twin
    return type(value)(*contents) if hasattr(value, "_fields") else type(value)(contents)


def holds_frozen(value: Any) -> bool:
    """Returns whether Lightning would stop at a frozen dataclass when it converts this batch."""
    if hasattr(type(value), "to"):
        return False
    if _is_dataclass(value) and value.__dataclass_params__.frozen:
        return True
    return any(map(holds_frozen, children(value) or ()))


def around_frozen(convert: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
    """Applies ``convert`` to a batch, or to its parts if it holds frozen dataclasses, which Lightning refuses."""
    if not holds_frozen(batch):
        return convert(batch, *args, **kwargs)
    return rebuilt(batch, [around_frozen(convert, child, *args, **kwargs) for child in children(batch) or ()])


def _is_column(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim > 0 and not getattr(value, "is_nested", False)
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, str | bytes) for item in value)


def _lengths(batch: Any) -> Iterator[int | None]:
    if _is_column(batch):
        yield len(batch)
    elif (contents := children(batch)) is not None:
        for child in contents:
            yield from _lengths(child)
    elif batch is not None:
        yield None


def rows(batch: Any) -> int | None:
    """Returns the number of samples if the batch consists of columns of one length, and so can be sliced."""
    lengths = set(_lengths(batch))
    return lengths.pop() if len(lengths) == 1 else None


def likely_rows(batch: Any) -> int:
    """Returns the length of the batch's first column that is not empty, or 1 if it has none."""
    return next(filter(None, _lengths(batch)), 1)


def elements(batch: Any) -> int:
    """Returns the number of values in the batch, with each tensor's and array's counted one by one."""
    if isinstance(batch, torch.Tensor):
        return batch.numel()
    if isinstance(batch, np.ndarray):
        return batch.size
    return 1 if (contents := children(batch)) is None else sum(map(elements, contents))


def sliced(batch: Any, which: slice) -> Any:
    if _is_column(batch):
        return batch[which]
    contents = children(batch)
    return batch if contents is None else rebuilt(batch, [sliced(child, which) for child in contents])
