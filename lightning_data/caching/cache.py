"""Defines `cache`, which checks its arguments and wraps a function or a dataset."""

import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from numbers import Real
from types import FrameType
from typing import Any, TypeVar, overload

from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_data.caching.keeper import MISSING, Settings, new_keeper
from lightning_data.caching.wrappers import CachedDataset, CachedFunction
from lightning_data.objects.parts import epoch_setters_in

T = TypeVar("T")
Directory = str | os.PathLike[str] | None

_made_at: Counter[str] = Counter()


@overload
def cache(source: T, *, max_bytes: float | None = None, directory: Directory = None) -> T: ...
@overload
def cache(*, max_bytes: float | None = None, directory: Directory = None) -> Callable[[T], T]: ...
def cache(source: Any = MISSING, *, max_bytes: float | None = None, directory: Directory = None) -> Any:
    """Loads each result of a function or dataset once, for all workers and ranks of a node.

    Each reader gets a private copy. Errors are not kept, nor are calls that draw random numbers. A full cache keeps
    what it has, and loads the rest each time. On other systems than Linux it keeps nothing.

    Args:
        source: A function whose result depends on its arguments alone, or an indexable dataset. Without it, the result
            is a decorator.
        max_bytes: The most that it holds. By default a node's caches share a quarter of the job's free memory.
        directory: A folder on a local disk, to be used in place of memory.

    Example:
        >>> train_set = ImageFolder(root, augment, loader=cache(default_loader))
        >>> val_set = cache(ImageFolder(val_root, center_crop))
    """
    if max_bytes is not None and not (isinstance(max_bytes, Real) and max_bytes >= 0):
        raise ValueError(f"`max_bytes={max_bytes!r}` is not a number of bytes. For 8 GiB, write `max_bytes=8 * 2**30`.")
    if source is MISSING:
        return partial(cache, max_bytes=max_bytes, directory=directory)
    settings = Settings(
        _name_of(source),
        None if max_bytes is None else int(min(max_bytes, 2**62)),
        None if directory is None else os.path.abspath(os.path.expanduser(directory)),
    )
    if callable(source) and not isinstance(source, Dataset):
        return CachedFunction(source, new_keeper(settings, _site(sys._getframe(1), settings.name)))
    _check_dataset(source)
    return CachedDataset(source, new_keeper(settings))


def _name_of(source: Any) -> str:
    while isinstance(source, partial):
        source = source.func
    return getattr(source, "__qualname__", None) or type(source).__qualname__


def _site(caller: FrameType, name: str) -> str | None:
    """Names a call that a module makes on import, and that a spawned process will therefore make again."""
    if caller.f_code.co_flags & inspect.CO_OPTIMIZED:  # it is a function's
        return None
    module = caller.f_globals.get("__name__")
    site = f"{'__main__' if module == '__mp_main__' else module}:{caller.f_lineno}:{name}"
    _made_at[site] += 1
    return f"{site}:{_made_at[site]}"


def _check_dataset(source: Any) -> None:
    kind = type(source)
    if isinstance(source, IterableDataset | DataLoader | str | bytes) or not hasattr(kind, "__getitem__"):
        raise TypeError(
            f"`cache` takes a function or an indexable dataset, not a `{kind.__name__}`. Cache the function that loads"
            " one sample, as in `cache(default_loader)`."
        )
    if setters := [source] if hasattr(source, "set_epoch") else epoch_setters_in(source):
        raise TypeError(
            f"`cache` cannot keep the samples of `{kind.__name__}`, because `{type(setters[0]).__name__}` has"
            " `set_epoch` and may give others in each epoch. Cache the function that loads a sample instead."
        )
