"""One run through an order, read by two: the loader, which prefetches, and the pass, which follows the step."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from lightning_data.order.keys import nth
from lightning_data.order.layout import BatchPlan
from lightning_data.workers.jobs import Ticket

_AHEAD = 64  # steps of a computed order that are made at a time; a user's sampler is never asked early


class Lap:
    def __init__(
        self, steps: Iterable[BatchPlan], epoch: int, key: int, number: int = 0, computed: bool = False
    ) -> None:
        self.epoch, self.key = epoch, key
        self.head: int | None = None  # a digest of the order's first entries, if a sampler drew them
        self.lazy = False  # the sampler is asked only when its batch is due
        self.followed = False  # a pass reads along
        self.claimed = False  # a loader has begun to read
        self._steps, self._number, self._computed = iter(steps), number, computed
        self._for_pass: deque[BatchPlan] = deque()
        self._for_loader: deque[Ticket] = deque()
        self._lock = threading.Lock()  # some loaders read from a thread

    def _pull(self, queue: deque[Any]) -> bool:
        with self._lock:
            while not queue and (steps := list(islice(self._steps, _AHEAD if self._computed else 1))):
                if self.followed:
                    self._for_pass.extend(steps)
                for step in steps:
                    if step.samples:
                        self._for_loader.append(
                            Ticket(step.indices, nth(self.key, self._number), self.epoch, self._number)
                        )
                        self._number += 1
            return bool(queue)

    def upcoming(self) -> BatchPlan | None:
        return self._for_pass[0] if self._for_pass or self._pull(self._for_pass) else None

    def advance(self) -> BatchPlan | None:
        return self._for_pass.popleft() if self._for_pass or self._pull(self._for_pass) else None

    def remaining(self) -> Iterator[BatchPlan]:
        """For another lap to go on with."""
        with self._lock:
            steps, self._steps = chain(self._for_pass, self._steps), iter(())
        return steps

    def tickets(self, arrays: bool) -> Iterator[Ticket]:
        self.claimed = True
        lists = self._computed and not arrays
        while self._for_loader or self._pull(self._for_loader):
            ticket = self._for_loader.popleft()
            yield (
                Ticket(ticket.indices.tolist(), *ticket[1:]) if lists and type(ticket.indices) is np.ndarray else ticket
            )
