"""Agreement through a strategy's own collectives, for ranks without ``torch.distributed``, as on XLA."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from lightning_data.ranks.base import RankFailedError, Ranks, describe_failure

T = TypeVar("T")


class StrategyRanks(Ranks):
    def __init__(self, rank: int, size: int, all_gather: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.rank, self.size = rank, size
        self._all_gather = all_gather

    def _rows(self, values: Any) -> torch.Tensor:
        # 32-bit integers are what every device can send; strategies differ in whether they stack or concatenate.
        return self._all_gather(torch.tensor(values, dtype=torch.int32)).cpu().reshape(self.size, -1)

    def gather(self, value: T) -> list[T]:
        data = pickle.dumps(value)
        room = max(1024, 1 << self.largest([len(data)])[0].bit_length())  # XLA compiles once for each shape
        rows = self._rows(np.frombuffer(data.ljust(room, b"\0"), np.int32))
        return [pickle.loads(row.numpy().tobytes()) for row in rows]

    def broadcast(self, value: T, source: int = 0) -> T:
        return self.gather(value if self.rank == source else None)[source]  # type: ignore[return-value]

    def largest(self, values: Sequence[int]) -> list[int]:
        return self._rows(list(values)).amax(0).tolist()

    def wait(self) -> None:
        self.largest([0])

    def collect(self, key: str, value: T, patience: float) -> list[T | None]:
        if patience:  # such strategies save in a collective of their own, so every rank is here
            return list(self.gather(value))
        return [value if rank == self.rank else None for rank in range(self.size)]

    def traffic(self) -> None:
        return None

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
