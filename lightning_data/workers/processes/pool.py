"""torch's worker processes, watched by us so that a death can be survived."""

import os
import queue
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import cycle
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import signal_handling  # holds the list of workers whose death raises in the rank
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter  # the worker pool has no public name

from lightning_data.workers.processes.sigterm import killed_when_terminated
from lightning_data.workers.processes.starting import drawing_on_cpu
from lightning_data.workers.transport.messages import Lost

_NICER = 10
_LOOK_EVERY = 0.1  # seconds; torch looks every five

# Ranks can be threads, and two forks at once are unsafe: filelock, which torch imports, refuses the second.
_starting = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_starting._at_fork_reinit)  # type: ignore[attr-defined]


class WorkerDiedError(RuntimeError):
    cure = (
        "After SIGKILL, look for a lack of memory. To see a crash in this process, load these samples with"
        " `num_workers=0`."
    )

    def __init__(self, exit_codes: dict[int, int | None]) -> None:
        self.workers = list(exit_codes)
        ends = [f"worker {worker} {_ending(code)}" for worker, code in exit_codes.items()]
        super().__init__(
            ", ".join(ends) or "a batch could not be read from its worker (try `DataOptions(fast_paths=False)`)"
        )


class WorkerTimeoutError(WorkerDiedError):
    cure = "Look for stalled storage or a lock in the dataset, or raise the loader's `timeout`."

    def __init__(self, worker: int, timeout: float) -> None:
        RuntimeError.__init__(self, f"worker {worker} timed out after {timeout} seconds")
        self.workers = [worker]


def _ending(code: int | None) -> str:
    if code is not None and -code in signal.valid_signals():
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with code {code}"


class Pool(_MultiProcessingDataLoaderIter):
    """It hands out no request before `begin`."""

    def __init__(self, loader: DataLoader[Any], progress: "weakref.WeakMethod[Callable[[], object]]") -> None:
        self._shutdown = True  # for `__del__`, should torch fail before it has workers to stop
        self._pid, self._stopping = os.getpid(), list[threading.Thread]()
        self._progress = progress  # of its owner, which a cycle would keep alive with the workers
        self.abandoned = False  # its pinning thread may still read a message
        with _starting, drawing_on_cpu(), killed_when_terminated():
            super().__init__(loader)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        signal_handling._remove_worker_pids(id(self))  # or torch's SIGCHLD handler raises in the user's step
        self._worker_pids_set, self._workers_status = False, [True] * self._num_workers

    def begin(self, loader: DataLoader[Any], first: bool) -> None:
        """How torch itself starts a pass. On living workers it waits for what they were asked before."""
        super()._reset(loader, first)

    def go_on(self, requests: Iterator[Any]) -> None:
        """With other requests after those that are out."""
        self._sampler_iter = requests
        for _ in range((self._prefetch_factor or 2) * self._num_workers - len(self._task_info)):
            self._try_put_index()

    def next_goes_to_first_worker(self) -> None:
        self._worker_queue_idx_cycle = cycle(range(self._num_workers))

    def has_all(self) -> bool:
        """Takes in the answers that have arrived, and returns whether those are all."""
        with suppress(queue.Empty):
            while self._tasks_outstanding:
                number, answer = self._data_queue.get(timeout=0)
                self._task_info[number] += (answer,)
                self._tasks_outstanding -= 1
                if isinstance(answer, Lost):
                    raise WorkerDiedError(self._dead())
        return not self._tasks_outstanding

    def __next__(self) -> Any:
        """Without torch's profiler label, which is dear beside a small batch, unless a profiler will see it."""
        return super().__next__() if torch.autograd._profiler_enabled() else self._next_data()

    def _dead(self) -> dict[int, Any]:
        return {
            number: getattr(worker, "exitcode", None)
            for number, worker in enumerate(self._workers)
            if (self._workers_status[number] or self._persistent_workers) and not worker.is_alive()
        }

    def _try_get_data(self, timeout: float = _LOOK_EVERY) -> Any:
        deadline, progress = time.monotonic() + timeout, None  # the loader's own, if it has one
        while not (result := self._look(min(timeout, _LOOK_EVERY)))[0]:
            if self._timeout and (look := self._progress()) is not None and progress != (progress := look()):
                deadline = time.monotonic() + timeout
            elif time.monotonic() >= deadline:
                break
        if not result[0] and self._timeout:
            raise WorkerTimeoutError(self._task_info.get(self._rcvd_idx, (0,))[0], self._timeout)
        return result

    def _look(self, timeout: float) -> Any:
        try:
            success, data = super()._try_get_data(timeout)
        except RuntimeError as error:
            ended = {n: getattr(w, "exitcode", None) for n, w in enumerate(self._workers) if not w.is_alive()}
            if not ended:
                raise
            raise WorkerDiedError({n: code for n, code in ended.items() if code} or ended) from error
        if success and isinstance(data[1], Lost):
            for worker in self._workers:
                worker.join(_LOOK_EVERY)
            raise WorkerDiedError(self._dead())
        return success, data

    def stop_soon(self) -> None:
        if not (self._shutdown or self._stopping):
            self._stopping.append(threading.Thread(target=self._stop_gently, name="lightning_data stop", daemon=True))
            self._stopping[0].start()

    def stop(self) -> None:
        if os.getpid() != self._pid:  # a fork has inherited this object
            return
        if not self._stopping:
            self._stop()
        elif self._stopping[0] is not threading.current_thread():
            self._stopping[0].join()

    _shutdown_workers = stop

    def _stop_gently(self) -> None:
        """Freeing a large process takes as long as forking one, and must not hold up the workers that start now."""
        for worker in self._workers if sys.platform == "linux" else ():
            with suppress(AttributeError, psutil.Error, OSError):  # it is a thread, or has ended
                for thread in psutil.Process(worker.pid).threads() if worker.is_alive() else ():
                    os.setpriority(os.PRIO_PROCESS, thread.id, os.getpriority(os.PRIO_PROCESS, 0) + _NICER)
        self._stop()

    def _stop(self) -> None:
        if not self._shutdown and hasattr(self, "_workers_status"):
            if self._dead():
                self.abandon()
            super()._shutdown_workers()

    def abandon(self) -> None:
        """Ends the workers without the locks that a dead one may hold."""
        self._shutdown = self.abandoned = True
        for worker in self._workers:
            with suppress(AttributeError):  # a worker that is a thread
                worker.kill()
                worker.join()
        if hasattr(self, "_pin_memory_thread"):
            self._pin_memory_thread_done_event.set()  # it leaves by itself at its next look
        for requests in self._index_queues:
            requests.cancel_join_thread()
            requests.close()


def stop_workers(iterator: Iterator[Any] | None) -> None:
    if stop := getattr(iterator, "_shutdown_workers", None):  # dropping the iterator waits for the garbage collector
        stop()


def started_here(iterator: Any) -> bool:
    """Whether an iterator's workers are this process's, rather than those of a process that it was forked from."""
    # multiprocessing tells a process's parent only by this attribute.
    return all(getattr(worker, "_parent_pid", None) == os.getpid() for worker in getattr(iterator, "_workers", ()))
