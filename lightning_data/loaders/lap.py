"""One run through an order, read by two: the loader, which prefetches, and the pass, which follows the step."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from lightning_data.order.keys import nth
from lightning_data.order.layout import Step
from lightning_data.workers.jobs import Ticket


class Lap:
    def __init__(self, steps: Iterable[Step], epoch: int, key: int, number: int = 0, computed: bool = False) -> None:
        self.epoch, self.key = epoch, key
        self.head: int | None = None  # a digest of the order's first entries, if a sampler drew them
        self.followed = False  # a pass reads along
        self.claimed = False  # a loader has begun to read
        self._steps, self._number, self._computed = iter(steps), number, computed
        self._for_pass: deque[Step] = deque()
        self._for_loader: deque[Step] = deque()
        self._lock = threading.Lock()  # some loaders read from a thread

    def _pull(self, queue: deque[Step]) -> bool:
        with self._lock:
            if not queue and (step := next(self._steps, None)) is not None:
                self._for_loader.append(step)
                if self.followed:
                    self._for_pass.append(step)
            return bool(queue)

    def upcoming(self) -> Step | None:
        return self._for_pass[0] if self._for_pass or self._pull(self._for_pass) else None

    def advance(self) -> Step | None:
        return self._for_pass.popleft() if self.upcoming() else None

    def tickets(self, arrays: bool) -> Iterator[Ticket]:
        self.claimed = True
        while self._pull(self._for_loader):
            step = self._for_loader.popleft()
            if step.samples:
                indices = step.indices
                if self._computed and not arrays and isinstance(indices, np.ndarray):
                    indices = indices.tolist()
                yield Ticket(indices, nth(self.key, self._number), self.epoch, self._number)
                self._number += 1
