"""Serves one pass's indices to two readers: the loader, which prefetches, and our iterator, which follows the steps."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from lightning_data.order.keys import nth
from lightning_data.order.layout import BatchPlan
from lightning_data.workers.config import FetchRequest

_AHEAD = 64  # steps of a computed order that are made at a time; a user's sampler is never asked early


class IndexQueue:
    """Turns plans into requests, seeded by ``key`` and numbered from ``number``. If ``followed``, plans are kept."""

    def __init__(self, plans: Iterable[BatchPlan], key: int, number: int, computed: bool, followed: bool) -> None:
        self.key = key
        self.claimed = False  # a loader has begun to read
        self._plans, self._number, self._computed = iter(plans), number, computed
        self._to_follow: deque[BatchPlan] = deque(maxlen=None if followed else 0)
        self._to_fetch: deque[FetchRequest] = deque()
        self._lock = threading.Lock()  # some loaders read from a thread

    def _pull(self, queue: deque[Any]) -> bool:
        with self._lock:
            while not queue and (plans := list(islice(self._plans, _AHEAD if self._computed else 1))):
                self._to_follow.extend(plans)
                for plan in plans:
                    if plan.samples:
                        self._to_fetch.append(FetchRequest(plan.indices, nth(self.key, self._number), self._number))
                        self._number += 1
            return bool(queue)

    def upcoming(self) -> BatchPlan | None:
        return self._to_follow[0] if self._to_follow or self._pull(self._to_follow) else None

    def advance(self) -> BatchPlan | None:
        return self._to_follow.popleft() if self._to_follow or self._pull(self._to_follow) else None

    def remaining(self) -> Iterator[BatchPlan]:
        """Removes and returns the plans that are left, for another queue to go on with."""
        with self._lock:
            plans, self._plans = chain(self._to_follow, self._plans), iter(())
        return plans

    def requests(self, arrays: bool) -> Iterator[FetchRequest]:
        self.claimed = True
        lists = self._computed and not arrays
        while self._to_fetch or self._pull(self._to_fetch):
            request = self._to_fetch.popleft()
            if lists and type(request.indices) is np.ndarray:
                request = FetchRequest(request.indices.tolist(), request.seed, request.number)
            yield request
