"""Digests of the plain attributes in a sampler or stream: where code of the user's would put a position.

They decide one thing: that a user who changes these integers while a checkpoint loads resumes the loader themselves.
"""

from typing import Any

from lightning_data.objects.fingerprint import fingerprint

_PLACE = ("rank", "num_replicas")
_BEGINNING = 32


def integers_in(parts: list[Any]) -> int:
    return fingerprint([value for name, value in _attributes(parts) if type(value) is int and name not in _PLACE])


def dataset_integers(parts: list[Any]) -> int:
    """For a warning. An indexable dataset's epoch is ours to set."""
    return fingerprint([value for name, value in _attributes(parts) if type(value) is int and "epoch" not in name])


def stream_contents(parts: list[Any]) -> int:
    """For a warning. With the beginnings of its lists, which a stream may shuffle in place."""
    values = [value for name, value in _attributes(parts) if type(value) in (int, list) and name not in _PLACE]
    return fingerprint([value[:_BEGINNING] if type(value) is list else value for value in values], sampled=True)


def _attributes(parts: list[Any]) -> list[tuple[str, Any]]:
    return [item for part in parts for item in getattr(part, "__dict__", {}).items()]
