"""torch's worker processes, watched by us so that a death can be survived."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import signal_handling  # holds the list of workers whose death raises in the rank
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter  # the worker pool has no public name

from lightning_data.workers.transport import Lost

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
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._shutdown = True  # for `__del__`, should torch fail before it has workers to stop
        with _starting:
            super().__init__(loader)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        if self._worker_pids_set:  # or torch's SIGCHLD handler raises in the middle of the user's step
            signal_handling._remove_worker_pids(id(self))
            self._worker_pids_set = False
        super()._reset(loader, first_iter)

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
        deadline = time.monotonic() + timeout  # the loader's own, if it has one
        while not (result := self._look(min(timeout, _LOOK_EVERY)))[0] and time.monotonic() < deadline:
            pass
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

    def _shutdown_workers(self) -> None:
        if not self._shutdown and hasattr(self, "_workers_status"):
            if self._dead():
                self.abandon()
            super()._shutdown_workers()

    def abandon(self) -> None:
        """Ends the workers without the locks that a dead one may hold."""
        self._shutdown = True
        for worker in self._workers:
            with suppress(AttributeError):  # a worker that is a thread
                worker.kill()
                worker.join()
        if hasattr(self, "_pin_memory_thread"):
            self._pin_memory_thread_done_event.set()  # it leaves by itself at its next look
        for queue in self._index_queues:
            queue.cancel_join_thread()
            queue.close()


def stop_workers(iterator: Iterator[Any] | None) -> None:
    if stop := getattr(iterator, "_shutdown_workers", None):  # dropping the iterator waits for the garbage collector
        stop()


def started_here(iterator: Any) -> bool:
    """Whether an iterator's workers are this process's, rather than those of a process that it was forked from."""
    # multiprocessing tells a process's parent only by this attribute.
    return all(getattr(worker, "_parent_pid", None) == os.getpid() for worker in getattr(iterator, "_workers", ()))
