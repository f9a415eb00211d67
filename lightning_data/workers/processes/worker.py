"""What runs in a worker. User code finds the seeds and the ``get_worker_info`` that torch's workers give it."""

import ctypes
import gc
import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_data.objects.pickling import UnpicklableError
from lightning_data.report.stopwatch import Stopwatch
from lightning_data.workers.config import FetchRequest
from lightning_data.workers.errors import Failure
from lightning_data.workers.fetchers import Fetcher
from lightning_data.workers.processes.forking import end_with_parent
from lightning_data.workers.processes.native_threads import use_one_native_thread
from lightning_data.workers.processes.open_files import Offsets, reopen
from lightning_data.workers.processes.shipping import Shipper, arrive
from lightning_data.workers.processes.sigterm import outlive, outlived_signals
from lightning_data.workers.processes.sizes import bytes_in
from lightning_data.workers.processes.stacks import answer_with_stacks
from lightning_data.workers.torch_names import WorkerInfo, explain_crashes, numpy_seed, worker_module
from lightning_data.workers.transport.messages import Route, Sender

IDLE = -1
WAKE = "wake"  # a message that makes a worker look at its status
_LEAVE_TO_OTHERS = 0.02  # seconds in which the other workers of a shared queue can take theirs


class WorkerStatus(ctypes.Structure):
    """What a worker and its rank share in memory. The rank can still read it after the worker's death."""

    _fields_ = [
        ("ticket", ctypes.c_int64),  # of the request that it is loading, or IDLE
        ("sample", ctypes.c_int64),  # which sample it is loading, if its fetcher says so, or IDLE
        ("progress", ctypes.c_int64),  # whenever its fetcher changes this, the loader's `timeout` starts again
        ("pid", ctypes.c_int64),  # 0 until it can show its stack, and in a worker that is a thread
        ("drops_slabs", ctypes.c_bool),  # the rank has forgotten them, so it must drop them before its next batch
        ("stopping", ctypes.c_bool),  # the rank wants no more batches
    ]


def seed_worker(number: int, count: int, seed: int, dataset: Any) -> None:
    """Seeds the global generators and sets ``get_worker_info``, as torch does for a loader with this seed."""
    generator = torch.Generator().manual_seed(seed)
    base = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
    random.seed(base + number)
    torch.manual_seed(base + number)
    np.random.seed(numpy_seed(base, number))
    worker_module._worker_info = WorkerInfo(id=number, num_workers=count, seed=base + number, dataset=dataset)


@dataclass(eq=False)
class WorkerJob:
    """The user's code that each worker runs. It can be sent to a spawned process even if it holds lambdas."""

    fetcher: Fetcher
    worker_init_fn: Callable[[int], None] | None
    files: Offsets = field(default_factory=list)  # in which a forked worker needs an offset of its own
    pid: int = field(default_factory=os.getpid)
    signals: tuple[int, ...] = field(default_factory=outlived_signals, kw_only=True)

    def enter_process(self, worker: int) -> bool:
        """Sets up a new worker process. Returns False, and does nothing, in a worker that is a thread."""
        if os.getpid() == self.pid:
            return False
        gc.freeze()  # freeing a CUDA tensor or event that a fork has inherited would abort the process
        self.fetcher.worker = worker
        reopen(self.files)
        end_with_parent()
        explain_crashes()
        outlive(self.signals)
        return True

    def initialise(self, worker: int) -> None:
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)

    def fetch(self, request: FetchRequest) -> Any:
        return self.fetcher.fetch(request)

    def __reduce__(self) -> Any:
        try:
            data = Shipper.dumps((type(self), {**vars(self), "files": []}))  # a spawned process inherits none
        except UnpicklableError as error:
            raise UnpicklableError(
                f"Cannot start the workers of {self.fetcher.name}: {error}. Create it lazily in the worker (in"
                ' `__getitem__`, `__iter__` or a `worker_init_fn`), or set `multiprocessing_context="fork"` or'
                " `num_workers=0`."
            ) from error
        return _rebuild, (data, dict(os.environ))


def _rebuild(data: bytes, environment: dict[str, str]) -> WorkerJob:
    kind, attributes = arrive(data, environment)
    job: WorkerJob = kind.__new__(kind)
    vars(job).update(attributes)
    return job


class Queues(NamedTuple):
    own: Any  # has its requests, or only the settings of each pass if there is a shared one
    shared: Any  # from which any free worker takes the next request, or None
    answers: Any  # of all workers
    stacks: Any  # the writing end of a `StackPipe`


@dataclass(eq=False)
class Worker:
    """One worker of a pool. It answers each request with a batch or a `Failure`, until it gets None.

    It times a batch now and then. In a tuned pool, whose workers share their requests, it times and weighs each, and
    has one native thread.
    """

    job: WorkerJob
    number: int
    count: int  # of the pool's workers
    seed: int
    queues: Queues
    status: WorkerStatus
    route: Route | None  # for its batches, unless they go by torch's transport
    _sender: Sender | None = None
    _failed_start: Failure | None = None
    _first: bool = True  # it has yet to load a batch
    _pass: int = 0  # the number of the latest pass that it has read of, in a tuned pool

    def run(self) -> None:
        with suppress(KeyboardInterrupt):  # the rank gets it too
            self._start()
            while (message := self._next_message()) is not None:
                if self.status.drops_slabs and self._sender is not None:
                    self.status.drops_slabs = False
                    self._sender.drop_slabs()
                if message != WAKE:
                    if not self.status.stopping:
                        self._answer(*message)
                elif self.queues.shared is not None:
                    time.sleep(_LEAVE_TO_OTHERS)
        self.queues.answers.cancel_join_thread()  # nobody will read what is left

    def _next_message(self) -> Any:
        if self.queues.shared is None:
            return self.queues.own.get()
        if (message := self.queues.shared.get()) is None or message == WAKE:
            return message
        ticket, request, number = message
        while self._pass < number:
            self._pass, settings = self.queues.own.get()
            request = request._replace(settings=settings)
        return ticket, request

    def _start(self) -> None:
        fetcher = self.job.fetcher
        in_process = self.job.enter_process(self.number)
        self._stopwatch, self._on_core = Stopwatch(all_threads=in_process), time.process_time()
        if in_process:
            answer_with_stacks(self.queues.stacks)
            fetcher.status, self.status.pid = self.status, os.getpid()
            if self.queues.shared is not None:
                use_one_native_thread()
            if self.route is not None:
                self._sender = Sender(self.route)
                fetcher.faster_collate = self._sender.faster(fetcher.collate_fn)
        torch.set_num_threads(1)
        seed_worker(self.number, self.count, self.seed, fetcher.dataset)
        try:
            self.job.initialise(self.number)
        except Exception as error:
            self._failed_start = Failure(error, self.number)

    def _answer(self, ticket: int, request: FetchRequest) -> None:
        self.status.ticket, tuned, size = ticket, self.queues.shared is not None, 0
        if timed := tuned or self._stopwatch.is_due():
            self._stopwatch.start()
        try:
            result = self._failed_start or self.job.fetch(request)
            size = bytes_in(result) if tuned else 0
            result = self._pack(result)
        except Exception as error:
            result = self._pack(Failure(error, self.number))
        load = self._timing(size) if timed else None
        self.status.ticket, self._first = IDLE, False
        self.queues.answers.put((ticket, result, load))

    def _timing(self, size: int) -> tuple[Any, ...]:
        """Returns the batch's `Load` as a plain tuple, which is shorter to send."""
        load, before, self._on_core = self._stopwatch.stop(), self._on_core, time.process_time()
        on_core = self._on_core - before if self.status.pid else 0.0  # a thread's time is the rank's own
        return tuple(load._replace(on_core=on_core, size=size, first=self._first))

    def _pack(self, result: Any) -> Any:
        return result if self._sender is None else self._sender.pack(result)
