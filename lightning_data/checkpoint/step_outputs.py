"""Notices the lists and counters that steps fill for ``on_train_epoch_end``. No checkpoint holds them."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from lightning_data.objects.walk import members


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_empty, value.values()))
    return not value if isinstance(value, list | deque) else type(value) in (int, float) and value == 0


def empty_attributes(owners: Mapping[str, object]) -> set[str]:
    """Returns the names of the owners' attributes that are empty or zero, such as ``Model.outputs``."""
    return {f"{kind}.{name}" for kind, owner in owners.items() for name, value in members(owner) if _is_empty(value)}
