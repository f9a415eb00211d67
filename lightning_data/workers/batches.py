"""The base of the iterators that a rank's copy of a loader hands out. They run a job and outlive its workers."""

import sys
import warnings
from collections import Counter
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_data.workers.jobs import IDLE, identity
from lightning_data.workers.plan import Plan
from lightning_data.workers.pool import Pool, WorkerDiedError, stop_workers
from lightning_data.workers.queues import with_direct_queues
from lightning_data.workers.shipping import LoaderIterator
from lightning_data.workers.transport import open_receiver

_TRIES = 3


class Batches(LoaderIterator):
    """Starts at the first batch asked for, unless `start` is called before."""

    def __init__(self, loader: DataLoader[Any], plan: Plan) -> None:
        # The loader's parts, not the loader: it may hold this iterator, and a cycle would keep workers alive.
        self._parts = DataLoader.__new__(DataLoader)
        vars(self._parts).update({k: v for k, v in vars(loader).items() if not isinstance(v, LoaderIterator)})
        vars(self._parts).pop("_get_iterator", None)
        self._plan = plan
        self._inner: Any = None
        self._view: Any = None  # the DataLoader over the job
        self._receiver: object = None  # decodes batches for as long as it is kept
        self._due = True  # a new pass begins with the next batch
        self._persistent = loader.num_workers > 0 and (loader.persistent_workers or plan.keep_workers)
        self._deaths: Counter[int] = Counter()
        self._num_yielded = 0
        self._failure: Exception | None = None  # of `start`, to be raised with the first batch

    def _begin(self) -> None:
        raise NotImplementedError

    def _job(self, fields: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The job, and the DataLoader arguments that go with it."""
        raise NotImplementedError

    def _take(self) -> tuple[Any, int | None]:
        raise NotImplementedError

    def _culprit(self, death: WorkerDiedError) -> tuple[int, str]:
        raise NotImplementedError

    def start(self) -> None:
        self._failure = None
        try:
            self._start()
        except Exception as error:
            if not self._plan.wrapped:
                raise
            self._failure = error  # XLA's wrapper waits for ever if `iter` raises

    def _start(self) -> None:
        self._due, self._num_yielded = False, 0
        self._deaths.clear()
        self._begin()
        if self._inner is not None and self._persistent:
            try:
                self._inner._reset(self._view)  # how torch itself starts a pass on living workers
            except WorkerDiedError as death:
                self._replace(death)
        else:
            self._launch()

    def rewind(self) -> None:
        self._due = True

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """``DataLoader.__iter__`` calls this for persistent workers."""
        self.start()

    def _launch(self) -> None:
        stop_workers(self._inner)
        loader, plan = self._parts, self._plan
        fields = plan.job_fields(loader)
        if loader.num_workers and sys.platform == "linux":
            fields["receiver"], self._receiver = open_receiver()
        job, arguments = self._job(fields)
        if loader.num_workers:
            context, prefetch = plan.context(loader), loader.prefetch_factor or 2
            if fields.get("receiver") and plan.options.fast_paths:
                context = with_direct_queues(context, loader.num_workers * (prefetch + 2))
            arguments.update(
                num_workers=loader.num_workers,
                multiprocessing_context=context,
                worker_init_fn=job.start,
                prefetch_factor=prefetch,
                persistent_workers=self._persistent,
                timeout=loader.timeout,
            )
        # Without a generator, torch would draw the workers' seed from the model's, and shift its dropout.
        generator = torch.Generator().manual_seed(plan.seed if self._persistent else plan.pass_seed)
        self._view = DataLoader(
            job, None, collate_fn=identity, pin_memory=loader.pin_memory, generator=generator, **arguments
        )
        self._inner = Pool(self._view) if loader.num_workers else iter(self._view)

    def __next__(self) -> Any:
        try:
            batch, samples = self._next()
        except StopIteration:
            raise
        except Exception as error:
            self._plan.error = error
            raise
        self._num_yielded += 1
        if self._plan.delivered is not None:
            self._plan.delivered.append((batch, samples))
        return batch

    def _next(self) -> tuple[Any, int | None]:
        while True:
            if self._due:
                self.start()
            if self._failure is not None:
                raise self._failure
            try:
                result = self._take()
            except WorkerDiedError as death:
                self._replace(death)
            except StopIteration:
                if not (self._plan.endless and self._num_yielded):
                    raise
                self._due = True
            else:
                self._deaths.pop(IDLE, None)
                return result

    def _replace(self, death: WorkerDiedError) -> None:
        self._inner.abandon()
        culprit, where = self._culprit(death)
        self._deaths[culprit] += 1
        told = f"In {self._plan.name}, {death}{where}"
        if self._deaths[culprit] >= _TRIES:
            raise RuntimeError(
                f"{told}, {_TRIES} times in a row. After SIGKILL, look for a lack of memory. To see a crash in this"
                " process, load these samples with `num_workers=0`."
            ) from death
        self._plan.replaced += max(len(death.workers), 1)
        warnings.warn(f"{told}. New workers are fetching the lost batches again.", stacklevel=2)
        self._launch()

    def _shutdown_workers(self) -> None:
        """Under torch's name, by which Lightning and loader subclasses stop an iterator."""
        stop_workers(self._inner)
        if self._view is not None:
            self._view.dataset.close()
        self._inner = self._view = self._receiver = None
        self._due = True

    def waiting_for(self) -> str:
        return f"batch {self._num_yielded}"

    def __len__(self) -> int:
        return len(self._parts)

    def __getattr__(self, name: str) -> Any:
        """Subclasses look into torch's iterator, mostly for its workers."""
        return getattr(vars(self).get("_inner"), name)

    def __reduce__(self) -> Any:
        return type(self), (self._parts, self._plan)
