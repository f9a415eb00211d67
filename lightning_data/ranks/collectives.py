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
    "gather_into_tensor_": None,  # from torch 2.14 on
}
_POINT_TO_POINT = ("send", "recv_", "recv_any_source_")

Listener = Callable[[int | None], None]  # gets a digest that all ranks must share, or None if only some take part

_listeners: list[tuple[int, Listener]] = []  # each with the thread that it listens to


class _Kernels:
    """Registers our kernels while they are needed, so that training does not pay for them.

    torch frees a kernel that is removed, whichever thread is in it. So they stay for good once another thread has used
    them, as one that saves checkpoints in the background does.
    """

    def __init__(self) -> None:
        self._library: torch.library.Library | None = None
        self._removed: list[object] = []  # for a thread that was only waiting for the GIL to enter one
        self.shared = False

    def register(self) -> None:
        if self._library is None:
            self._library = torch.library.Library("c10d", "IMPL")
            kernel = torch.compiler.disable(_kernel)  # a compiled step may call it, and Dynamo would compile it too
            for name in watched_operators():
                self._library.impl(name, partial(kernel, name), "BackendSelect", with_keyset=True)

    def remove(self) -> None:
        if not self.shared and (hold := getattr(torch.library, "get_kernel", None)):  # older torch cannot hold one
            self._removed = [hold(f"c10d::{name}", "BackendSelect") for name in watched_operators()]
        if not self.shared:
            self._library = None  # freeing the library removes its kernels


_kernels = _Kernels()


def watched_operators() -> list[str]:
    return [name for name in (*_COLLECTIVES, *_POINT_TO_POINT) if hasattr(torch.ops.c10d, name)]


@contextmanager
def watching_collectives(listener: Listener) -> Iterator[None]:
    _kernels.register()
    entry = threading.get_ident(), listener
    _listeners.append(entry)
    try:
        yield
    finally:
        _listeners.remove(entry)
        if not _listeners:
            _kernels.remove()


def _kernel(name: str, keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
    thread, listener = next(iter(_listeners[-1:]), (None, None))
    if listener is not None and thread == threading.get_ident():
        group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
        listener(_digest(name, args) if name in _COLLECTIVES and group.size() == dist.get_world_size() else None)
    else:
        _kernels.shared = True
    return getattr(torch.ops.c10d, name).default.redispatch(
        keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs
    )


def _digest(name: str, args: tuple[Any, ...]) -> int:
    place = _COLLECTIVES[name]
    tensors = [] if place is None else tree_leaves(args[place])
    return derive_seed(name, *(f"{tensor.numel()} {tensor.dtype}" for tensor in tensors))
