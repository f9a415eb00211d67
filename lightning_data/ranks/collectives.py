"""Calls a listener before each collective that this thread begins, from any code and on any backend.

All of ``torch.distributed`` goes through the ``c10d`` operators. A kernel at their ``BackendSelect`` key runs before
the backend's own, and unlike a ``TorchDispatchMode`` it costs other operators nothing and leaves compiled code alone.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves  # torch's own way through nested lists

from lightning_data.order.keys import derive_seed

# For each operator, the position of the argument whose sizes must be the same on all ranks.
_COLLECTIVES = {
    **dict.fromkeys(["allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "scatter_"], 0),
    **dict.fromkeys(["allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_", "allgather_coalesced_"], 0),
    **dict.fromkeys(["_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"], 0),
    **dict.fromkeys(["reduce_scatter_", "alltoall_", "alltoall_base_", "barrier", "monitored_barrier_"], None),
    "gather_": 1,
}
_POINT_TO_POINT = ("send", "recv_", "recv_any_source_")

Listener = Callable[[int | None], None]  # gets a digest that all ranks must share, or None if only some take part

_listeners: list[tuple[int, Listener]] = []  # each with the thread that it listens to
_library: list[torch.library.Library] = []


@contextmanager
def watching_collectives(listener: Listener) -> Iterator[None]:
    if not _library:
        _library.append(torch.library.Library("c10d", "IMPL"))
        for name in (*_COLLECTIVES, *_POINT_TO_POINT):
            _library[0].impl(name, partial(_kernel, name), "BackendSelect", with_keyset=True)
    entry = threading.get_ident(), listener
    _listeners.append(entry)
    try:
        yield
    finally:
        _listeners.remove(entry)
        if not _listeners:
            _library.clear()  # freeing the library removes its kernels


def _kernel(name: str, keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
    for thread, listener in _listeners[-1:]:
        group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
        if thread == threading.get_ident():
            listener(_digest(name, args) if name in _COLLECTIVES and group.size() == dist.get_world_size() else None)
    return getattr(torch.ops.c10d, name).default.redispatch(
        keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs
    )


def _digest(name: str, args: tuple[Any, ...]) -> int:
    place = _COLLECTIVES[name]
    tensors = [] if place is None else tree_leaves(args[place])
    return derive_seed(name, *(f"{tensor.numel()} {tensor.dtype}" for tensor in tensors))
