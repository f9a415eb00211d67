"""Reaches torch.distributed's store by a connection of our own, and passes values of any size through it."""

import os
import pickle
import secrets
import time
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch.distributed as dist

from lightning_data.ranks.polling import poll

_PIECE = 4 * 2**20  # bytes. The store drops a connection that sends over 8 MiB at once.


def default_store() -> "dist.Store":
    return dist.distributed_c10d._get_default_store()  # torch has no public way to the store


def own_store() -> "dist.Store":
    """Returns the default store by another connection, since a thread that waits in one keeps all others out of it."""
    store = default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        return default_store()
    # A later server may have the same port, so each marks itself.
    server = store.compare_set("lightning_data/server", "", secrets.token_hex(8))
    return _connect(store.host, store.port, store.timeout, server, os.getpid())  # type: ignore[attr-defined]


@lru_cache(maxsize=1)
def _connect(host: str, port: int, timeout: timedelta, server: bytes, process: int) -> "dist.Store":
    # Only a server uses libuv, but a torch that was built without it would refuse this client too.
    return dist.TCPStore(host, port, is_master=False, timeout=timeout, wait_for_workers=False, use_libuv=False)


def hand_in(store: "dist.Store", key: str, rank: int, value: object) -> None:
    """Leaves a value for `take_in`. Its first piece is written last, and names the others."""
    data = pickle.dumps(value)
    names = {start: f"{key}/{secrets.token_hex(8)}" for start in range(_PIECE, len(data), _PIECE)}
    for start, name in names.items():
        store.set(name, data[start : start + _PIECE])  # type: ignore[arg-type]
        store.add(f"{key}/pieces", 1)
    store.set(f"{key}/{rank}", pickle.dumps((data[:_PIECE], list(names.values()))))  # type: ignore[arg-type]
    store.add(f"{key}/pieces", 1)


def take_in(store: "dist.Store", key: str, ranks: range, patience: float) -> dict[int, Any]:
    """Removes and returns the values of these ranks. It waits until nothing has arrived for ``patience`` seconds."""
    pieces, deadline, values = 0, time.monotonic() + patience, {}

    def is_silent() -> bool:
        nonlocal pieces, deadline
        if (arrived := store.add(f"{key}/pieces", 0)) != pieces:
            pieces, deadline = arrived, time.monotonic() + patience
        return time.monotonic() >= deadline

    def take(name: str) -> bytes:
        data = store.get(name)
        store.delete_key(name)
        return data

    def arrives(name: str) -> bool:
        return store.check([name]) or (poll(lambda: store.check([name]) or is_silent()) and store.check([name]))

    for rank in ranks:
        if arrives(name := f"{key}/{rank}"):
            first, names = pickle.loads(take(name))
            values[rank] = pickle.loads(b"".join([first, *map(take, names)]))
    store.delete_key(f"{key}/pieces")
    return values
