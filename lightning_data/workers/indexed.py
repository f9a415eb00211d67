"""The iterator over indexable data. After a worker's death it hands out the open tickets again."""

import ctypes
import multiprocessing
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_data.workers.batches import Batches
from lightning_data.workers.errors import Failure, name_samples
from lightning_data.workers.gather import can_gather
from lightning_data.workers.jobs import IDLE, BatchJob, Ticket
from lightning_data.workers.plan import Plan
from lightning_data.workers.pool import WorkerDiedError


class _Outstanding:
    """The sampler of torch's iterator. Keeps the tickets that are out, for new workers to begin with."""

    def __init__(self) -> None:
        self.source: Iterator[Ticket] = iter(())
        self.out: deque[Ticket] = deque()

    def __iter__(self) -> Iterator[Ticket]:
        yield from list(self.out)
        for ticket in self.source:
            self.out.append(ticket)
            yield ticket


def _with_following(tickets: Iterator[Ticket], workers: int) -> Iterator[Ticket]:
    """Workers take tickets in turn."""
    window: deque[Ticket] = deque()
    for ticket in tickets:
        window.append(ticket)
        if len(window) > workers:
            yield window.popleft()._replace(following=ticket.indices)
    yield from window


class IndexedBatches(Batches):
    def __init__(self, loader: DataLoader[Any], plan: Plan) -> None:
        super().__init__(loader, plan)
        self._tickets = _Outstanding()
        self._batched = loader.batch_sampler is not None
        self._gathers = plan.options.fast_paths and self._batched and can_gather(loader.dataset, loader.collate_fn)
        self._home = threading.get_ident() if plan.own_threads else None

    def _begin(self) -> None:
        assert self._plan.tickets is not None
        self._tickets.source = self._plan.tickets(self._gathers)
        if self._plan.options.threads and self._parts.num_workers and not self._gathers:
            self._tickets.source = _with_following(self._tickets.source, self._parts.num_workers)
        self._tickets.out.clear()
        # Without workers, all that torch's iterator adds is pinning and a profiler label, at the cost of a small batch.
        self._direct = not (self._parts.num_workers or self._parts.pin_memory or torch.autograd._profiler_enabled())

    def _job(self, fields: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        workers = self._parts.num_workers
        self._fetching: Any = multiprocessing.RawArray(ctypes.c_int64, [IDLE] * workers) if workers else None
        threads = self._plan.options.threads
        job = BatchJob(
            **fields,
            batched=self._batched,
            gathers=self._gathers,
            threads=threads,
            home=self._home,
            fetching=self._fetching,
        )
        return job, {"sampler": self._tickets}

    def _take(self) -> tuple[Any, None]:
        out = self._tickets.out
        try:
            if self._direct:
                out.append(next(self._tickets.source))
                batch = self._view.dataset[out[0]]
            else:
                batch = next(self._inner)
        except WorkerDiedError:
            raise
        except Exception:
            if out:
                out.popleft()
            raise
        out.popleft()
        if isinstance(batch, Failure):
            batch.reraise()
        return batch, None

    def _culprit(self, death: WorkerDiedError) -> tuple[int, str]:
        numbers = [self._fetching[worker] for worker in death.workers]
        for ticket in self._tickets.out:
            if ticket.number in numbers:
                ahead = "" if ticket.following is None else f", or on threads {name_samples(ticket.following)}"
                return ticket.number, f" while loading batch {ticket.number} ({name_samples(ticket.indices)}{ahead})"
        return IDLE, ""

    def waiting_for(self) -> str:
        out = list(self._tickets.out)
        return f"batch {out[0].number} ({name_samples(out[0].indices)})" if out else super().waiting_for()
