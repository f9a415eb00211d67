"""A pool of worker processes that answers requests in the order in which they were sent."""

import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.sharedctypes import RawValue
from typing import Any, NoReturn

import psutil

from lightning_data.objects.notes import add_note
from lightning_data.ranks.polling import poll
from lightning_data.report.stats import Load
from lightning_data.workers.config import FetchRequest, PassSettings
from lightning_data.workers.pinning import PinningThread
from lightning_data.workers.processes.deaths import WorkerDiedError, WorkerTimeoutError, describe_exit
from lightning_data.workers.processes.native_threads import native_pools
from lightning_data.workers.processes.stacks import FORK_ADVICE, StackPipe
from lightning_data.workers.processes.starting import new_queue, start_processes
from lightning_data.workers.processes.worker import IDLE, WAKE, Queues, Worker, WorkerJob, WorkerStatus
from lightning_data.workers.transport.messages import Lost, Route
from lightning_data.workers.transport.receiver import Receiver

_LOOK_EVERY = 0.1  # seconds between looks at whether the workers are alive
_PATIENCE = 5.0  # seconds that a worker has to stop, as in torch
_NICER = 10


@dataclass(frozen=True)
class PoolSettings:
    context: Any  # of multiprocessing
    workers: int  # at the start
    seed: int = 0
    prefetch: int = 2  # requests for each worker
    timeout: float = 0
    pin_memory: bool = False
    fast_paths: bool = True
    tuned: bool = False  # for `auto_workers`: workers take no turns, and the pool may grow. See `Worker`
    most_ahead: int = 0  # requests that may be under way, if that is more than the first workers' prefetch


class Pool:
    """Runs a job in workers. If one dies or times out, the pool ends them all, is ``failed``, and raises."""

    def __init__(self, job: WorkerJob, settings: PoolSettings, receiver: Receiver | None = None) -> None:
        self._pid, self._stopped, self.failed = os.getpid(), False, False
        self._stopping: threading.Thread | None = None
        self._pinning: PinningThread | None = None
        self._job, self._settings, self._receiver = job, settings, receiver
        self._workers: list[Worker] = []
        self.processes: list[Any] = []
        self.loads: list[Load] = []  # that workers have timed, until the pool's user takes them
        self._sent: dict[int, tuple[FetchRequest, int | None]] = {}  # by ticket, with its worker if that is chosen
        self._arrived: dict[int, Any] = {}  # by ticket
        self._tickets = self._turn = 0
        self._passes = deque[tuple[int, PassSettings | None]]([(0, None)], maxlen=2)  # numbered; two can be under way
        self._told: set[int] = set()  # the workers that have had the settings of this pass
        unread = max(settings.workers * (settings.prefetch + 2), settings.most_ahead)
        self._answers = new_queue(settings.context, settings.fast_paths, unread)
        self._shared = self._new_requests(2 * unread) if settings.tuned else None  # with an end for each worker
        self._stacks = StackPipe()
        self.grow(settings.workers)
        if settings.pin_memory:
            self._pinning = PinningThread(self._answers)

    def grow(self, count: int, job: WorkerJob | None = None) -> None:
        """Starts ``count`` more workers. The earlier ones keep the ``num_workers`` of their ``get_worker_info``."""
        self._job = job or self._job
        if self._settings.tuned:
            native_pools()
        total = len(self._workers) + count
        new = [self._new_worker(number, total) for number in range(len(self._workers), total)]
        self._workers += new
        try:
            for process in start_processes(self._settings.context, self._settings.fast_paths, [w.run for w in new]):
                self.processes.append(process)
        finally:
            for worker in new:
                if worker.route is not None:
                    worker.route.channel.close()
        self._announce(self._passes, new)

    def _new_requests(self, unread: int | None) -> Any:
        context = self._settings.context
        requests = context.Queue() if unread is None else new_queue(context, self._settings.fast_paths, unread)
        requests.cancel_join_thread()  # or the rank would wait at its exit for a dead worker to read
        return requests

    def _new_worker(self, number: int, total: int) -> Worker:
        settings, route = self._settings, None
        own = self._new_requests(None if settings.tuned else settings.prefetch + 2)  # it may sit out many passes
        if self._receiver is not None:
            route = Route(self._receiver.name, number, self._receiver.connect(number), settings.fast_paths)
        status = RawValue(WorkerStatus, IDLE, IDLE)
        queues = Queues(own, self._shared, self._answers, self._stacks.writer)
        return Worker(self._job, number, total, settings.seed, queues, status, route)

    @property
    def size(self) -> int:
        return len(self._workers)

    @property
    def unreceived(self) -> int:
        return len(self._sent)

    @property
    def stopping(self) -> bool:
        return self._stopping is not None

    @property
    def has_room(self) -> bool:
        return len(self._sent) < self._settings.prefetch * len(self._workers)

    def begin_pass(self, settings: PassSettings, turn: int = 0) -> None:
        """Gives each worker ``settings`` with its next request. ``turn`` counts the pass's earlier requests."""
        self._turn, self._told = turn, set()
        self._passes.append((self._passes[-1][0] + 1, settings))
        self._announce([self._passes[-1]], self._workers)

    def _announce(self, passes: Iterable[tuple[int, PassSettings | None]], workers: list[Worker]) -> None:
        """Tells workers of passes ahead of time, if they share their requests."""
        for numbered in passes if self._shared is not None else ():
            for worker in workers if numbered[1] is not None else ():
                worker.queues.own.put(numbered)

    def send(self, request: FetchRequest) -> None:
        """Hands a request to a worker without waiting. One that has settings begins a pass."""
        if request.settings is not None:
            self.begin_pass(request.settings)
        ticket, self._tickets, (number, settings) = self._tickets, self._tickets + 1, self._passes[-1]
        if self._shared is not None:
            self._sent[ticket] = request, None
            self._shared.put((ticket, request._replace(settings=None), number))
            return
        worker, self._turn = self._turn % len(self._workers), self._turn + 1
        self._sent[ticket] = request, worker
        if worker not in self._told:
            self._told.add(worker)
            request = request._replace(settings=settings)
        self._workers[worker].queues.own.put((ticket, request))

    def receive(self) -> Any:
        """Waits for the result of the oldest request."""
        ticket = next(iter(self._sent))
        while ticket not in self._arrived:
            self._wait_for_any(ticket)
        del self._sent[ticket]
        return self._arrived.pop(ticket)

    def leave_pass(self) -> None:
        """Drops what was loaded ahead and rests, if the rank has no room for that. A stalled worker keeps its slabs."""
        if self._receiver is not None and self._sent and not self.failed and not self._receiver.fits_at_rest():
            if poll(self.has_all, _PATIENCE):
                self.discard()
                self.rest()

    def wake(self) -> None:
        if self._receiver is not None:
            self._receiver.wake()

    def discard(self) -> None:
        """Waits for the results of all requests, and drops them."""
        while self._sent:
            self.receive()

    def has_all(self) -> bool:
        """Takes in the results that have arrived, and returns whether those are all."""
        while len(self._arrived) < len(self._sent):
            if not self._take_in(timeout=0):
                return False
        return True

    def _wait_for_any(self, ticket: int) -> None:
        timeout = self._settings.timeout
        since, progress = time.monotonic(), self._worker_of(ticket).status.progress if timeout else 0
        while not self._take_in(min(timeout or _LOOK_EVERY, _LOOK_EVERY)):
            if self._dead():
                self._fail_for_deaths()
            worker = self._worker_of(ticket)
            if worker.status.progress != progress:
                since, progress = time.monotonic(), worker.status.progress
            elif timeout and time.monotonic() - since >= timeout:
                what = f"worker {worker.number} timed out after {timeout} seconds"
                self._fail(WorkerTimeoutError, what, [worker.number], self.where_stuck())

    def _worker_of(self, ticket: int) -> Worker:
        """Returns the worker that has a request, or the first if none has taken it."""
        if (chosen := self._sent.get(ticket, (None, None))[1]) is not None:
            return self._workers[chosen]
        return next((worker for worker in self._workers if worker.status.ticket == ticket), self._workers[0])

    def where_stuck(self) -> str:
        """Returns, for a message, the stack of the worker that has the oldest request. Another thread may call it."""
        worker = self._worker_of(min(list(self._sent), default=IDLE))
        forked = worker.status.pid and self._settings.context.get_start_method() == "fork"
        return (f" {FORK_ADVICE}" if forked else "") + self._stacks.ask(worker.number, worker.status.pid)

    def _take_in(self, timeout: float) -> bool:
        try:
            ticket, result, load = (self._pinning or self._answers).get(timeout=timeout)
        except queue.Empty:
            return False
        except Exception as error:
            if self._dead():  # torch's own transport asks the worker for each storage
                self._fail_for_deaths()
            self.failed = True
            self._stop()
            add_note(error, "While receiving a batch from a worker. If too many files are open, raise `ulimit -n`.")
            raise
        if isinstance(result, Lost):
            for process in self.processes:
                process.join(_LOOK_EVERY)
            self._fail_for_deaths()
        self._arrived[ticket] = result
        if load is not None:
            self.loads.append(Load(*load))
        return True

    def _dead(self) -> dict[int, int | None]:
        return {n: getattr(each, "exitcode", None) for n, each in enumerate(self.processes) if not each.is_alive()}

    def _fail_for_deaths(self) -> NoReturn:
        dead = self._dead()
        dead = {worker: code for worker, code in dead.items() if code} or dead  # others end with a killed launcher
        self._fail(WorkerDiedError, ", ".join(describe_exit(*each) for each in dead.items()), list(dead))

    def _fail(self, kind: type[WorkerDiedError], what: str, workers: list[int], stuck: str = "") -> NoReturn:
        statuses = [self._workers[worker].status for worker in workers]
        loading = [(status.ticket, status.sample) for status in statuses if status.ticket in self._sent]
        ticket, sample = min(loading, default=(IDLE, IDLE))
        self.failed = True
        self._stop()
        raise kind(what, len(workers), self._sent[ticket][0] if loading else None, sample, stuck)

    def rest(self) -> None:
        """Has workers that stay after a pass give up their slabs, if the rank has no room for them."""
        if self._receiver is not None and not self._sent and not self._receiver.rest():
            for worker in self._workers:
                worker.status.drops_slabs = True
            for worker in self._workers:
                (self._shared or worker.queues.own).put(WAKE)

    def stop_soon(self) -> None:
        """Stops the workers in the background. Results that have arrived can still be received."""
        if not self._stopped and self._stopping is None and os.getpid() == self._pid:
            if self._receiver is not None:
                self._receiver.hand_over(quiet=len(self._arrived) == len(self._sent))
            self._stopping = threading.Thread(target=self._stop_gently, name="lightning_data stop", daemon=True)
            self._stopping.start()

    def stop(self) -> None:
        """Waits until the workers have ended."""
        if os.getpid() != self._pid:  # a fork has inherited this object
            return
        if self._stopping is None:
            self._stop()
        elif self._stopping is not threading.current_thread():
            self._stopping.join()

    def __del__(self, exiting: Any = sys.is_finalizing) -> None:
        if not exiting():  # by then multiprocessing has ended the workers
            self.stop()

    def _stop_gently(self) -> None:
        """Lowers the workers' priority first, since freeing a large process would hold up those that start now."""
        for process in self.processes if sys.platform == "linux" else ():
            with suppress(AttributeError, psutil.Error, OSError):  # it is a thread, or has ended
                for thread in psutil.Process(process.pid).threads() if process.is_alive() else ():
                    os.setpriority(os.PRIO_PROCESS, thread.id, os.getpriority(os.PRIO_PROCESS, 0) + _NICER)
        self._stop()

    def _stop(self) -> None:
        if self._stopped:
            return
        self._stopped = True
        patience = 0 if self.failed or self._dead() else _PATIENCE  # the others may wait for a dead one's lock
        if self._pinning is not None:
            self._pinning.done.set()
            if self._pinning is not threading.current_thread():
                self._pinning.join(patience)
        for worker in self._workers:
            worker.status.stopping = True
        for worker in self._workers:
            (self._shared or worker.queues.own).put(None)
        for process in self.processes:
            process.join(patience)
            with suppress(AttributeError):  # it is a thread
                process.kill()
                process.join()
        for requests in filter(None, [self._shared, *(worker.queues.own for worker in self._workers)]):
            requests.close()
        self._stacks.close()
        if self._receiver is not None and not self.failed and not (self._pinning and self._pinning.is_alive()):
            self._receiver.hand_over(quiet=True)
