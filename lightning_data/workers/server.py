"""The contract between an iterator and whatever loads its batches: requests go in, and results come out in order.

`InlineServer` and `PoolServer` load. Each other feature is a `ServerWrapper` around one of them.
"""

import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader

from lightning_data.report.stats import Load
from lightning_data.report.stopwatch import Stopwatch
from lightning_data.workers.config import FetchRequest, LoaderPass, PassSettings, WorkerConfig
from lightning_data.workers.fetchers import Fetcher
from lightning_data.workers.pinning import can_pin
from lightning_data.workers.processes.deaths import DeathCount, WorkerDiedError
from lightning_data.workers.torch_names import pin_memory

MakeFetcher = Callable[[Sequence[Any], PassSettings], Fetcher]  # given a pass's listeners and settings
RequestsOf = Callable[[LoaderPass], Iterator[FetchRequest]]


def with_settings(requests: Iterator[FetchRequest], settings: PassSettings) -> Iterator[FetchRequest]:
    """Puts a pass's settings on its first request, by which servers and fetchers know that a pass begins."""
    return chain((first._replace(settings=settings) for first in islice(requests, 1)), requests)


class Server(ABC):
    pending: deque[FetchRequest]  # the requests that it has read, and not yet answered

    @abstractmethod
    def begin(self, loader_pass: LoaderPass, requests: Iterator[FetchRequest]) -> None:
        """Begins a pass, and drops what is left of the one before."""

    @abstractmethod
    def take(self) -> tuple[FetchRequest, Any]:
        """Returns the next request with its result, or raises ``StopIteration``.

        After a `WorkerDiedError`, the next call gives the pending requests to new workers.
        """

    def leave_pass(self) -> None:  # noqa: B027
        """Takes note that no more of this pass will be taken, while the workers stay."""

    @abstractmethod
    def stop(self) -> None:
        """Ends the pass, and any workers and threads. Another pass may begin later."""

    def processes(self) -> list[Any]:
        return []

    def where_stuck(self) -> str:
        """Returns what a message can say of where the worker is that has the next batch."""
        return ""


class ServerWrapper(Server):
    """Passes every call on. A subclass overrides those that it has a part in."""

    def __init__(self, inner: Server) -> None:
        self.inner, self.pending = inner, inner.pending

    def begin(self, loader_pass: LoaderPass, requests: Iterator[FetchRequest]) -> None:
        self.inner.begin(loader_pass, requests)

    def take(self) -> tuple[FetchRequest, Any]:
        return self.inner.take()

    def leave_pass(self) -> None:
        self.inner.leave_pass()

    def stop(self) -> None:
        self.inner.stop()

    def processes(self) -> list[Any]:
        return self.inner.processes()

    def where_stuck(self) -> str:
        return self.inner.where_stuck()


class InlineServer(Server):
    """Loads each batch in the rank itself, when it is asked for."""

    def __init__(
        self,
        loader: DataLoader[Any],
        make_fetcher: MakeFetcher,
        config: WorkerConfig,
        on_load: Callable[[Load], None] | None = None,
    ) -> None:
        self.pending = deque()
        self._stats, self._on_load = config.stats, on_load
        self._stopwatch = Stopwatch(all_threads=config.options.threads > 0)  # the rank has other threads that spin
        self._loader, self._make_fetcher = loader, make_fetcher
        self._requests: Iterator[FetchRequest] = iter(())
        self._fetcher: Fetcher | None = None

    def begin(self, loader_pass: LoaderPass, requests: Iterator[FetchRequest]) -> None:
        self.stop()
        self._requests, self._fetcher = requests, self._make_fetcher(loader_pass.listeners, loader_pass.settings)
        self._pins = self._loader.pin_memory and can_pin()

    def take(self) -> tuple[FetchRequest, Any]:
        if self._fetcher is None:
            raise StopIteration
        self.pending.append(request := next(self._requests))
        if timed := self._stopwatch.is_due():
            self._stopwatch.start()
        try:
            result = self._fetcher.fetch(request)
        finally:
            self.pending.clear()
        if timed:
            self._stats.add_load(load := self._stopwatch.stop())
            if self._on_load is not None:
                self._on_load(load)
        return request, pin_memory(result) if self._pins else result

    def stop(self) -> None:
        if self._fetcher is not None:
            self._fetcher.close()
        self._fetcher = None


class ReplaceDeadWorkers(ServerWrapper):
    """Warns of a worker's death and tries again, until workers have died three times in one place."""

    def __init__(self, inner: Server, config: WorkerConfig) -> None:
        super().__init__(inner)
        self._config = config

    def begin(self, loader_pass: LoaderPass, requests: Iterator[FetchRequest]) -> None:
        self._deaths = DeathCount(self._config)
        try:
            self.inner.begin(loader_pass, requests)
        except WorkerDiedError as death:
            death.request = None  # it belongs to the pass before
            warnings.warn(self._deaths.add(death), stacklevel=1)

    def take(self) -> tuple[FetchRequest, Any]:
        while True:
            try:
                answer = self.inner.take()
            except WorkerDiedError as death:
                warnings.warn(self._deaths.add(death), stacklevel=1)
            else:
                self._deaths.forget("")  # idle workers did not die in a row
                return answer
