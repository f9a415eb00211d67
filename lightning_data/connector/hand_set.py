"""Notices datasets and samplers on which a hand-written loop calls ``set_epoch``, so that we leave them to it."""

from numbers import Integral
from typing import Any

import torch

from lightning_data.connector.hook_inputs import names_used
from lightning_data.loaders.sharding import ShardedStream
from lightning_data.objects.parts import datasets_in, follows_epochs, samplers_in


class HandSet:
    """One for all loaders of a loop, since they may have parts in common."""

    def __init__(self) -> None:
        self._left: dict[int, list[int]] = {}
        self.ids: set[int] = set()

    def adopt(self, loader: Any) -> None:
        self.ids.difference_update(map(id, _parts(loader)))  # an id may have been another object's
        self.remember(loader)

    def remember(self, loader: Any) -> None:
        self._left.update({id(part): _epochs(part) for part in _parts(loader)})

    def look(self, loader: Any) -> None:
        self.ids.update(id(part) for part in _parts(loader) if self._left.get(id(part)) not in (None, _epochs(part)))


def _parts(loader: Any) -> list[Any]:
    samplers = samplers_in(getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None))
    return list(filter(follows_epochs, samplers + datasets_in(getattr(loader, "dataset", loader))))


def _epochs(part: object) -> list[int]:
    """A call shows only in the numbers that it leaves in the attributes that its code names."""
    part = part._splitter.source if isinstance(part, ShardedStream) else part
    names = names_used(part, "set_epoch")
    values = [value for name, value in getattr(part, "__dict__", {}).items() if name in names]
    return [int(each) for each in values if isinstance(each, Integral) or (torch.is_tensor(each) and each.numel() == 1)]
