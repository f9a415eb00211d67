"""Queues that write short messages straight to their pipe.

multiprocessing hands each message to a feeder thread. For small batches, waking it costs more than loading them.
"""

import math
import select
from multiprocessing import queues
from multiprocessing.reduction import ForkingPickler
from typing import Any

_PAGES, _PAGE = 16, 4096  # of a pipe. A message is written atomically, and so never spans two pages
_LENGTH = 4  # bytes before each message


class DirectQueue(queues.Queue):  # type: ignore[type-arg]
    """A queue whose ``put`` does the feeder thread's work itself, through the same private attributes."""

    _thread: Any
    _wlock: Any
    _reader: Any
    _writer: Any
    _sem: Any

    def __init__(self, limit: int, ctx: Any) -> None:
        super().__init__(ctx=ctx)
        self._limit = limit

    def _reset(self, after_fork: bool = False) -> None:
        super()._reset(after_fork)  # type: ignore[misc]
        poller = select.poll()  # a connection's own `poll` builds a new selector for every message
        poller.register(self._reader, select.POLLIN)
        self._poll = lambda timeout=0.0: bool(poller.poll(max(timeout, 0) * 1000))

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        # Once the feeder runs, everything goes through it, so that messages keep their order.
        if self._thread is None and len(data := ForkingPickler.dumps(obj)) <= self._limit:
            self._sem.acquire()
            with self._wlock:
                self._writer.send_bytes(data)
        else:
            super().put(obj, block, timeout)

    def __getstate__(self) -> Any:
        return super().__getstate__(), self._limit

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state[0])
        self._limit = state[1]


def direct_queue(context: Any, messages: int) -> DirectQueue:
    """Returns a queue in which ``messages`` unread ones fit without blocking the writer."""
    return DirectQueue(_PAGE // math.ceil(messages / _PAGES) - _LENGTH, context)
