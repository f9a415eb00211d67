"""The base of the iterators that a rank's copy of a loader hands out. They outlive their workers."""

import ctypes
import multiprocessing
import sys
import warnings
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_data.workers.config import Delivery, FetchRequest, LoaderPass, WorkerConfig
from lightning_data.workers.errors import Failure
from lightning_data.workers.fetchers import Fetcher, FetcherParts
from lightning_data.workers.processes.open_files import Offsets, read_only_files
from lightning_data.workers.processes.pool import Pool, WorkerDiedError, stop_workers
from lightning_data.workers.processes.shipping import LoaderIterator
from lightning_data.workers.processes.starting import drawing_on_cpu, pool_context
from lightning_data.workers.processes.worker import IDLE, Worker, identity
from lightning_data.workers.transport.slabs import Receiver

_TRIES = 3


class Requests:
    """The sampler of torch's iterator. Keeps the requests that are out, for new workers to begin with."""

    def __init__(self) -> None:
        self.source: Iterator[FetchRequest] = iter(())
        self.out: deque[FetchRequest] = deque()
        self.ended = False

    def __iter__(self) -> Iterator[FetchRequest]:
        return chain(list(self.out), self.following())

    def following(self) -> Iterator[FetchRequest]:
        self.ended = False
        for request in self.source:
            self.out.append(request)
            yield request
        self.ended = True


class RankLoaderIter(LoaderIterator):
    """Starts at the first batch asked for, unless `start` is called before.

    One that is ``kept`` serves pass after pass, with workers that act as new ones unless the user's persist.
    """

    _cure = ""  # for a batch that kills every worker

    def __init__(
        self, loader: DataLoader[Any], config: WorkerConfig, next_pass: Callable[[], LoaderPass], kept: bool = False
    ) -> None:
        # The loader's parts, not the loader: it may hold this iterator, and a cycle would keep workers alive.
        self._parts = DataLoader.__new__(DataLoader)
        vars(self._parts).update({k: v for k, v in vars(loader).items() if not isinstance(v, LoaderIterator)})
        vars(self._parts).pop("_get_iterator", None)
        self._config, self._next_pass, self._pass = config, next_pass, LoaderPass()
        self._requests = Requests()
        self._inner: Any = None  # torch's iterator, if there is need of one
        self._view: Any = None  # the DataLoader that it belongs to
        self._worker: Worker | None = None
        self._receiver: Receiver | None = None  # decodes batches for as long as it is kept
        self._due = True  # a new pass begins with the next batch
        self._persistent = loader.num_workers > 0 and (loader.persistent_workers or config.keep_workers)
        self.kept, self._outlives_passes = kept, kept or self._persistent
        self._deaths: Counter[int] = Counter()
        self._num_yielded = 0
        self._failure: Exception | None = None

    def _new_requests(self) -> Iterator[FetchRequest]:
        raise NotImplementedError

    def _new_fetcher(self, parts: FetcherParts) -> Fetcher:
        raise NotImplementedError

    def _take(self) -> Delivery | None:
        """None for a batch that has no sample left."""
        raise NotImplementedError

    def _recover(self, death: WorkerDiedError) -> tuple[int, str]:
        """Readies the requests for new workers. Returns the batch that may have caused the death, also in words."""
        raise NotImplementedError

    def _progress(self) -> object:
        """Whenever this changes, the loader's ``timeout`` starts again."""
        return None

    def _inherited_files(self) -> Offsets:
        return read_only_files()

    def start(self) -> None:
        self._due, self._num_yielded, self._failure = False, 0, None
        self._deaths.clear()
        try:
            self._pass = self._next_pass()
            self._begin_pass()
        except Exception as error:
            self._failure = error  # for the first batch to raise: XLA's wrapper waits for ever if `iter` does

    def _begin_pass(self) -> None:
        self._begin_requests()
        if self._inner is None or not self._outlives_passes:
            return self._launch()
        try:
            self._inner.begin(self._view, first=False)
        except WorkerDiedError as death:
            self._replace(death)

    def _begin_requests(self) -> None:
        self._requests.source = self._with_settings(self._new_requests(), self._pass)
        self._requests.out.clear()

    def _with_settings(self, requests: Iterator[FetchRequest], link: LoaderPass) -> Iterator[FetchRequest]:
        first = islice(requests, self._parts.num_workers or 1)  # workers take turns
        return chain((request._replace(settings=link.settings) for request in first), requests)

    def rewind(self) -> None:
        self._due = True

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """``DataLoader.__iter__`` calls this for persistent workers."""
        self.start()

    def _launch(self) -> None:
        stop_workers(self._inner)
        loader, config, settings = self._parts, self._config, self._pass.settings
        fetcher = self._new_fetcher((config.name, loader.dataset, loader.collate_fn, self._pass.listeners, settings))
        init = loader.worker_init_fn
        self._worker = Worker(fetcher, config.wrap_init(init) if init and config.wrap_init else init)
        self._inner = None
        # Without workers, all that torch's iterator adds is pinning and a profiler label, at the cost of a small batch.
        if loader.num_workers or loader.pin_memory or torch.autograd._profiler_enabled():
            # Without a generator, torch would draw the workers' seed from the model's, and shift its dropout.
            seed = settings.lasting_seed if self._persistent else settings.seed
            self._view = DataLoader(
                self._worker,  # type: ignore[arg-type]
                batch_size=None,
                sampler=self._requests,
                collate_fn=identity,
                pin_memory=loader.pin_memory,
                generator=torch.Generator().manual_seed(seed),
                **(self._worker_arguments(self._worker) if loader.num_workers else {}),
            )
            with nullcontext() if loader.num_workers else drawing_on_cpu():
                self._inner = (
                    Pool(self._view, weakref.WeakMethod(self._progress)) if loader.num_workers else iter(self._view)
                )
            self._worker.close_channels()
            if loader.num_workers:
                self._inner.begin(self._view, first=True)

    def _worker_arguments(self, worker: Worker) -> dict[str, Any]:
        loader, fast, prefetch = self._parts, self._config.options.fast_paths, self._parts.prefetch_factor or 2
        worker.files, worker.fast, worker.renews = self._inherited_files(), fast, self.kept and not self._persistent
        worker.fetching = multiprocessing.RawArray(ctypes.c_int64, [IDLE] * loader.num_workers)
        self._receiver = self._config.handover.take()
        if sys.platform == "linux":
            self._receiver = self._receiver or Receiver(self._config.feed)
            worker.receiver, worker.channels = self._receiver.name, self._receiver.connect(loader.num_workers)
        return {
            "num_workers": loader.num_workers,
            "multiprocessing_context": pool_context(loader.multiprocessing_context, fast, loader.num_workers, prefetch),
            "worker_init_fn": worker.start,
            "prefetch_factor": prefetch,
            "persistent_workers": self._outlives_passes,
            "timeout": loader.timeout,
        }

    def _answer(self) -> tuple[FetchRequest, Any]:
        """The next request in order, and what the fetcher made of it."""
        assert self._worker is not None
        out = self._requests.out
        try:
            if self._inner is None:
                out.append(next(self._requests.source))
                result = self._worker.fetcher[out[0]]
            else:
                result = next(self._inner)
                if self._requests.ended:
                    self._let_workers_go()
        except WorkerDiedError:
            raise
        except Exception:
            if out:
                out.popleft()
            raise
        request = out.popleft()
        if isinstance(result, Failure):
            result.reraise()
        return request, result

    def _let_workers_go(self) -> None:
        """Once all their batches are here, so that they end while the last steps run."""
        ends_early = self._config.options.fast_paths and not self._outlives_passes and isinstance(self._inner, Pool)
        if ends_early and self._inner.has_all():
            self._inner.stop_soon()

    def __next__(self) -> Any:
        try:
            delivery = self._next()
        except StopIteration:
            raise
        except Exception as error:
            self._pass.results.error = error
            raise
        self._num_yielded += 1
        self._pass.results.add(delivery)
        return delivery.batch

    def _next(self) -> Delivery:
        while True:
            if self._due:
                self.start()
            if self._failure is not None:
                raise self._failure
            try:
                delivery = self._take()
            except WorkerDiedError as death:
                self._replace(death)
            except StopIteration:
                if not (self._config.endless and self._num_yielded):
                    raise
                self._due = True
            else:
                self._deaths.pop(IDLE, None)
                if delivery is not None:
                    return delivery

    def _replace(self, death: WorkerDiedError) -> None:
        self._inner.abandon()
        culprit, where = self._recover(death)
        self._deaths[culprit] += 1
        told = f"In {self._config.name}, {death}{where}"
        if self._deaths[culprit] >= _TRIES:
            raise RuntimeError(
                f"{told}, {_TRIES} times in a row. {death.cure}{self._cure * (culprit != IDLE)}"
            ) from death
        self._config.stats.replaced += max(len(death.workers), 1)
        self._tell_of_death(culprit, f"{told}. New workers are fetching the lost batches again.")
        self._launch()

    def _tell_of_death(self, culprit: int, message: str) -> None:
        warnings.warn(message, stacklevel=2)

    def _shutdown_workers(self) -> None:
        """Under torch's name, by which Lightning and loader subclasses stop an iterator."""
        if isinstance(self._inner, Pool) and self._config.options.fast_paths:
            self._config.handover.leave(self._inner, self._receiver)
        else:
            stop_workers(self._inner)
        if self._worker is not None:
            self._worker.fetcher.close()
        self._inner = self._view = self._worker = self._receiver = None
        self._due = True

    def waiting_for(self) -> str:
        return f"batch {self._num_yielded}"

    def __len__(self) -> int:
        return len(self._parts)

    def __getattr__(self, name: str) -> Any:
        """Subclasses look into torch's iterator, mostly for its workers."""
        return getattr(vars(self).get("_inner"), name)

    def __reduce__(self) -> Any:
        return type(self), (self._parts, self._config, self._next_pass, self.kept)
