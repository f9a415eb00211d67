"""Serves a loader's passes with the number of workers that its `Tuner` asks for, which may be none."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import count, islice
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader

from lightning_data.report.stats import SLOW_BATCH, Limit
from lightning_data.workers.auto.connections import connection_is_open, noting_connections
from lightning_data.workers.auto.resources import MemoryGauge
from lightning_data.workers.auto.tuner import MOST_AHEAD, Room
from lightning_data.workers.config import FetchRequest, LoaderPass, WorkerConfig
from lightning_data.workers.errors import Failure
from lightning_data.workers.lifetime import Lifetime
from lightning_data.workers.pool_server import PoolServer
from lightning_data.workers.processes.pool import Pool, PoolSettings
from lightning_data.workers.server import InlineServer, MakeFetcher


class TunedServer(PoolServer):
    """Adds workers to its pool at once. To have fewer, it lets the pool finish its requests and starts another.

    The pool has been sent the first of the pending requests, and the others are only read ahead.
    """

    def __init__(
        self, loader: DataLoader[Any], make_fetcher: MakeFetcher, config: WorkerConfig, lifetime: Lifetime
    ) -> None:
        super().__init__(loader, make_fetcher, config, lifetime)
        assert config.tuning is not None
        self._tuning, self._tuner = config.tuning, config.tuning.tuner
        self._gauge = MemoryGauge(config.tuning.local_ranks)
        self._inline, self._loads_inline = InlineServer(loader, make_fetcher, config, self._tuner.loaded), False
        self._may_connect = True  # False after a load so quick that the look would cost too much
        self._prefetch, self._batch_bytes = loader.prefetch_factor or 2, 0
        self._loader_pass, self._requests = LoaderPass(), iter(())
        self._ran_out = False  # all requests are pending
        self._stepping_since: float | None = None

    def begin(self, loader_pass: LoaderPass, requests: Iterator[FetchRequest]) -> None:
        self.pending.clear()
        self._stop_inline()
        if self._lifetime is Lifetime.ONE_PASS:
            self._stop_pool()
        self._tuner.begin_pass(new_workers=self._pool is None)
        self._follow(loader_pass, requests)
        if self._pool is not None and not self._pool.failed:
            self._pool.discard()
            self._pool.wake()
        self._supply()

    def go_on(self, loader_pass: LoaderPass, requests: Iterator[FetchRequest]) -> None:
        self._follow(loader_pass, requests)
        self._supply()

    def _follow(self, loader_pass: LoaderPass, requests: Iterator[FetchRequest]) -> None:
        if loader_pass is not self._loader_pass:  # after a death it is the same
            self._taken = 0
        self._loader_pass, self._requests, self._ran_out, self._stepping_since = loader_pass, requests, False, None
        self._crowding.forget()
        self._report()

    def take(self) -> tuple[FetchRequest, Any]:
        asked = perf_counter()
        self._crowding.step_ended()
        if self._pool is not None and self._pool.failed:
            self._stop_pool()
        if self._pool is None or not self.pending:
            self._supply(at_least=1)
        if not self.pending:
            raise StopIteration
        if self._pool is None:
            request, result = self._load_inline()
        else:
            result = self._receive(self._pool)
            request = self.pending.popleft()
        self._taken += 1
        since = self._stepping_since
        if since is not None and self._tuner.stepped(perf_counter() - asked, asked - since, self._room):
            self._report()
        self._supply()
        if isinstance(result, Failure):
            result.reraise()
        if self._pool is not None:
            if not self.pending and self._lifetime is not Lifetime.ONE_PASS:
                self._pool.rest()
            self._crowding.step_begins()
        self._stepping_since = perf_counter()
        return request, result

    def _receive(self, pool: Pool) -> Any:
        ends_early = self._ran_out and self._lifetime is Lifetime.ONE_PASS and self._config.options.fast_paths
        if ends_early and pool.unreceived == len(self.pending) and pool.has_all():
            pool.stop_soon()  # so that the workers end while the last steps run
        result = pool.receive()
        for load in self._count_loads(pool):
            self._batch_bytes = max(self._batch_bytes, load.size)
            self._tuner.loaded(load)
        return result

    def _load_inline(self) -> tuple[FetchRequest, Any]:
        if not self._loads_inline:
            pending, self._loads_inline = self.pending, True
            self._inline.begin(self._loader_pass, (pending[0] for _ in count()))
        try:
            with noting_connections() if self._may_connect else nullcontext():
                started, answer = perf_counter(), self._inline.take()
                self._may_connect = perf_counter() - started >= SLOW_BATCH
            return answer
        finally:
            self.pending.popleft()

    def _stop_inline(self) -> None:
        self._inline.stop()
        self._loads_inline = False

    def _supply(self, at_least: int = 0) -> None:
        """Reads requests ahead, brings the pool to the tuner's size, and sends it as many as may be under way."""
        if self._pool is not None and self._pool.failed:
            return
        workers = self._tuner.workers
        ahead = min(max(workers * self._prefetch, workers + self._tuner.depth), MOST_AHEAD)
        self._read_ahead(ahead, at_least)
        if self._pool is not None and self._pool.size > workers:
            if self._pool.unreceived:
                return
            self._stop_pool()
        if not (workers := min(workers, len(self.pending))):  # no worker is started without a request for it
            return
        if self._pool is None:
            self._stop_inline()
            self._pool = self._new_pool(workers)
        elif self._pool.size < workers and not self._pool.stopping:
            self._pool.grow(workers - self._pool.size, self._new_job())  # the rank's dataset is in this pass by now
        for request in list(islice(self.pending, self._pool.unreceived, max(ahead, self._pool.unreceived))):
            self._pool.send(request)

    def _read_ahead(self, ahead: int, at_least: int) -> None:
        """Reads at least one request ahead, by which `LoadAhead` sees that a pass has ended.

        A sampler's next epoch may depend on how far it was asked, so that must not depend on the tuning.
        """
        wanted = max(ahead, 1)
        if self._loader_pass.guess_next is None:
            wanted = wanted if self._tuning.order_is_computed else MOST_AHEAD
            if self._loader_pass.most is not None:
                wanted = max(min(wanted, self._loader_pass.most - self._taken), at_least)
        while len(self.pending) < wanted and not self._ran_out:
            if (request := next(self._requests, None)) is None:
                self._ran_out = True
            else:
                self.pending.append(request)

    def _pool_settings(self, workers: int) -> PoolSettings:
        return replace(super()._pool_settings(workers), tuned=True, most_ahead=MOST_AHEAD)

    def _room(self) -> Room:
        if not self._tuner.workers and connection_is_open():
            return Room(0, 0, Limit.CONNECTION)
        return self._gauge.read(self.processes(), self._prefetch * self._batch_bytes)

    def _report(self) -> None:
        stats, tuner = self._config.stats, self._tuner
        stats.workers, stats.limit = tuner.workers, tuner.limit
        note = f"auto_workers chose num_workers={tuner.workers}"
        if tuner.workers and (ahead := min(tuner.workers + tuner.depth, MOST_AHEAD)) > tuner.workers * self._prefetch:
            note += f", {ahead} batches ahead"
        stats.notes["workers"] = note if tuner.limit is None else f"{note}; {tuner.limit.value}"

    def leave_pass(self) -> None:
        super().leave_pass()
        if not self.pending:  # or a later request would get the result of one that was dropped
            self._requests = iter(())

    def stop(self) -> None:
        super().stop()
        self._stop_inline()
        self._requests = iter(())
