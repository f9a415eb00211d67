"""The iterator over a stream. After a worker's death it reads the stream again, up to where it was."""

from collections.abc import Iterator
from itertools import count

from lightning_data.objects.fingerprint import fingerprint
from lightning_data.workers.config import Delivery, FetchRequest, StreamState, WorkerState
from lightning_data.workers.fetchers import ENDED, PASSED, Dropped, Fetcher, FetcherParts, StreamFetcher
from lightning_data.workers.loader_iter import RankLoaderIter
from lightning_data.workers.processes.open_files import Offsets
from lightning_data.workers.processes.pool import WorkerDiedError, WorkerTimeoutError


class StreamLoaderIter(RankLoaderIter):
    """Asks the workers in turn and passes over those that have ended, which gives the order of torch's iterator."""

    _first: int | None = None
    _behind = 0  # batches that new workers must read again

    def _new_requests(self) -> Iterator[FetchRequest]:
        readers, start = self._parts.num_workers or 1, self._pass.settings.start
        self._states = list(start.workers) if start else [WorkerState()] * readers
        self._reading, self._behind = set(range(readers)), self._num_yielded
        return (FetchRequest(None, 0, number) for number in count())

    def _new_fetcher(self, parts: FetcherParts) -> Fetcher:
        size, drops = self._parts.batch_size, self._parts.drop_last
        return StreamFetcher(*parts, batch_size=size, drop_last=drops, persistent=self._persistent)

    def _inherited_files(self) -> Offsets:
        """Workers may split a stream by sharing an offset. Under `shard`, each must read all of it."""
        return super()._inherited_files() if self._config.wrap_init else []

    def _read(self) -> Delivery:
        while self._reading:
            request, (samples, batch, saved, sources) = self._answer()
            worker = request.number % len(self._states)
            if samples == ENDED:
                self._reading.discard(worker)
            elif samples != PASSED:
                state = self._states[worker]
                self._states[worker] = WorkerState(saved) if saved else WorkerState(state.saved, state.behind + 1)
                if not isinstance(batch, Dropped):
                    after = StreamState(tuple(self._states), (worker + 1) % len(self._states))
                    return Delivery(batch, samples, after, sources)
                self._pass.results.dropped += samples * (not self._behind)
        if not self._outlives_passes and self._parts.num_workers:
            self._inner.stop_soon()
        raise StopIteration

    def _take(self) -> Delivery:
        while self._behind:
            batch = self._read().batch
            if self._behind == self._num_yielded and fingerprint(batch, sampled=True) != self._first:
                raise RuntimeError(
                    f"A worker of {self._config.name} died, and the stream gives other data when it is read again, so"
                    " the lost batches cannot be found. Resume from a checkpoint."
                )
            self._behind -= 1
        delivery = self._read()
        if not self._num_yielded and self._parts.num_workers:
            self._first = fingerprint(delivery.batch, sampled=True)
        return delivery

    def _recover(self, death: WorkerDiedError) -> tuple[int, str]:
        where = f" before batch {self._num_yielded} of the stream"
        if isinstance(death, WorkerTimeoutError):  # as in torch: reading it all again would only take longer
            raise RuntimeError(f"In {self._config.name}, {death}{where}. {death.cure}") from death
        self._begin_requests()
        return self._num_yielded, where
