"""The iterators that a rank's copy of a loader hands out. They run a job and outlive its workers."""

import ctypes
import multiprocessing
import os
import sys
import threading
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_data.options import DataOptions
from lightning_data.ranks.fingerprint import fingerprint
from lightning_data.workers.errors import Failure, name_samples
from lightning_data.workers.gather import can_gather
from lightning_data.workers.jobs import IDLE, BatchJob, Dropped, StreamJob, Ticket, identity
from lightning_data.workers.pool import Pool, WorkerDiedError, stop_workers
from lightning_data.workers.queues import with_direct_queues
from lightning_data.workers.shipping import LoaderIterator
from lightning_data.workers.starting import worker_context
from lightning_data.workers.transport import open_receiver

_TRIES = 3


@dataclass(eq=False)
class Plan:
    """What the iterators of one loader need to know, and what they have to tell."""

    name: str
    options: DataOptions
    seed: int  # of workers that outlive a pass
    tickets: Callable[[bool], Iterator[Ticket]] | None = None  # starts a pass; the flag allows arrays of indices
    keep_workers: bool = False
    endless: bool = False  # a new pass follows each one
    own_threads: bool = False  # the loader may fetch from threads of its own
    wrapped: bool = False  # by a strategy
    listeners: Sequence[Any] = ()
    wrap_init: Callable[[Any], Any] = identity
    epoch: int = 0
    pass_seed: int = 0

    replaced: int = 0
    dropped: int = 0
    error: Exception | None = None  # some wrappers swallow it
    delivered: deque[tuple[Any, int | None]] | None = None  # batches and their sizes, if asked for

    def job_fields(self, loader: DataLoader[Any]) -> dict[str, Any]:
        return {
            "name": self.name,
            "dataset": loader.dataset,
            "collate_fn": loader.collate_fn,
            "worker_init_fn": loader.worker_init_fn and self.wrap_init(loader.worker_init_fn),
            "listeners": self.listeners,
            "epoch": self.epoch,
            "fast": self.options.fast_paths,
        }

    def context(self, loader: DataLoader[Any]) -> Any:
        return worker_context(
            loader.multiprocessing_context, self.options.fast_paths, loader.dataset, loader.collate_fn
        )


class Batches(LoaderIterator):
    """Starts at the first batch asked for, unless `start` is called before."""

    def __init__(self, loader: DataLoader[Any], plan: Plan) -> None:
        # The loader's parts, not the loader: it may hold this iterator, and a cycle would keep workers alive.
        self._parts = DataLoader.__new__(DataLoader)
        vars(self._parts).update({k: v for k, v in vars(loader).items() if not isinstance(v, LoaderIterator)})
        vars(self._parts).pop("_get_iterator", None)
        self._plan = plan
        self._inner: Any = None
        self._view: Any = None  # the DataLoader over the job
        self._receiver: object = None  # decodes batches for as long as it is kept
        self._due = True  # a new pass begins with the next batch
        self._persistent = loader.num_workers > 0 and (loader.persistent_workers or plan.keep_workers)
        self._deaths: Counter[int] = Counter()
        self._num_yielded = 0
        self._failure: Exception | None = None  # of `start`, to be raised with the first batch

    def _begin(self) -> None:
        raise NotImplementedError

    def _job(self, fields: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The job, and the DataLoader arguments that go with it."""
        raise NotImplementedError

    def _take(self) -> tuple[Any, int | None]:
        raise NotImplementedError

    def _culprit(self, death: WorkerDiedError) -> tuple[int, str]:
        raise NotImplementedError

    def start(self) -> None:
        self._failure = None
        try:
            self._start()
        except Exception as error:
            if not self._plan.wrapped:
                raise
            self._failure = error  # XLA's wrapper waits for ever if `iter` raises

    def _start(self) -> None:
        self._due, self._num_yielded = False, 0
        self._deaths.clear()
        self._begin()
        if self._inner is not None and self._persistent:
            try:
                self._inner._reset(self._view)  # how torch itself starts a pass on living workers
            except WorkerDiedError as death:
                self._replace(death)
        else:
            self._launch()

    def rewind(self) -> None:
        self._due = True

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """``DataLoader.__iter__`` calls this for persistent workers."""
        self.start()

    def _launch(self) -> None:
        stop_workers(self._inner)
        loader, plan = self._parts, self._plan
        fields = plan.job_fields(loader)
        if loader.num_workers and sys.platform == "linux":
            fields["receiver"], self._receiver = open_receiver()
        job, arguments = self._job(fields)
        if loader.num_workers:
            context, prefetch = plan.context(loader), loader.prefetch_factor or 2
            if fields.get("receiver") and plan.options.fast_paths:
                context = with_direct_queues(context, loader.num_workers * (prefetch + 2))
            arguments.update(
                num_workers=loader.num_workers,
                multiprocessing_context=context,
                worker_init_fn=job.start,
                prefetch_factor=prefetch,
                persistent_workers=self._persistent,
                timeout=loader.timeout,
            )
        # Without a generator, torch would draw the workers' seed from the model's, and shift its dropout.
        generator = torch.Generator().manual_seed(plan.seed if self._persistent else plan.pass_seed)
        self._view = DataLoader(
            job, None, collate_fn=identity, pin_memory=loader.pin_memory, generator=generator, **arguments
        )
        self._inner = Pool(self._view) if loader.num_workers else iter(self._view)

    def __next__(self) -> Any:
        try:
            batch, samples = self._next()
        except StopIteration:
            raise
        except Exception as error:
            self._plan.error = error
            raise
        self._num_yielded += 1
        if self._plan.delivered is not None:
            self._plan.delivered.append((batch, samples))
        return batch

    def _next(self) -> tuple[Any, int | None]:
        while True:
            if self._due:
                self.start()
            if self._failure is not None:
                raise self._failure
            try:
                result = self._take()
            except WorkerDiedError as death:
                self._replace(death)
            except StopIteration:
                if not (self._plan.endless and self._num_yielded):
                    raise
                self._due = True
            else:
                self._deaths.pop(IDLE, None)
                return result

    def _replace(self, death: WorkerDiedError) -> None:
        self._inner.abandon()
        culprit, where = self._culprit(death)
        self._deaths[culprit] += 1
        told = f"In {self._plan.name}, {death}{where}"
        if self._deaths[culprit] >= _TRIES:
            raise RuntimeError(
                f"{told}, {_TRIES} times in a row. After SIGKILL, look for a lack of memory. To see a crash in this"
                " process, load these samples with `num_workers=0`."
            ) from death
        self._plan.replaced += max(len(death.workers), 1)
        warnings.warn(f"{told}. New workers are fetching the lost batches again.", stacklevel=2)
        self._launch()

    def _shutdown_workers(self) -> None:
        """Under torch's name, by which Lightning and loader subclasses stop an iterator."""
        stop_workers(self._inner)
        self._inner = self._view = self._receiver = None
        self._due = True

    def waiting_for(self) -> str:
        return f"batch {self._num_yielded}"

    def __len__(self) -> int:
        return len(self._parts)

    def __getattr__(self, name: str) -> Any:
        """Subclasses look into torch's iterator, mostly for its workers."""
        return getattr(vars(self).get("_inner"), name)

    def __reduce__(self) -> Any:
        return type(self), (self._parts, self._plan)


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
                return ticket.number, f" while loading batch {ticket.number} ({name_samples(ticket.indices)})"
        return IDLE, ""

    def waiting_for(self) -> str:
        out = list(self._tickets.out)
        return f"batch {out[0].number} ({name_samples(out[0].indices)})" if out else super().waiting_for()


class StreamBatches(Batches):
    _current: Any = None
    _first: int | None = None
    _behind = 0  # batches that new workers must read again

    def _begin(self) -> None:
        self._first, self._behind = None, 0
        if self._persistent:
            if self._current is None:
                self._current = multiprocessing.RawArray(ctypes.c_int64, 2)
            self._current[:] = self._plan.epoch, self._plan.pass_seed

    def _job(self, fields: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        loader = self._parts
        self._behind = self._num_yielded
        return StreamJob(**fields, batch_size=loader.batch_size, drop_last=loader.drop_last, current=self._current), {}

    def _read(self) -> tuple[Any, int]:
        result = next(self._inner)
        if isinstance(result, Failure):
            result.reraise()
        samples, batch = result
        if isinstance(batch, Dropped):
            self._plan.dropped += samples
            return self._read()
        return batch, samples

    def _take(self) -> tuple[Any, int]:
        while self._behind:
            batch, _ = self._read()
            if self._behind == self._num_yielded and fingerprint(batch) != self._first:
                raise RuntimeError(
                    f"A worker of {self._plan.name} died, and the stream gives other data when it is read again, so"
                    " the lost batches cannot be found. Resume from a checkpoint."
                )
            self._behind -= 1
        result = self._read()
        if self._first is None and self._parts.num_workers:
            self._first = fingerprint(result[0])
        return result

    def _culprit(self, death: WorkerDiedError) -> tuple[int, str]:
        return self._num_yielded, f" before batch {self._num_yielded} of the stream"


def started_here(iterator: Any) -> bool:
    """Whether an iterator's workers are this process's, rather than those of a process that it was forked from."""
    # multiprocessing tells a process's parent only by this attribute.
    return all(getattr(worker, "_parent_pid", None) == os.getpid() for worker in getattr(iterator, "_workers", ()))
