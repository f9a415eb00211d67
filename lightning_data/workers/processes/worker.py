"""What torch's iterator gets in place of the dataset. ``get_worker_info().dataset`` stays the user's own."""

import gc
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import get_worker_info

from lightning_data.objects.pickling import UnpicklableError
from lightning_data.workers.config import FetchRequest
from lightning_data.workers.errors import Failure
from lightning_data.workers.fetchers import Fetcher, SampleFetcher
from lightning_data.workers.processes.forking import end_with_parent
from lightning_data.workers.processes.open_files import Offsets, reopen
from lightning_data.workers.processes.renewal import Renewal
from lightning_data.workers.processes.shipping import Shipper, arrive
from lightning_data.workers.processes.sigterm import outlive_sigterm
from lightning_data.workers.transport.messages import Sender

IDLE = -1


def identity(batch: Any) -> Any:
    return batch


@dataclass(eq=False)
class Worker:
    """Runs a fetcher in a worker process, and sends what it makes or raises."""

    fetcher: Fetcher
    worker_init_fn: Callable[[int], None] | None
    files: Offsets = field(default_factory=list)
    receiver: str | None = None  # where batches go, if not by torch's transport
    channels: list[socket.socket] = field(default_factory=list)  # to it, one for each worker
    fast: bool = True
    renews: bool = False  # it outlives passes, though the user asked for new workers in each
    fetching: Any = None  # the request that each worker is on, in shared memory
    pid: int = field(default_factory=os.getpid)
    _pack: Callable[[Any], Any] = identity
    _renewal: Renewal | None = None

    def start(self, worker: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self.fetcher.dataset)  # the info is read-only
        if os.getpid() != self.pid:
            self._start_process(worker)
        if self.renews and self.fetcher.worker is not None:
            self._renewal = Renewal(self.fetcher, self.worker_init_fn, worker)
        elif self.worker_init_fn is not None:
            self.worker_init_fn(worker)

    def _start_process(self, worker: int) -> None:
        gc.freeze()  # freeing a CUDA tensor or event that a fork has inherited would abort the process
        self.fetcher.worker = worker
        reopen(self.files)
        end_with_parent()
        outlive_sigterm()
        if self.receiver is not None:
            sender = Sender(self.receiver, worker, self.channels.pop(worker), self.fast)
            self._pack, self.fetcher.collating = sender.pack, sender.collate
            self.close_channels()

    def close_channels(self) -> None:
        while self.channels:
            self.channels.pop().close()

    def __getitem__(self, request: FetchRequest) -> Any:
        worker = self.fetcher.worker
        if worker is None:
            return self.fetcher[request]
        self.fetching[worker] = request.number
        try:
            if self._renewal is not None:
                self._renewal.before_fetch(request.settings)
            result = self._pack(self.fetcher[request])
        except Exception as error:
            result = self._pack(Failure(error, worker))
        self.fetching[worker] = IDLE
        return result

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


class SampleWorker(Worker):
    """The same for an iterator that is not torch's, to which it looks like the dataset."""

    fetcher: SampleFetcher

    def __getitems__(self, indices: Any) -> Any:
        return self.fetcher.samples(indices)

    def __getitem__(self, index: Any) -> Any:
        return self.fetcher.dataset[index]

    def __len__(self) -> int:
        return len(self.fetcher.dataset)

    def __getattr__(self, name: str) -> Any:
        if name == "fetcher" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.fetcher.dataset, name)

    def collate(self, samples: Any) -> Any:
        return self.fetcher.collate_fn(samples)


class StatefulSampleWorker(SampleWorker):
    """From Python 3.12 on, torchdata does not see these through ``__getattr__``."""

    def state_dict(self) -> Any:
        return self.fetcher.dataset.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.fetcher.dataset.load_state_dict(state)


def _rebuild(data: bytes, environment: dict[str, str]) -> Worker:
    kind, attributes = arrive(data, environment)
    worker: Worker = kind.__new__(kind)
    worker.__dict__.update(attributes)
    return worker
