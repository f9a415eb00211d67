"""Digests the plain attributes of a sampler or stream, where the user's own code would keep a position.

A user who changes these integers while a checkpoint loads is taken to resume the loader themselves.
"""

from typing import Any

from lightning_data.objects.fingerprint import fingerprint

_RANK_ATTRIBUTES = ("rank", "num_replicas")
_BEGINNING = 32  # members of a list that are digested


def integers_in(parts: list[Any]) -> int:
    return fingerprint(
        [each for name, each in _attributes(parts) if type(each) is int and name not in _RANK_ATTRIBUTES]
    )


def dataset_integers(parts: list[Any]) -> int:
    """Returns a digest of an indexable dataset's integers, for a warning. It leaves out the epoch, which we set."""
    return fingerprint([value for name, value in _attributes(parts) if type(value) is int and "epoch" not in name])


def stream_contents(parts: list[Any]) -> int:
    """Returns a digest of a stream's integers and of how its lists begin, to warn of one that shuffles in place."""
    values = [each for name, each in _attributes(parts) if type(each) in (int, list) and name not in _RANK_ATTRIBUTES]
    return fingerprint([value[:_BEGINNING] if type(value) is list else value for value in values], sampled=True)


def _attributes(parts: list[Any]) -> list[tuple[str, Any]]:
    return [item for part in parts for item in getattr(part, "__dict__", {}).items()]
