"""Collectives on a gloo backend of our own.

torch.distributed does not know the backend. So only its members have to take part in making it, it changes the name of
no group that the user makes later, and it cannot pair with one of the user's collectives.
"""

import atexit
import os
import pickle
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# Each open group's backend. A forked child must never free one, as that joins threads that the child does not have.
_backends: dict["GlooGroup", Any] = {}


class GlooGroup:
    """Exchanges Python values on the CPU. It leaves inference mode, as gloo writes into tensors from its own thread."""

    def __init__(self, store: "dist.Store", rank: int, size: int, timeout: timedelta) -> None:
        self._rank, self._size, self._pid = rank, size, os.getpid()
        _backends[self] = dist.ProcessGroupGloo(store, rank, size, timeout)

    @property
    def _backend(self) -> Any:
        if self not in _backends:
            raise RuntimeError("The connection between the ranks is closed.")
        return _backends[self]

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        with torch.inference_mode(False):
            tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
            self._backend.allreduce([tensor], dist.ReduceOp.MAX).wait()
        return tensor.tolist()

    def gather(self, value: T) -> list[T]:
        data = pickle.dumps(value)
        (longest,) = self.all_reduce_max([len(data)])
        with torch.inference_mode(False):
            own = _padded(data, longest)
            rows = [torch.empty_like(own) for _ in range(self._size)]
            self._backend.allgather([rows], [own]).wait()
        return [pickle.loads(row.numpy().data) for row in rows]

    def broadcast(self, value: T, source: int) -> T:
        data = pickle.dumps(value) if self._rank == source else b""
        (length,) = self.all_reduce_max([len(data)])
        with torch.inference_mode(False):
            tensor = _padded(data, length)
            self._backend.broadcast(tensor, source).wait()
        return value if self._rank == source else pickle.loads(tensor.numpy().data)

    def close(self) -> None:
        """Ends the backend's threads and connections. In a forked child it does nothing."""
        if os.getpid() == self._pid:
            _backends.pop(self, None)


def _padded(data: bytes, length: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(data.ljust(length, b"\0")), dtype=torch.uint8)


@atexit.register
def _close_all() -> None:
    """Closes the open groups while their threads can still take the GIL, which they need to free tensors."""
    for group in list(_backends):
        group.close()
