"""The work that turns indices or a stream into batches, in a worker or in the rank itself.

torch's iterator gets a job in place of the dataset. ``get_worker_info().dataset`` stays the user's own.
"""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.pickling import UnpicklableError
from lightning_data.order.keys import mix
from lightning_data.randomness.global_rng import RngState, SeededRng, rng_lock, seed_globals
from lightning_data.workers.errors import Failure, name_samples
from lightning_data.workers.gather import gather, is_torch_subset
from lightning_data.workers.shipping import Shipper, arrive
from lightning_data.workers.threads import Threads
from lightning_data.workers.transport import Sender

IDLE = -1


class Ticket(NamedTuple):
    """The order for one batch of indexable data."""

    indices: Any
    seed: int
    epoch: int
    number: int  # in its pass
    following: Any = None  # the indices of the same worker's next batch, for threads to start on


@dataclass(eq=False)
class Job:
    name: str  # the loader and its rank, for messages
    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    listeners: Sequence[Any]  # the parts of the dataset that have `set_epoch`
    epoch: int
    receiver: str | None = None  # where batches go, if not by torch's transport
    fast: bool = True
    pid: int = field(default_factory=os.getpid)
    worker: int | None = None  # set in a worker process, but not in a worker that is a thread
    sender: Sender | None = None

    def start(self, worker: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self.dataset)  # the info is read-only
        if os.getpid() != self.pid:
            self.worker = worker
            threading.Thread(target=_end_with_rank, daemon=True).start()
            self.sender = Sender(self.receiver, self.fast) if self.receiver else None
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)

    def close(self) -> None:
        """In the rank, when its iterator is done with it."""

    def _enter_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:  # this worker has outlived an epoch
            self.epoch = epoch
            for listener in self.listeners:
                listener.set_epoch(epoch)

    def _note(self, error: Exception, what: str) -> None:
        error.add_note(f"While {what} of {self.name}.")

    def _deliver(self, make: Callable[[], Any]) -> Any:
        """In a worker process: the result, or the failure, ready to be sent."""
        assert self.worker is not None
        pack = self.sender.pack if self.sender else identity
        try:
            return pack(make())
        except StopIteration:
            raise
        except Exception as error:
            return pack(Failure(error, self.worker))

    def __reduce__(self) -> Any:
        try:
            data = Shipper.dumps((type(self), vars(self)))
        except UnpicklableError as error:
            raise UnpicklableError(
                f"Cannot start the workers of {self.name}: {error}. Create it lazily in the worker (in `__getitem__`,"
                ' `__iter__` or a `worker_init_fn`), or set `multiprocessing_context="fork"` or `num_workers=0`.'
            ) from error
        return _rebuild, (data, dict(os.environ))


def _rebuild(data: bytes, environment: dict[str, str]) -> Job:
    kind, attributes = arrive(data, environment)
    job: Job = kind.__new__(kind)
    job.__dict__.update(attributes)
    return job


def _end_with_rank() -> None:
    """torch's workers watch their parent, which for one from a fork server is not the rank."""
    if rank := multiprocessing.parent_process():
        wait([rank.sentinel])
        os._exit(0)


def identity(batch: Any) -> Any:
    return batch


@dataclass(eq=False)
class BatchJob(Job):
    """Maps tickets to batches."""

    batched: bool = True
    gathers: bool = False
    threads: int = 0
    home: int | None = None  # the only thread that may swap the rank's generators, if others would race with it
    fetching: Any = None  # the ticket that each worker is on, in shared memory
    _scope: SeededRng = field(default_factory=SeededRng)
    _threads: Threads | None = None
    _following: Any = None

    def __getitem__(self, ticket: Ticket) -> Any:
        if self.worker is not None:
            return self._in_worker(ticket)
        if self.gathers and (batch := gather(self.dataset, ticket.indices)) is not None:
            return batch
        if self.home is not None and threading.get_ident() != self.home:
            return self._fetch(ticket.indices)
        self._scope.seed = ticket.seed
        with rng_lock, self._scope:
            return self._fetch(ticket.indices)

    def close(self) -> None:
        if self._threads is not None:
            self._threads.close()

    def _in_worker(self, ticket: Ticket) -> Any:
        def make() -> Any:
            if self._threads is not None and not ticket.number:
                self._threads.forget()
            self._enter_epoch(ticket.epoch)
            seed_globals(ticket.seed)
            self._following = ticket.following
            batch = gather(self.dataset, ticket.indices) if self.gathers else None
            return self._fetch(ticket.indices) if batch is None else batch

        assert self.worker is not None
        self.fetching[self.worker] = ticket.number
        result = self._deliver(make)
        self.fetching[self.worker] = IDLE
        return result

    def _fetch(self, indices: Any) -> Any:
        if self.gathers and isinstance(indices, np.ndarray):
            indices = indices.tolist()
        samples = self._samples(indices) if self.batched else self._sample(indices)
        try:
            return self.collate_fn(samples)
        except Exception as error:
            self._note(error, f"collating {name_samples(indices)}")
            raise

    def _samples(self, indices: Any) -> Any:
        source = self.dataset
        while is_torch_subset(source):
            source = source.dataset
        if getattr(source, "__getitems__", None):
            try:
                return self.dataset.__getitems__(indices)
            except Exception as error:
                self._note(error, f"loading {name_samples(indices)}")
                raise
        if not self.threads:
            return [self._sample(index) for index in indices]
        if self._threads is None:
            self._threads = Threads(self.threads, self._sample)
        return self._threads.load(indices, self._following)

    def _sample(self, index: Any) -> Any:
        try:
            return self.dataset[index]
        except StopIteration as error:  # would pass for the end of the epoch, on this rank alone
            raise RuntimeError(f"The dataset of {self.name} raised StopIteration at {name_samples(index)}.") from error
        except Exception as error:
            self._note(error, f"loading {name_samples(index)}")
            raise


@dataclass(eq=False)
class StreamJob(Job, IterableDataset[Any]):
    """Yields each batch of a stream with its number of samples."""

    batch_size: int | None = None
    drop_last: bool = False
    current: Sequence[int] | None = None  # for persistent workers: the epoch and the pass's seed, in shared memory
    _salt: int | None = None

    def __iter__(self) -> Iterator[Any]:
        if self.worker is None:
            return self._batches()
        if self.current is not None:
            # What `worker_init_fn` seeded goes on counting, but a pass no longer depends on those before it.
            self._salt = fingerprint(RngState.take()) if self._salt is None else self._salt
            seed_globals(mix(self._salt, self.current[1]))
            self._enter_epoch(self.current[0])
        return self._sent()

    def _sent(self) -> Iterator[Any]:
        batches = self._batches()
        with suppress(StopIteration):
            while True:
                yield self._deliver(batches.__next__)

    def _batches(self) -> Iterator[tuple[int, Any]]:
        done, items = 0, None
        while True:
            try:
                items = iter(self.dataset) if items is None else items
                samples = list(_first(items, self.batch_size or 1))
                full = len(samples) == (self.batch_size or 1)
                if not samples:
                    return
                dropped = self.drop_last and not full
                batch = Dropped() if dropped else self.collate_fn(samples if self.batch_size else samples[0])
            except Exception as error:
                self._note(
                    error, f"reading the batch after {done} items" + " in one worker" * (self.worker is not None)
                )
                raise
            done += len(samples)
            yield len(samples), batch
            if not full:
                return


def _first(items: Iterator[Any], count: int) -> Iterator[Any]:
    """Unlike ``islice``, does not call ``iter`` again: a stream that is its own iterator would start over."""
    with suppress(StopIteration):
        for _ in range(count):
            yield next(items)


class Dropped:
    """Stands for a stream's short batch that ``drop_last`` discards."""


class SeededIndices(list[Any]):
    """A batch of indices that carries its ticket to a `SampleJob`."""

    seed = 0
    epoch = 0


@dataclass(eq=False)
class SampleJob(Job):
    """Stands for the dataset before an iterator that is not torch's: seeds each batch, and changes nothing else."""

    def __getitems__(self, indices: Any) -> Any:
        if self.worker is not None and isinstance(indices, SeededIndices):
            self._enter_epoch(indices.epoch)
            seed_globals(indices.seed)
        try:
            if getattr(self.dataset, "__getitems__", None):
                return self.dataset.__getitems__(list(indices))
            return [self.dataset[index] for index in indices]
        except Exception as error:
            self._note(error, f"loading {name_samples(indices)}")
            raise

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getattr__(self, name: str) -> Any:
        if name == "dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def collate(self, samples: Any) -> Any:
        return self.collate_fn(samples)
