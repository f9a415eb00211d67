"""Describes and counts the deaths of workers."""

import signal
from collections import Counter

from lightning_data.workers.config import FetchRequest, WorkerConfig
from lightning_data.workers.errors import name_samples

_TRIES = 3


class WorkerDiedError(RuntimeError):
    """Says that workers were lost, and what the first of them was loading."""

    cure = (
        "After SIGKILL, look for a lack of memory. To see a crash in this process, load these samples with"
        " `num_workers=0`."
    )

    def __init__(self, what: str, workers: int, request: FetchRequest | None, sample: int, stuck: str = "") -> None:
        super().__init__(what or "a batch could not be read from its worker (try `DataOptions(fast_paths=False)`)")
        self.workers = workers  # how many
        self.request, self.sample = request, sample  # see `WorkerStatus`
        self.where = ""  # in words, if no request is to blame
        self.stuck = stuck  # what a message adds after a time-out, to show where the worker was

    def place(self) -> str:
        if (request := self.request) is None:
            return self.where
        ahead = "" if request.following is None else f", or on threads {name_samples(request.following)}"
        return f" while loading batch {request.number} ({name_samples(request.indices)}{ahead})"


class WorkerTimeoutError(WorkerDiedError):
    cure = "Look for stalled storage or a lock in the dataset, or raise the loader's `timeout`."


def describe_exit(worker: int, code: int | None) -> str:
    if code is not None and -code in signal.valid_signals():
        return f"worker {worker} was killed by {signal.Signals(-code).name}"
    return f"worker {worker} exited with code {code}"


class DeathCount:
    """Counts the deaths of one pass by their place, and ends the run at the third in one place."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config, self._counts = config, Counter[str]()

    def add(self, death: WorkerDiedError) -> str:
        """Returns the warning to give, or raises."""
        self._counts[death.place()] += 1
        finding = f"In {self._config.name}, {death}{death.place()}"
        if self._counts[death.place()] >= _TRIES:
            advice = "" if death.request is None else self._config.bad_samples_advice
            message = f"{finding}, {_TRIES} times in a row. {death.cure} {advice}".rstrip()
            raise RuntimeError(message + death.stuck) from death
        self._config.stats.replaced += max(death.workers, 1)
        return f"{finding}. New workers are fetching the lost batches again.{death.stuck}"

    def forget(self, place: str) -> None:
        self._counts.pop(place, None)
