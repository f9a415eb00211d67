"""Serves a loader's passes from a pool of workers."""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_data.report.stats import Load
from lightning_data.report.stopwatch import Crowding
from lightning_data.workers.config import FetchRequest, LoaderPass, WorkerConfig
from lightning_data.workers.errors import Failure
from lightning_data.workers.lifetime import Lifetime
from lightning_data.workers.pinning import can_pin
from lightning_data.workers.processes.deaths import WorkerDiedError
from lightning_data.workers.processes.open_files import read_only_files
from lightning_data.workers.processes.pool import Pool, PoolSettings
from lightning_data.workers.processes.starting import worker_context
from lightning_data.workers.processes.worker import WorkerJob
from lightning_data.workers.server import MakeFetcher, Server
from lightning_data.workers.static.renewal import RenewingJob


class PoolServer(Server):
    """Keeps a pool supplied with requests. It starts a new pool for each pass or after a death, as needed."""

    def __init__(
        self, loader: DataLoader[Any], make_fetcher: MakeFetcher, config: WorkerConfig, lifetime: Lifetime
    ) -> None:
        self.pending = deque()
        self._loader, self._make_fetcher, self._config, self._lifetime = loader, make_fetcher, config, lifetime
        self._pool: Pool | None = None
        self._taken = 0  # results of this pass, which tells new workers whose turn it is
        self._crowding = Crowding(config.stats)

    def begin(self, loader_pass: LoaderPass, requests: Iterator[FetchRequest]) -> None:
        self.pending.clear()
        self._loader_pass, self._requests, self._taken = loader_pass, requests, 0
        self._crowding.forget()
        if self._pool is not None and self._pool.failed:
            return
        if self._pool is None or self._lifetime is Lifetime.ONE_PASS:
            self._start_pool()
        else:
            self._pool.discard()
            self._pool.wake()
            self._fill(self._pool)

    def go_on(self, loader_pass: LoaderPass, requests: Iterator[FetchRequest]) -> None:
        """Keeps the pending requests, and lets these follow them."""
        self._loader_pass, self._requests = loader_pass, requests
        self._crowding.forget()
        if self._pool is not None and not self._pool.failed:
            self._fill(self._pool)

    def take(self) -> tuple[FetchRequest, Any]:
        self._crowding.step_ended()
        if self._pool is not None and self._pool.failed:
            self._start_pool()
        if (pool := self._pool) is None or not self.pending:
            raise StopIteration
        try:
            result = pool.receive()
            ends_early = self._lifetime is Lifetime.ONE_PASS and self._config.options.fast_paths
            if not self._fill(pool) and ends_early and pool.has_all():
                pool.stop_soon()  # so that the workers end while the last steps run
            elif self._lifetime is not Lifetime.ONE_PASS:
                pool.rest()  # if that was the pass's last batch
        except WorkerDiedError:
            raise
        except Exception:  # as in torch, an error of the sampler takes the place of a batch
            self.pending.popleft()
            raise
        request = self.pending.popleft()
        self._taken = self._taken + 1 if request.settings is None else 1
        if isinstance(result, Failure):
            result.reraise()
        self._count_loads(pool)
        self._crowding.step_begins()
        return request, result

    def _count_loads(self, pool: Pool) -> list[Load]:
        """Enters what the workers have timed since the last call in the counters, and returns it."""
        loads, pool.loads = pool.loads, []
        for load in loads:
            self._config.stats.add_load(load)
        return loads

    def _fill(self, pool: Pool) -> bool:
        """Sends as many requests as the pool takes. Returns False if they have run out."""
        while pool.has_room:
            if (request := next(self._requests, None)) is None:
                return False
            self.pending.append(request)
            pool.send(request)
        return True

    def _start_pool(self) -> None:
        self._stop_pool()
        self._pool = self._new_pool(self._loader.num_workers)
        for request in self.pending:
            self._pool.send(request)
        self._fill(self._pool)

    def _new_pool(self, workers: int) -> Pool:
        self._config.stopped_pools.wait()
        receiver = self._config.stopped_pools.new_receiver(self._config.feed) if sys.platform == "linux" else None
        pool = Pool(self._new_job(), self._pool_settings(workers), receiver)
        pool.begin_pass(self._loader_pass.settings, self._taken)
        return pool

    def _new_job(self) -> WorkerJob:
        init, wrap_init = self._loader.worker_init_fn, self._config.wrap_init
        # Workers may split a stream by sharing a file's offset. Under `shard`, each must read all of it.
        shares_offsets = isinstance(self._loader.dataset, IterableDataset) and wrap_init is None
        return (RenewingJob if self._lifetime is Lifetime.RENEWED else WorkerJob)(
            self._make_fetcher(self._loader_pass.listeners, self._loader_pass.settings),
            wrap_init(init) if init and wrap_init else init,
            [] if shares_offsets else read_only_files(),
        )

    def _pool_settings(self, workers: int) -> PoolSettings:
        loader, settings, fast_paths = self._loader, self._loader_pass.settings, self._config.options.fast_paths
        return PoolSettings(
            context=worker_context(loader.multiprocessing_context, fast_paths),
            workers=workers,
            seed=settings.lasting_seed if self._lifetime is Lifetime.PERSISTENT else settings.seed,
            prefetch=loader.prefetch_factor or 2,
            timeout=loader.timeout,
            pin_memory=loader.pin_memory and can_pin(),
            fast_paths=fast_paths,
        )

    def stop(self) -> None:
        self.pending.clear()
        self._stop_pool()

    def leave_pass(self) -> None:
        if self._pool is not None and self._lifetime is Lifetime.PERSISTENT and not self._config.static:
            self.pending.clear()
            with suppress(WorkerDiedError):  # the next pass starts new workers
                self._pool.leave_pass()

    def _stop_pool(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None and self._config.options.fast_paths:
            pool.stop_soon()
            self._config.stopped_pools.add(pool.stop)
        elif pool is not None:
            pool.stop()

    def processes(self) -> list[Any]:
        return [] if self._pool is None else self._pool.processes

    def where_stuck(self) -> str:
        return "" if (pool := self._pool) is None else pool.where_stuck()
