"""Defines the cached function and the cached dataset that `cache` returns."""

import copy
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from lightning_data.caching import values
from lightning_data.caching.keeper import MISSING, Keeper, new_keeper
from lightning_data.objects.parts import CodeWrapper
from lightning_data.objects.pickling import UnpicklableError, is_importable
from lightning_data.workers.gather import is_torch_subset

_OWN = ("_cached_source", "_keeper", "_assigned")
_FEW = 8  # the most fields that a collated batch is taken to have


class Cached(CodeWrapper):
    """Reads and sets the attributes of its source."""

    _cached_source: Any
    _keeper: Keeper
    _assigned: dict[str, bytes]  # a digest of each attribute that was set through this object; they are part of a key

    def __init__(self, source: Any, keeper: Keeper) -> None:
        vars(self).update(_cached_source=source, _keeper=keeper, _assigned={})

    def __getattr__(self, name: str) -> Any:
        if name in _OWN or name.startswith("__"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._cached_source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._cached_source, name, value)
        try:
            text, buffers = values.dump(value)
            mark = b"".join([text, *buffers])
        except UnpicklableError:  # in a worker it is a file or a connection, which each opens for itself
            mark = b"" if get_worker_info() else secrets.token_bytes()
        self._assigned[name] = values.digest(name.encode() + mark)
        self._keeper.watch_anew()

    def _prefix(self, kind: bytes) -> bytes:
        return b"".join([kind, *self._assigned.values()])

    def __repr__(self) -> str:
        return f"cache({self._cached_source!r})"

    def __copy__(self) -> Any:
        return self._around(copy.copy(self._cached_source))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        source = copy.deepcopy(self._cached_source, memo)
        return memo.get(id(self)) or self._around(source)  # the source may hold this object

    def _around(self, source: Any) -> Any:
        """Gives a copy of the source an empty cache, since it is usually made in order to be changed."""
        return self if source is self._cached_source else type(self)(source, new_keeper(self._keeper.settings))


class CachedFunction(Cached):
    def __init__(self, source: Callable[..., Any], keeper: Keeper) -> None:
        super().__init__(source, keeper)
        named = ("__module__", "__name__", "__qualname__", "__doc__")
        vars(self).update({name: getattr(source, name) for name in named if hasattr(source, name)})

    @property
    def __wrapped__(self) -> Any:
        return self._cached_source

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        keeper, source = self._keeper, self._cached_source
        key = keeper.key(self._prefix(b"named"), (args, kwargs)) if kwargs else keeper.key(self._prefix(b"plain"), args)
        return keeper.call(source, key, partial(source, *args, **kwargs))

    def __set_name__(self, owner: type, name: str) -> None:
        source = self._cached_source
        if type(source) is FunctionType and source.__qualname__ == f"{owner.__qualname__}.{name}":
            raise TypeError(
                f"`@cache` cannot decorate the method `{source.__qualname__}`, whose results depend on `self`. Write"
                f" `self.{name} = cache(self.{name})` in `__init__`, or cache the whole dataset."
            )

    def __reduce__(self) -> Any:
        if "__qualname__" in vars(self) and is_importable(self):  # it has taken the name of the function it decorates
            return vars(self)["__qualname__"]
        return object.__new__, (type(self),), vars(self)


class CachedDataset(Cached, Dataset[Any]):
    def __len__(self) -> int:
        return len(self._cached_source)

    def __bool__(self) -> bool:
        return bool(self._cached_source)

    def __getitem__(self, index: Any) -> Any:
        keeper, source = self._keeper, self._cached_source
        return keeper.call(source, keeper.key(self._prefix(b"item"), (index,)), lambda: source[index])

    def __getattr__(self, name: str) -> Any:
        if name == "__getitems__" and _loads_batches(self._cached_source):
            return self._getitems
        return super().__getattr__(name)

    def _getitems(self, indices: Sequence[Any]) -> Any:
        """Asks the source for the samples that are missing. A batch that it has collated is kept as a whole."""
        keeper, source = self._keeper, self._cached_source
        if (batch_key := keeper.key(self._prefix(b"batch"), tuple(indices))) is None:
            return source.__getitems__(indices)
        if (batch := keeper.read(batch_key)) is not MISSING:
            keeper.store.count(hits=len(indices), misses=0)
            return batch
        keys = [values.key_of(self._prefix(b"sample"), (index,)) for index in indices]
        samples = list(map(keeper.read, keys))
        places = [place for place, sample in enumerate(samples) if sample is MISSING]
        keeper.store.count(hits=len(keys) - len(places), misses=len(places))
        if samples and not places:
            return samples
        whole = len(places) == len(keys)
        asked = indices if whole else [indices[place] for place in places]
        loaded, clean = keeper.call_unclaimed(source, lambda: source.__getitems__(asked))
        if whole and not _is_sample_list(loaded, len(keys)):
            return keeper.keep(batch_key if clean else None, loaded)
        if len(loaded) != len(places):  # it leaves some out, so there is no telling which these are
            return keeper.keep(None, source.__getitems__(indices))
        for place, sample in zip(places, loaded, strict=True):
            samples[place] = keeper.keep(keys[place] if clean else None, sample)
        return samples


def _loads_batches(source: Any) -> bool:
    while is_torch_subset(source):  # its own method only loops over the indices
        source = source.dataset
    return bool(getattr(source, "__getitems__", None))


def _is_sample_list(loaded: Any, count: int) -> bool:
    """Returns False also for what may be a list of fields, as ``[images, labels]`` is for two samples."""
    if type(loaded) is not list or len(loaded) != count:
        return False
    return count > _FEW or not any(_rows(each) == count for each in loaded)


def _rows(value: Any) -> int | None:
    has_rows = isinstance(value, list) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0)
    return len(value) if has_rows else None
