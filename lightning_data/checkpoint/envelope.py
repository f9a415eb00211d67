"""Wraps stored data in a format version and a checksum, and checks them. See `docs/checkpoint-format.md`."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

KEY = "lightning_data"
VERSION = 3
_FOREIGN = "own_state"  # a loader's own state can be anything, so the checksum leaves it out


def seal(contents: Mapping[str, Any]) -> dict[str, Any]:
    state = {**contents, "version": VERSION}
    return {**state, "checksum": _checksum(state)}


def unseal(stored: Any, cure: str) -> dict[str, Any]:
    version = stored.get("version") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise RuntimeError(
            f"The lightning_data state in this checkpoint has format version {version}, and this release reads up to"
            f" version {VERSION}. Upgrade lightning_data. {cure}"
        )
    try:
        state = {name: value for name, value in stored.items() if name != "checksum"}
        intact = version in range(1, VERSION + 1) and stored["checksum"] == _checksum(state)
    except (AttributeError, KeyError, TypeError):
        intact = False
    if not intact:
        raise RuntimeError(
            f"The lightning_data state in this checkpoint is damaged: it does not match its checksum. Use another"
            f" checkpoint. {cure}"
        )
    return state


def _checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(_ours(state), sort_keys=True).encode())


def _ours(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: item is not None if name == _FOREIGN else _ours(item) for name, item in value.items()}
    return [_ours(item) for item in value] if isinstance(value, list | tuple) else value
