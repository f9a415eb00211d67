"""Tells from plain attributes whether a sampler or stream has moved on, by its own passes or by the user's hand."""

from typing import Any

from lightning_data.loaders.sharding import splitters_of
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.parts import datasets_in, is_torch_loader, samplers_in

_PLACE = ("rank", "num_replicas")
_BEGINNING = 32


def counters(loader: Any, sampler: Any) -> int:
    """A digest of the integers in the sampler, or else the stream: where code of the user's would put a position."""
    parts = _streams(loader) if sampler is None else samplers_in(sampler)
    return fingerprint([value for value in _attributes(parts) if type(value) is int])


def dataset_counters(loader: Any) -> int:
    """The same for an indexable dataset. Its epoch is ours to set."""
    held = (item for part in datasets_in(loader.dataset) for item in getattr(part, "__dict__", {}).items())
    return fingerprint([value for name, value in held if type(value) is int and "epoch" not in name])


def contents(loader: Any) -> int:
    """The same for a stream, with the beginnings of its lists, which it may shuffle in place."""
    values = _attributes(_streams(loader))
    plain = [value[:_BEGINNING] if type(value) is list else value for value in values if type(value) in (int, list)]
    return fingerprint(plain)


def _streams(loader: Any) -> list[Any]:
    root = loader.dataset if is_torch_loader(loader) else loader
    return datasets_in(root, *(splitter.source for splitter in splitters_of(loader)))


def _attributes(parts: list[Any]) -> list[Any]:
    return [value for part in parts for name, value in getattr(part, "__dict__", {}).items() if name not in _PLACE]
