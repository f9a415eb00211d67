"""The iterator over a stream. After a worker's death it reads the stream again, up to where it was."""

import ctypes
import multiprocessing
from typing import Any

from lightning_data.objects.fingerprint import fingerprint
from lightning_data.workers.batches import Batches
from lightning_data.workers.errors import Failure
from lightning_data.workers.jobs import Dropped, StreamJob
from lightning_data.workers.pool import WorkerDiedError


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
