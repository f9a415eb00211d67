"""Divides a quarter of the job's free memory among the caches that were given no bound."""

import os
import struct
from functools import cache

from lightning_data.caching.files import START, Descriptor, Handle, SharedFile, new_file
from lightning_data.memory.segment import available_memory
from lightning_data.ranks.node import ranks_on_this_node

_SHARE = 4
_COUNT = struct.Struct("q")
_ROW = struct.Struct("4Qq")  # the `Descriptor` of the process that made a cache, and the bytes that it may take
_BUDGETS, _ROW_COUNT, _ROWS = START, START + 8, START + 16


@cache
def own_budget() -> Handle:
    """Returns this process's budget. Until ranks have joined theirs, each takes the others to have one too."""
    file = new_file()
    budgets = ranks_on_this_node(int(os.environ.get("WORLD_SIZE") or 1))
    file.write(_COUNT.pack(max(budgets, 1)) + _COUNT.pack(0), _BUDGETS)
    return Handle(file, "budget")


def join_budget(file: SharedFile) -> None:
    """Makes this the one budget of the node."""
    file.write(_COUNT.pack(1), _BUDGETS)
    own_budget().turn_to(file)


def allowance(maker: Descriptor, size: int, wanted: int) -> int:
    """Returns the most that a cache, which now has ``size`` bytes, may have. Up to ``wanted`` is set aside for it."""
    file = own_budget().file
    with file.lock:
        (budgets,), (count,) = file.get(_COUNT, _BUDGETS), file.get(_COUNT, _ROW_COUNT)
        rows = {Descriptor(*row[:4]): row[4] for row in _ROW.iter_unpack(os.pread(file.fd, count * _ROW.size, _ROWS))}
        others = {each: taken for each, taken in rows.items() if each != maker and _lives(each)}
        taken = sum(others.values())
        most: int = (available_memory() + taken + size) // (_SHARE * budgets) - taken
        rows = {**others, maker: max(min(most, wanted), size)}
        file.write(_COUNT.pack(len(rows)) + b"".join(_ROW.pack(*each, rows[each]) for each in rows), _ROW_COUNT)
    return most


def _lives(maker: Descriptor) -> bool:
    try:
        return maker.is_open()
    except PermissionError:
        return True
