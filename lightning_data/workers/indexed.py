"""Defines the iterator over indexable data, which chooses the servers that load its requests."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from lightning_data.workers.auto.server import TunedServer
from lightning_data.workers.bad_samples.skipping import SkipBadSamples, SkippingFetcher
from lightning_data.workers.config import FetchRequest, LoaderPass
from lightning_data.workers.errors import name_samples
from lightning_data.workers.fetchers import IndexFetcher
from lightning_data.workers.gather import can_gather, gather, is_torch_subset
from lightning_data.workers.loader_iter import RankLoaderIter
from lightning_data.workers.pool_server import PoolServer
from lightning_data.workers.server import InlineServer, ReplaceDeadWorkers, RequestsOf, Server, with_settings
from lightning_data.workers.static.ahead import LoadAhead


class IndexedLoaderIter(RankLoaderIter):
    def _assemble(self) -> tuple[Server, RequestsOf]:
        loader, config, gathering = self._loader, self._config, self._gathering()
        in_turn = config.tuning is None  # otherwise nobody knows which batch a worker gets next
        threaded_workers = loader.num_workers if config.options.threads and gathering is None and in_turn else 0
        requests_of = partial(_requests, arrays=gathering is not None, threaded_workers=threaded_workers)
        rules = None if config.bad_samples is None else config.bad_samples.new_rules()
        make_fetcher = partial(
            IndexFetcher if rules is None else partial(SkippingFetcher, rules=rules),
            config.name,
            loader.dataset,
            loader.collate_fn,
            batched=loader.batch_sampler is not None,
            gather=gathering,
            threads=config.options.threads,
            home=threading.get_ident() if config.own_threads else None,
            advice=config.bad_samples_advice,
            draws=config.draws,
        )
        config.stats.cacheable = gathering is None
        config.stats.threadable = gathering is None and _loads_singly(loader)
        server: Server
        may_have_workers = loader.num_workers or config.tuning is not None
        if may_have_workers:
            server = (PoolServer if in_turn else TunedServer)(loader, make_fetcher, config, self.lifetime)
            if self._static:
                server = LoadAhead(server, requests_of)
        else:
            server = InlineServer(loader, make_fetcher, config)
        if rules is not None:
            server = SkipBadSamples(server, config, rules, batched=loader.batch_sampler is not None)
        return ReplaceDeadWorkers(server, config) if may_have_workers else server, requests_of

    def _gathering(self) -> Callable[[Any, Any], Any] | None:
        """Returns the function that fetches a whole batch at once, if the dataset allows one."""
        loader = self._loader
        wanted = self._config.options.fast_paths and loader.batch_sampler is not None
        return gather if wanted and can_gather(loader.dataset, loader.collate_fn) else None

    def _next_batch_name(self) -> str:
        if pending := list(self._server.pending):
            return f"batch {pending[0].number} ({name_samples(pending[0].indices)})"
        return super()._next_batch_name()


def _loads_singly(loader: DataLoader[Any]) -> bool:
    """Returns whether a batch has several samples, each of which comes from a call of its own."""
    source: Any = loader.dataset
    while is_torch_subset(source):
        source = source.dataset
    return loader.batch_sampler is not None and loader.batch_size != 1 and not getattr(source, "__getitems__", None)


def _requests(loader_pass: LoaderPass, arrays: bool, threaded_workers: int) -> Iterator[FetchRequest]:
    assert loader_pass.requests is not None
    requests = loader_pass.requests(arrays)
    if threaded_workers:
        requests = _with_following(requests, threaded_workers)
    return with_settings(requests, loader_pass.settings)


def _with_following(requests: Iterator[FetchRequest], workers: int) -> Iterator[FetchRequest]:
    """Adds to each request the indices of the same worker's next one, given that workers take turns."""
    window: deque[FetchRequest] = deque()
    for request in requests:
        window.append(request)
        if len(window) > workers:
            yield window.popleft()._replace(following=request.indices)
    yield from window
