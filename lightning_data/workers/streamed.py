"""The iterator over a stream."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

from lightning_data.objects.fingerprint import fingerprint
from lightning_data.workers.config import Delivery, FetchRequest, LoaderPass, StreamState, WorkerState
from lightning_data.workers.fetchers import ENDED, PASSED, Dropped, StreamFetcher
from lightning_data.workers.lifetime import Lifetime
from lightning_data.workers.loader_iter import RankLoaderIter
from lightning_data.workers.mix_passes import MixCounts
from lightning_data.workers.pool_server import PoolServer
from lightning_data.workers.processes.deaths import WorkerDiedError, WorkerTimeoutError
from lightning_data.workers.server import (
    InlineServer,
    ReplaceDeadWorkers,
    RequestsOf,
    Server,
    ServerWrapper,
    with_settings,
)


class StreamLoaderIter(RankLoaderIter):
    def _assemble(self) -> tuple[Server, RequestsOf]:
        loader, config = self._loader, self._config
        make_fetcher = partial(
            StreamFetcher,
            config.name,
            loader.dataset,
            loader.collate_fn,
            batch_size=loader.batch_size,
            drop_last=loader.drop_last,
            persistent=self.lifetime is Lifetime.PERSISTENT,
        )
        if not loader.num_workers:
            return ReadStream(InlineServer(loader, make_fetcher, config), config.name, 0), stream_requests
        server = ReadStream(PoolServer(loader, make_fetcher, config, self.lifetime), config.name, loader.num_workers)
        return ReplaceDeadWorkers(server, config), stream_requests


def stream_requests(loader_pass: LoaderPass) -> Iterator[FetchRequest]:
    return with_settings((FetchRequest(None, 0, number) for number in count()), loader_pass.settings)


class ReadStream(ServerWrapper):
    """Asks the workers in turn and passes over those that have ended, which gives the order of torch's iterator.

    Its results are `Delivery`s. After a worker's death it reads the stream again, up to where it was.
    """

    def __init__(self, inner: Server, name: str, workers: int) -> None:
        super().__init__(inner)
        self._name, self._workers = name, workers
        self._first: int | None = None  # a fingerprint of the pass's first batch

    def begin(self, loader_pass: LoaderPass, requests: Iterator[FetchRequest]) -> None:
        self._loader_pass, self._delivered = loader_pass, 0
        self._read_from_start(requests)

    def _read_from_start(self, requests: Iterator[FetchRequest]) -> None:
        readers, start = self._workers or 1, self._loader_pass.settings.start
        self._states = list(start.workers) if start else [WorkerState()] * readers
        self._mixes: list[MixCounts | None] = [None] * readers
        self._reading = set(range(readers))
        self._behind = self._delivered  # batches that must be read again
        self.inner.begin(self._loader_pass, requests)

    def take(self) -> tuple[FetchRequest, Any]:
        try:
            self._catch_up()
            request, delivery = self._read()
        except WorkerDiedError as death:
            death.request, death.where = None, f" before batch {self._delivered} of the stream"
            if isinstance(death, WorkerTimeoutError):  # as in torch, since reading it all again would only take longer
                raise RuntimeError(f"In {self._name}, {death}{death.where}. {death.cure}{death.stuck}") from death
            self._read_from_start(stream_requests(self._loader_pass))
            raise
        if self._workers and not self._delivered:
            self._first = fingerprint(delivery.batch, sampled=True)
        self._delivered += 1
        return request, delivery

    def _catch_up(self) -> None:
        while self._behind:
            _, delivery = self._read()
            if self._behind == self._delivered and fingerprint(delivery.batch, sampled=True) != self._first:
                raise RuntimeError(
                    f"A worker of {self._name} died, and the stream gives other data when it is read again, so"
                    " the lost batches cannot be found. Resume from a checkpoint."
                )
            self._behind -= 1

    def _read(self) -> tuple[FetchRequest, Delivery]:
        while self._reading:
            request, (samples, batch, saved, sources, mixes) = self.inner.take()
            worker = request.number % len(self._states)
            if samples != PASSED and worker in self._reading:
                self._mixes[worker] = mixes
            if samples == ENDED:
                self._reading.discard(worker)
            elif samples != PASSED:
                state = self._states[worker]
                self._states[worker] = WorkerState(saved) if saved else WorkerState(state.saved, state.behind + 1)
                if not isinstance(batch, Dropped):
                    after = StreamState(tuple(self._states), (worker + 1) % len(self._states))
                    return request, Delivery(batch, samples, after, sources, tuple(self._mixes))
                if not self._behind:
                    self._loader_pass.results.dropped += samples
        raise StopIteration
