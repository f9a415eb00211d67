"""The iterator over indexable data. After a worker's death it hands out the open requests again."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from lightning_data.workers.config import Delivery, FetchRequest, LoaderPass, WorkerConfig
from lightning_data.workers.errors import BAD_SAMPLES_CURE, name_samples
from lightning_data.workers.fetchers import Fetcher, FetcherParts, IndexFetcher
from lightning_data.workers.gather import can_gather, gather
from lightning_data.workers.loader_iter import RankLoaderIter
from lightning_data.workers.processes.pool import WorkerDiedError
from lightning_data.workers.processes.worker import IDLE


def _with_following(requests: Iterator[FetchRequest], workers: int) -> Iterator[FetchRequest]:
    """Workers take requests in turn."""
    window: deque[FetchRequest] = deque()
    for request in requests:
        window.append(request)
        if len(window) > workers:
            yield window.popleft()._replace(following=request.indices)
    yield from window


class IndexedLoaderIter(RankLoaderIter):
    _cure = f" {BAD_SAMPLES_CURE}"

    def __init__(
        self, loader: DataLoader[Any], config: WorkerConfig, next_pass: Callable[[], LoaderPass], kept: bool = False
    ) -> None:
        super().__init__(loader, config, next_pass, kept)
        self._batched = loader.batch_sampler is not None
        gathers = config.options.fast_paths and self._batched and can_gather(loader.dataset, loader.collate_fn)
        self._gather: Callable[[Any, Any], Any] | None = gather if gathers else None
        self._home = threading.get_ident() if config.own_threads else None

    def _new_requests(self) -> Iterator[FetchRequest]:
        return self._requests_of(self._pass)

    def _requests_of(self, link: LoaderPass) -> Iterator[FetchRequest]:
        assert link.requests is not None
        requests = link.requests(self._gather is not None)
        if self._config.options.threads and self._parts.num_workers and self._gather is None:
            return _with_following(requests, self._parts.num_workers)
        return requests

    def _new_fetcher(self, parts: FetcherParts) -> Fetcher:
        return IndexFetcher(*parts, **self._fetching())

    def _fetching(self) -> dict[str, Any]:
        threads = self._config.options.threads
        return {"batched": self._batched, "gather": self._gather, "threads": threads, "home": self._home}

    def _take(self) -> Delivery | None:
        return self._deliver(*self._answer())

    def _deliver(self, request: FetchRequest, result: Any) -> Delivery | None:
        return Delivery(result)

    def _recover(self, death: WorkerDiedError) -> tuple[int, str]:
        assert self._worker is not None
        numbers = [self._worker.fetching[worker] for worker in death.workers]
        for request in self._requests.out:
            if request.number in numbers:
                ahead = "" if request.following is None else f", or on threads {name_samples(request.following)}"
                return request.number, f" while loading batch {request.number} ({name_samples(request.indices)}{ahead})"
        return IDLE, ""

    def waiting_for(self) -> str:
        out = list(self._requests.out)
        return f"batch {out[0].number} ({name_samples(out[0].indices)})" if out else super().waiting_for()
