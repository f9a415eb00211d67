"""Turns requests into batches, in a worker or in the rank itself."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.notes import add_note
from lightning_data.order.keys import derive_seed
from lightning_data.randomness.draw_log import DrawLog
from lightning_data.randomness.global_rng import BatchRng, RngState, SeededRng, rng_lock, seed_globals
from lightning_data.workers.bad_samples.replacing import may_skip
from lightning_data.workers.config import FetchRequest, PassSettings, WorkerState
from lightning_data.workers.errors import name_samples
from lightning_data.workers.gather import is_torch_subset
from lightning_data.workers.held_generators import HeldGenerators
from lightning_data.workers.mix_passes import MixCounts, MixPasses
from lightning_data.workers.stream_states import DrawnSources, StateKeeper, forget_loads
from lightning_data.workers.threads import Threads


@dataclass(eq=False)
class Fetcher:
    """The user's dataset and collate function, with what a pass changes about them."""

    name: str  # the loader and its rank, for messages
    dataset: Any
    collate_fn: Callable[[Any], Any]
    listeners: Sequence[Any]
    settings: PassSettings
    worker: int | None = None  # set in a worker process, but not in a worker that is a thread
    status: Any = None  # the `WorkerStatus` of that process
    faster_collate: Callable[[Any], Any] | None = None  # gives the same batches as `collate_fn`
    draws: DrawLog = field(default_factory=DrawLog)  # the run's, or a worker's copy of that
    _held: HeldGenerators | None = None

    def fetch(self, request: FetchRequest) -> Any:
        raise NotImplementedError

    def close(self) -> None:
        """Ends any threads that it has started in the rank."""

    def collate(self, samples: Any) -> Any:
        return (self.faster_collate or self.collate_fn)(samples)

    def begin_pass(self, settings: PassSettings) -> None:
        """Takes a pass's settings. In a worker it repeats the calls of ``set_epoch`` that the rank has made since."""
        if self._held is not None:
            self._held.put_back()
        if self.worker is not None:
            calls = zip(self.listeners, self.settings.epoch_calls, settings.epoch_calls, strict=False)
            if due := [(listener, new) for listener, old, new in calls if new is not None and new != old]:
                with SeededRng(settings.epoch_seed):
                    for listener, (args, kwargs) in due:
                        listener.set_epoch(*args, **kwargs)
        self.settings, self._held = settings, None

    def seeded_generators(self, request: FetchRequest, threaded: bool = False) -> AbstractContextManager[None]:
        """Returns the scope of one batch, in which `read` seeds the generators that the dataset holds."""
        if not (keys := self.settings.generator_keys) and not self.draws.has_kept_draws:
            return nullcontext()
        if self._held is None:  # they are looked up here, as a `worker_init_fn` may have made new ones
            self._held = HeldGenerators(self.dataset, self.collate_fn, keys, self.draws, threaded)
        return self._held.batch(request.number, runs_on=threaded and request.following is not None)

    def read(self, index: Any) -> Any:
        if self._held is None:
            return self.dataset[index]
        return self._held.load(lambda each: self.dataset[each], index)

    def has_getitems(self) -> bool:
        source = self.dataset
        while is_torch_subset(source):
            source = source.dataset
        return bool(getattr(source, "__getitems__", None))

    def read_many(self, indices: Any) -> Any:
        load = self.dataset.__getitems__
        return load(indices) if self._held is None else self._held.load(load, indices)

    def note(self, error: Exception, what: str) -> None:
        add_note(error, f"While {what} of {self.name}.")


@dataclass(eq=False)
class IndexFetcher(Fetcher):
    """Loads and collates the samples of a request, under the request's seed."""

    batched: bool = True
    gather: Callable[[Any, Any], Any] | None = None
    threads: int = 0
    home: int | None = None  # the only thread that may swap the rank's generators, if others would race with it
    advice: str = ""  # added to the errors that `max_bad_samples` would skip
    _scope: BatchRng = field(default_factory=BatchRng)
    _threads: Threads | None = None

    def fetch(self, request: FetchRequest) -> Any:
        if request.settings is not None:
            if self._threads is not None:
                self._threads.forget()
            self.begin_pass(request.settings)
        if self.gather is not None and (batch := self.gather(self.dataset, request.indices)) is not None:
            return batch
        if self.worker is not None:
            seed_globals(request.seed)
        elif self.home is None or threading.get_ident() == self.home:
            self._scope.seed = request.seed
            with rng_lock, self._scope:
                return self._load_seeded(request)
        return self._load_seeded(request)

    def close(self) -> None:
        if self._threads is not None:
            self._threads.close()

    def _load_seeded(self, request: FetchRequest) -> Any:
        if self.gather is not None and isinstance(request.indices, np.ndarray):
            request = request._replace(indices=request.indices.tolist())
        if not self.settings.generator_keys and not self.draws.has_kept_draws:
            return self._load(request)
        with self.seeded_generators(request, threaded=bool(self.threads) and self.batched and not self.has_getitems()):
            return self._load(request)

    def _load(self, request: FetchRequest) -> Any:
        indices = request.indices
        if not self.batched:
            samples = self._sample(indices)
        elif self.has_getitems():
            samples = self._samples(indices)
        elif self.threads:
            samples = self._on_threads(request, self._sample)
        else:
            samples = [self._sample(index) for index in indices]
        return self._collated(samples, indices)

    def _collated(self, samples: Any, indices: Any) -> Any:
        try:
            return self.collate(samples)
        except Exception as error:
            self.note(error, f"collating {name_samples(indices)}")
            raise

    def _on_threads(self, request: FetchRequest, load: Callable[[Any], Any]) -> list[Any]:
        if self._threads is None:
            self._threads = Threads(self.threads, load)
        return self._threads.load(request.indices, request.following)

    def _samples(self, indices: Any) -> Any:
        try:
            return self.read_many(indices)
        except Exception as error:
            self._note_loading(error, indices)
            raise

    def _sample(self, index: Any) -> Any:
        try:
            return self.read(index)
        except StopIteration as error:  # it would pass for the end of the epoch, on this rank alone
            raise RuntimeError(f"The dataset of {self.name} raised StopIteration at {name_samples(index)}.") from error
        except Exception as error:
            self._note_loading(error, index)
            raise

    def _note_loading(self, error: Exception, indices: Any) -> None:
        self.note(error, f"loading {name_samples(indices)}")
        if self.advice and may_skip(error):
            add_note(error, self.advice)


class SeededIndices(list[Any]):
    """A batch of indices that carries its request to a `SeededDataset`."""

    request: FetchRequest


# In place of a number of samples: the stream has ended, or this worker lets its first turn go by after a resume.
ENDED, PASSED = 0, -1


class Dropped:
    """Stands for a stream's short batch that ``drop_last`` discards."""


class StreamAnswer(NamedTuple):
    samples: int
    batch: Any = None
    saved: bytes | None = None  # the stream's state after it
    sources: Sequence[int] = ()  # see `Delivery`
    mixes: MixCounts = ()


@dataclass(eq=False)
class StreamFetcher(Fetcher):
    """Answers each request with the next batch of this worker's stream."""

    batch_size: int | None = None
    drop_last: bool = False
    persistent: bool = False
    _salt: int | None = None
    _was_loaded: bool = False  # the pass before began at a state
    _pass: Iterator[StreamAnswer] | None = None

    def fetch(self, request: FetchRequest) -> StreamAnswer:
        if request.settings is not None:
            self._begin_reading(request.settings)
        assert self._pass is not None
        return next(self._pass, StreamAnswer(ENDED))

    def _begin_reading(self, settings: PassSettings) -> None:
        if self._was_loaded:
            forget_loads(self.dataset)
        self._was_loaded = settings.start is not None
        if self.worker is not None and self.persistent:
            # What `worker_init_fn` seeded goes on counting, but a pass no longer depends on those before it.
            self._salt = fingerprint(RngState.take()) if self._salt is None else self._salt
            seed_globals(derive_seed(self._salt, settings.seed))
        self.begin_pass(settings)
        self._pass = self._read(settings)

    def _read(self, settings: PassSettings) -> Iterator[StreamAnswer]:
        keeper, start = StateKeeper(self.dataset, self.dataset) if settings.keeps_states else None, WorkerState()
        if settings.start is not None:
            start = settings.start.workers[self.worker or 0]
            if (self.worker or 0) < settings.start.turn:
                yield StreamAnswer(PASSED)
        mixes = MixPasses(self.dataset, settings.mixes, self.worker or 0)
        mixes.attach()
        if keeper is not None and start.saved is not None and keeper.load(start.saved):
            return
        drawn = DrawnSources(self.dataset)
        for number, (samples, batch) in enumerate(self._batches()):
            saved, sources = None, drawn.take()
            if keeper is not None:
                try:
                    saved = keeper.after_batch(ended=samples < (self.batch_size or 1))
                except Exception:  # torch never asks a dataset for its state, so one that fails to give it has none
                    keeper = None
            if number >= start.behind:
                yield StreamAnswer(samples, batch, saved, sources, mixes.counts())
                mixes.attach()
        yield StreamAnswer(ENDED, mixes=tuple(each._replace(running=False) for each in mixes.counts()))

    def _batches(self) -> Iterator[tuple[int, Any]]:
        done, items = 0, None
        while True:
            try:
                items = iter(self.dataset) if items is None else items
                samples = _first(items, self.batch_size or 1)
                full = len(samples) == (self.batch_size or 1)
                if not samples:
                    return
                dropped = self.drop_last and not full
                batch = Dropped() if dropped else self.collate(samples if self.batch_size else samples[0])
            except Exception as error:
                where = "" if self.worker is None else " in one worker"
                self.note(error, f"reading the batch after {done} items{where}")
                raise
            done += len(samples)
            yield len(samples), batch
            if not full:
                return


def _first(items: Iterator[Any], count: int) -> list[Any]:
    """Takes up to ``count`` items. ``islice`` would call ``iter``, which restarts a stream that is its own iterator."""
    samples: list[Any] = []
    with suppress(StopIteration):
        for _ in range(count):
            samples.append(next(items))
    return samples
