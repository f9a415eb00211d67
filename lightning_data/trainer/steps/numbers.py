"""Digests a few of the numbers that datasets and samplers hold, to notice one that is not as the run had it.

Text is left out, since paths differ between machines.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lightning_data.loaders.indexed.loader import IndexedLoader
from lightning_data.loaders.seeds import EpochSeeds
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.parts import datasets_in, samplers_in
from lightning_data.order.keys import derive_seed

_BEGINNING = 8  # members of a list or an array that are read
_OF_THE_PROCESS = ("rank", "num_replicas", "pid", "_pid")


def samplers_of(loader: IndexedLoader) -> list[Any]:
    return samplers_in(loader.order.source.whole)


def sampler_digest(seeds: EpochSeeds) -> int:
    return derive_seed(str(seeds.states), str(seeds.sampler.epoch), int(seeds.drawn))


def dataset_numbers(loader: IndexedLoader) -> int:
    return numbers_in([loader.dataset, *datasets_in(loader.dataset, sampled=True)[:32], *loader.listeners.parts[:32]])


def numbers_in(parts: list[Any]) -> int:
    attributes = (item for part in parts for item in getattr(part, "__dict__", {}).items())
    values = [*parts, *(value for name, value in attributes if name not in _OF_THE_PROCESS)]
    return fingerprint([number for value in values for number in _numbers(value, depth=3)])


def _numbers(value: Any, depth: int) -> Iterator[str]:
    kind = type(value)
    if kind is int or kind is float:
        yield str(value) if kind is int else f"{value:.3g}"  # another machine may round otherwise
    elif kind is np.ndarray or (kind is torch.Tensor and _is_plain(value)):
        row = value[(0,) * (value.ndim - 1)] if value.ndim and 0 not in value.shape else value.reshape(-1)
        yield from _numbers(row[:_BEGINNING].tolist(), 1)
    elif kind in (list, tuple) and depth:
        for member in value[:_BEGINNING]:
            yield from _numbers(member, depth - 1)


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
