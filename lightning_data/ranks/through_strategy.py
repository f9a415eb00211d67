"""Lets ranks agree through a strategy's own collectives where there is no ``torch.distributed``, as on XLA."""

import pickle
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

from lightning_data.ranks.base import RankFailedError, Ranks, describe_failure

T = TypeVar("T")

_LENGTH = struct.Struct("q")
_SMALL = 1024  # bytes


class StrategyRanks(Ranks):
    def __init__(self, rank: int, size: int, all_gather: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.rank, self.size = rank, size
        self._all_gather = all_gather

    def _gather_bytes(self, data: bytes) -> list[bytes]:
        """Returns every rank's bytes. All must give equally many, in words of 32 bits, which any device can send."""
        words = torch.frombuffer(bytearray(data), dtype=torch.int32)
        rows = self._all_gather(words).cpu().reshape(self.size, -1)  # some strategies stack, some concatenate
        return [row.numpy().tobytes() for row in rows]

    def gather(self, value: T) -> list[T]:
        """Gathers small values in one collective and others in two, as each collective waits for the device."""
        data = pickle.dumps(value)
        message = _LENGTH.pack(len(data)) + data
        rows = self._gather_bytes(message[:_SMALL].ljust(_SMALL, b"\0"))
        longest = _LENGTH.size + max(_LENGTH.unpack_from(row)[0] for row in rows)
        if longest > _SMALL:
            rows = self._gather_bytes(
                message.ljust(1 << longest.bit_length(), b"\0")
            )  # XLA compiles once for each shape
        return [pickle.loads(row[_LENGTH.size :]) for row in rows]

    def broadcast(self, value: T, source: int = 0) -> T:
        return self.gather(value if self.rank == source else None)[source]  # type: ignore[return-value]

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        if not values:
            return []
        rows = self._gather_bytes(np.array(values, np.int64).tobytes())
        return np.max([np.frombuffer(row, np.int64) for row in rows], axis=0).tolist()

    def wait(self) -> None:
        self.all_reduce_max([0])

    def collect(self, key: str, value: T, patience: float) -> list[T | None]:
        if patience:  # such strategies save in a collective of their own, so every rank is here
            return list(self.gather(value))
        return [value if rank == self.rank else None for rank in range(self.size)]

    @contextmanager
    def together(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.gather(describe_failure(self.rank, doing, error))
            raise
        for failure in self.gather(""):
            if failure:
                raise RankFailedError(failure)
