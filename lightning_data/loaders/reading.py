"""Reads one pass through whatever the user and the strategy have put around our own iterator."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import Any

from torch.utils.data import default_collate
from tqdm.auto import tqdm

from lightning_data.loaders.context import Context
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.loaders.rank_copy import overrides_get_iterator
from lightning_data.objects.parts import is_torch_loader, overrides_iter
from lightning_data.options import TRAINER
from lightning_data.workers.config import LoaderPass
from lightning_data.workers.lifetime import Lifetime, choose_lifetime, stop_workers
from lightning_data.workers.loader_iter import RankLoaderIter
from lightning_data.workers.processes.sigterm import own_workers_outliving_sigterm
from lightning_data.workers.torch_names import LoaderIterator

_QUIET_SKIP = 2.0  # seconds of skipping before a progress bar shows


class LoaderReader:
    """Reads one `LoaderPass` from a loader, and counts the time that the rank waits for it."""

    def __init__(self, loader: PreparedLoader, loader_pass: LoaderPass) -> None:
        self._loader, self.loader_pass, self._stats = loader, loader_pass, loader.context.stats
        self._iterator: Iterator[Any] | None = None
        self._first_batches = self._stats.workers  # batches that still count as the pass's start: one of each worker

    @property
    def started(self) -> bool:
        return self._iterator is not None

    @property
    def direct(self) -> bool:
        """Whether batches come straight from our own iterator, with no wrapper or subclass in between."""
        return self._loader.copy is not None and self._loader.copy.latest() is self._iterator

    def start(self) -> None:
        if self._loader.copy is not None:
            self._loader.copy.passes.arm(self.loader_pass)
        self.loader_pass.results.for_step = self._loader.outer is self._loader.loader
        started = perf_counter()
        with self._starting_workers():
            self._iterator = iter(self._loader.outer)
        self._stats.passes += 1
        self._waited(perf_counter() - started)

    def _starting_workers(self) -> AbstractContextManager[None]:
        """Makes the workers of a loader that we did not copy outlive SIGTERM. They may start with the first batch."""
        own_pool = self._loader.copy is None and self._first_batches == self._stats.workers > 0
        return (
            own_workers_outliving_sigterm(self._loader.loader)
            if own_pool and is_torch_loader(self._loader.loader)
            else nullcontext()
        )

    def _waited(self, seconds: float) -> None:
        self._stats.waited += seconds
        if self._first_batches > 0:
            self._stats.starting += seconds

    def read(self) -> Any:
        """Returns the next batch, or raises ``StopIteration``."""
        assert self._iterator is not None
        self._stats.waiting_since = started = perf_counter()
        try:
            if self._first_batches <= 0:
                return next(self._iterator)
            with self._starting_workers():
                return next(self._iterator)
        except StopIteration:
            if (error := self.loader_pass.results.error) is not None and self._loader.outer is not self._loader.loader:
                raise error from error.__cause__  # XLA's wrapper swallows it and just ends
            raise
        finally:
            self._stats.waiting_since = None
            self._waited(perf_counter() - started)
            self._first_batches -= 1

    def close(self, keep_workers: bool = False) -> None:
        """Ends the pass. It keeps the iterator, as a generator must not clean up before its last batch is used."""
        loader = self._loader
        self.loader_pass.results.stop_keeping_deliveries()
        if loader.outer is not loader.loader:
            # XLA's iterator has threads that read on, into our next pass, and no public way to end them.
            if close := getattr(getattr(self._iterator, "_loader", None), "close", None):
                close()
        if loader.copy is not None:
            loader.copy.passes.disarm()
        if isinstance(self._iterator, LoaderIterator) and not keep_workers and self._lifetime() is Lifetime.ONE_PASS:
            stop_workers(self._iterator)
        elif isinstance(self._iterator, RankLoaderIter) and not keep_workers:
            self._iterator.leave(self.loader_pass)

    def _lifetime(self) -> Lifetime:
        if isinstance(self._iterator, RankLoaderIter):
            return self._iterator.lifetime
        copy = self._loader.copy
        return choose_lifetime(self._loader.outer, copy is not None and copy.config.reuses_one_iterator)


def is_plain_loader(loader: Any) -> bool:
    """Returns whether it is a DataLoader that iterates as torch's does."""
    return is_torch_loader(loader) and not (overrides_iter(loader) or overrides_get_iterator(loader))


def makes_new_batches(loader: PreparedLoader) -> bool:
    """Returns whether no batch can lie in a buffer that the next one refills, as workers or torch's collate make it."""
    own = loader.loader
    return is_plain_loader(own) and (own.num_workers > 0 or own.collate_fn is default_collate)


def may_read_ahead(loader: PreparedLoader) -> bool:
    """Returns whether a batch may be read before the step of the one before: if it is new, or where stock does so."""
    return makes_new_batches(loader) or (loader.context.caller is TRAINER and loader.length() is None)


def progress_bar(context: Context, total: int | None, unit: str = "batch") -> "tqdm[Any]":
    description, quiet = f"Bringing {context.name} to the checkpoint", context.ranks.rank > 0
    return tqdm(desc=description, total=total, unit=unit, delay=_QUIET_SKIP, disable=quiet)


def ended_early(context: Context, wanted: int, found: int) -> RuntimeError:
    return RuntimeError(
        f"Cannot resume {context.name} on rank {context.ranks.rank}: {wanted} batches had been consumed, and it now"
        f" ends after {found}. {context.resume_cure}"
    )
