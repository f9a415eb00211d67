"""The base class of our samplers, and the check of their integer arguments."""

from abc import ABC, abstractmethod
from collections.abc import Sized
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import Sampler

from lightning_data.loaders.indexed.orders import has_torch_iter
from lightning_data.order.keys import derive_seed

T = TypeVar("T")


class Draw(NamedTuple):
    """Holds all that a sampler's order depends on."""

    seed: int
    epoch: int = 0
    held: int | None = None  # in a run, a digest of the loader's generators as of the epoch's start


class SeededSampler(Sampler[T], ABC):
    """A sampler whose order follows a seed and an epoch alone. The seed is torch's, until a run gives it its own."""

    _sums_lengths = False  # whether a batch's samples share one budget, and come in falling length

    def __init__(self) -> None:
        self._draw = Draw(derive_seed(torch.initial_seed()))

    @property
    def epoch(self) -> int:
        return self._draw.epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch. In a plain DataLoader, call it before each epoch, as for a `DistributedSampler`."""
        self._draw = self._draw._replace(epoch=whole_number(epoch, "epoch", "set_epoch", least=0))

    def _follow(self, seed: int, held: int) -> None:
        self._draw = self._draw._replace(seed=seed, held=held)

    def _look_again(self) -> None:
        """Forgets what it has counted, as code of the user's may have changed a sampler that this one reads."""

    def _source_sizes(self) -> dict[Any, int] | None:
        """Returns the size of each source that it draws from, for the report, if there are several."""
        return None

    def _sources_of(self, indices: Any) -> Any:
        """Returns the number of each index's source."""
        return ()

    @abstractmethod
    def _check_dataset(self, dataset: Sized, name: str) -> None:
        """Raises if its indices are not for this dataset of the loader ``name``."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """Returns, as plain data, what must stay the same for a position inside an epoch to hold."""


def is_stateless(sampler: object) -> bool:
    """Returns whether a sampler is torch's or ours, whose passes are independent and index the loader's dataset."""
    module = getattr(getattr(type(sampler), "__iter__", None), "__module__", None) or ""
    return has_torch_iter(sampler) or module.startswith(__package__)


def whole_number(value: Any, name: str, caller: str, least: int = 1) -> int:
    """Returns an argument as an integer, also if it was written as ``1e9``, or raises."""
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not whole or value < least:
        raise ValueError(f"`{caller}` takes a whole number of at least {least} as `{name}`, not {value!r}.")
    return int(value)
