"""A pool of worker processes that answers requests in the order in which they were sent."""

import os
import queue
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.sharedctypes import RawValue
from typing import Any, NoReturn

import psutil

from lightning_data.objects.notes import add_note
from lightning_data.ranks.polling import poll
from lightning_data.workers.config import FetchRequest, PassSettings
from lightning_data.workers.pinning import PinningThread
from lightning_data.workers.processes.deaths import WorkerDiedError, WorkerTimeoutError, describe_exit
from lightning_data.workers.processes.starting import new_queue, start_processes
from lightning_data.workers.processes.worker import DROP_SLABS, IDLE, Worker, WorkerJob, WorkerStatus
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
    in_turn: bool = True  # otherwise a request goes to the worker that has the fewest
    most_workers: int = 0  # to which the pool may grow


class Pool:
    """Runs a job in workers. If one dies or times out, the pool ends them all, is ``failed``, and raises."""

    def __init__(self, job: WorkerJob, settings: PoolSettings, receiver: Receiver | None = None) -> None:
        self._pid, self._stopped, self.failed = os.getpid(), False, False
        self._stopping: threading.Thread | None = None
        self._pinning: PinningThread | None = None
        self._job, self._settings, self._receiver = job, settings, receiver
        self._workers: list[Worker] = []
        self.processes: list[Any] = []
        self._sent: dict[int, tuple[FetchRequest, int]] = {}  # by ticket, with its worker, until it is received
        self._arrived: dict[int, Any] = {}  # by ticket
        self._tickets = self._turn = 0
        self._pass: PassSettings | None = None
        self._told: set[int] = set()  # the workers that have had the settings of this pass
        unread = max(settings.workers, settings.most_workers) * (settings.prefetch + 2)
        self._answers = new_queue(settings.context, settings.fast_paths, unread)
        self.grow(settings.workers)
        if settings.pin_memory:
            self._pinning = PinningThread(self._answers)

    def grow(self, count: int) -> None:
        """Starts ``count`` more workers. The earlier ones keep the ``num_workers`` of their ``get_worker_info``."""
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

    def _new_worker(self, number: int, total: int) -> Worker:
        settings, route = self._settings, None
        requests = new_queue(settings.context, settings.fast_paths, settings.prefetch + 2)
        requests.cancel_join_thread()  # or the rank would wait at its exit for a dead worker to read
        if self._receiver is not None:
            route = Route(self._receiver.name, number, self._receiver.connect(number), settings.fast_paths)
        status = RawValue(WorkerStatus, IDLE, IDLE)
        return Worker(self._job, number, total, settings.seed, requests, self._answers, status, route)

    @property
    def has_room(self) -> bool:
        return len(self._sent) < self._settings.prefetch * len(self._workers)

    def begin_pass(self, settings: PassSettings, turn: int = 0) -> None:
        """Gives each worker ``settings`` with its next request. ``turn`` counts the pass's earlier requests."""
        self._pass, self._turn, self._told = settings, turn, set()

    def send(self, request: FetchRequest) -> None:
        """Hands a request to a worker without waiting. One that has settings begins a pass."""
        if request.settings is not None:
            self.begin_pass(request.settings)
        worker = self._turn % len(self._workers) if self._settings.in_turn else self._least_busy()
        ticket, self._tickets, self._turn = self._tickets, self._tickets + 1, self._turn + 1
        self._sent[ticket] = request, worker
        if worker not in self._told:
            self._told.add(worker)
            request = request._replace(settings=self._pass)
        self._workers[worker].requests.put((ticket, request))

    def _least_busy(self) -> int:
        self.has_all()
        busy = [worker for ticket, (_, worker) in self._sent.items() if ticket not in self._arrived]
        return min(range(len(self._workers)), key=busy.count)

    def receive(self) -> Any:
        """Waits for the result of the oldest request."""
        ticket = next(iter(self._sent))
        while ticket not in self._arrived:
            self._wait_for_any(awaited=self._sent[ticket][1])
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

    def _wait_for_any(self, awaited: int) -> None:
        timeout, status = self._settings.timeout, self._workers[awaited].status
        since, progress = time.monotonic(), status.progress
        while not self._take_in(min(timeout or _LOOK_EVERY, _LOOK_EVERY)):
            if self._dead():
                self._fail_for_deaths()
            if status.progress != progress:
                since, progress = time.monotonic(), status.progress
            elif timeout and time.monotonic() - since >= timeout:
                self._fail(WorkerTimeoutError, f"worker {awaited} timed out after {timeout} seconds", [awaited])

    def _take_in(self, timeout: float) -> bool:
        try:
            ticket, result = (self._pinning or self._answers).get(timeout=timeout)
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
        return True

    def _dead(self) -> dict[int, int | None]:
        return {n: getattr(each, "exitcode", None) for n, each in enumerate(self.processes) if not each.is_alive()}

    def _fail_for_deaths(self) -> NoReturn:
        dead = self._dead()
        dead = {worker: code for worker, code in dead.items() if code} or dead  # others end with a killed launcher
        self._fail(WorkerDiedError, ", ".join(describe_exit(*each) for each in dead.items()), list(dead))

    def _fail(self, kind: type[WorkerDiedError], what: str, workers: list[int]) -> NoReturn:
        statuses = [self._workers[worker].status for worker in workers]
        loading = [(status.ticket, status.sample) for status in statuses if status.ticket in self._sent]
        ticket, sample = min(loading, default=(IDLE, IDLE))
        self.failed = True
        self._stop()
        raise kind(what, len(workers), self._sent[ticket][0] if loading else None, sample)

    def rest(self) -> None:
        """Has workers that stay after a pass give up their slabs, if the rank has no room for them."""
        if self._receiver is not None and not self._sent and not self._receiver.rest():
            for worker in self._workers:
                worker.requests.put(DROP_SLABS)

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
            worker.requests.put(None)
        for process in self.processes:
            process.join(patience)
            with suppress(AttributeError):  # it is a thread
                process.kill()
                process.join()
        for worker in self._workers:
            worker.requests.close()
        if self._receiver is not None and not self.failed and not (self._pinning and self._pinning.is_alive()):
            self._receiver.hand_over(quiet=True)
