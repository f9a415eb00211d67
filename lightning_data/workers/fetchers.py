"""Turns requests into batches, in a worker or in the rank itself."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.notes import add_note
from lightning_data.objects.parts import generators_in
from lightning_data.order.keys import derive_seed, nth
from lightning_data.randomness import generators
from lightning_data.randomness.global_rng import RngState, SeededRng, rng_lock, seed_globals
from lightning_data.workers.bad_samples.mending import may_skip
from lightning_data.workers.config import FetchRequest, PassSettings, WorkerState
from lightning_data.workers.errors import BAD_SAMPLES_CURE, name_samples
from lightning_data.workers.gather import is_torch_subset
from lightning_data.workers.stream_states import DrawnSources, StateKeeper
from lightning_data.workers.threads import Threads

FetcherParts = tuple[str, Any, Callable[[Any], Any], Sequence[Any], PassSettings]  # the first fields of each


def _call(collate_fn: Callable[[Any], Any], samples: Any) -> Any:
    return collate_fn(samples)


@dataclass(eq=False)
class Fetcher:
    name: str  # the loader and its rank, for messages
    dataset: Any
    collate_fn: Callable[[Any], Any]
    listeners: Sequence[Any]
    settings: PassSettings
    worker: int | None = None  # set in a worker process, but not in a worker that is a thread
    collating: Callable[[Callable[[Any], Any], Any], Any] = _call  # runs `collate_fn`
    _held: list[tuple[Any, int]] | None = None

    def __getitem__(self, request: FetchRequest) -> Any:
        raise NotImplementedError

    def close(self) -> None:
        """In the rank, when its iterator is done with it."""

    def begin_pass(self, settings: PassSettings) -> None:
        if self.worker is not None:  # it has a copy of the dataset, which may have missed a call
            calls = zip(self.listeners, self.settings.epoch_calls, settings.epoch_calls, strict=False)
            if due := [(listener, new) for listener, old, new in calls if new is not None and new != old]:
                with SeededRng(settings.epoch_seed):
                    for listener, (args, kwargs) in due:
                        listener.set_epoch(*args, **kwargs)
        self.settings, self._held = settings, None

    def _held_generators(self, number: int) -> AbstractContextManager[None]:
        """Seeds them for one batch. They are looked up here, as a ``worker_init_fn`` may have made new ones."""
        if not (keys := self.settings.generator_keys):
            return nullcontext()
        if self._held is None:
            found = generators_in((self.dataset, self.collate_fn))
            self._held = [(generator, keys[path]) for path, generator in found.items() if path in keys]
        return generators.seeded([each for each, _ in self._held], [nth(key, number) >> 1 for _, key in self._held])

    def _note(self, error: Exception, what: str) -> None:
        add_note(error, f"While {what} of {self.name}.")


@dataclass(eq=False)
class IndexFetcher(Fetcher):
    batched: bool = True
    gather: Callable[[Any, Any], Any] | None = None
    threads: int = 0
    home: int | None = None  # the only thread that may swap the rank's generators, if others would race with it
    advice: str = BAD_SAMPLES_CURE
    _scope: SeededRng = field(default_factory=SeededRng)
    _threads: Threads | None = None

    def __getitem__(self, request: FetchRequest) -> Any:
        if request.settings is not None:
            self.begin_pass(request.settings)
            if self._threads is not None:
                self._threads.forget()
        if self.gather is not None and (batch := self.gather(self.dataset, request.indices)) is not None:
            return batch
        if self.worker is not None:
            seed_globals(request.seed)
        elif self.home is None or threading.get_ident() == self.home:
            self._scope.seed = request.seed
            with rng_lock, self._scope:
                return self._fetch(request)
        return self._fetch(request)

    def close(self) -> None:
        if self._threads is not None:
            self._threads.close()

    def _fetch(self, request: FetchRequest) -> Any:
        if self.gather is not None and isinstance(request.indices, np.ndarray):
            request = request._replace(indices=request.indices.tolist())
        if not self.settings.generator_keys:
            return self._load(request)
        with self._held_generators(request.number):
            return self._load(request)

    def _load(self, request: FetchRequest) -> Any:
        indices = request.indices
        if not self.batched:
            samples = self._sample(indices)
        elif self._has_getitems():
            samples = self._samples(indices)
        elif self.threads:
            samples = self._on_threads(request, self._sample)
        else:
            samples = [self._sample(index) for index in indices]
        return self._collated(samples, indices)

    def _collated(self, samples: Any, indices: Any) -> Any:
        try:
            return self.collating(self.collate_fn, samples)
        except Exception as error:
            self._note(error, f"collating {name_samples(indices)}")
            raise

    def _has_getitems(self) -> bool:
        source = self.dataset
        while is_torch_subset(source):
            source = source.dataset
        return bool(getattr(source, "__getitems__", None))

    def _on_threads(self, request: FetchRequest, load: Callable[[Any], Any]) -> list[Any]:
        if self._threads is None:
            self._threads = Threads(self.threads, load)
        return self._threads.load(request.indices, request.following)

    def _samples(self, indices: Any) -> Any:
        try:
            return self.dataset.__getitems__(indices)
        except Exception as error:
            self._note_loading(error, indices)
            raise

    def _sample(self, index: Any) -> Any:
        try:
            return self.dataset[index]
        except StopIteration as error:  # would pass for the end of the epoch, on this rank alone
            raise RuntimeError(f"The dataset of {self.name} raised StopIteration at {name_samples(index)}.") from error
        except Exception as error:
            self._note_loading(error, index)
            raise

    def _note_loading(self, error: Exception, indices: Any) -> None:
        self._note(error, f"loading {name_samples(indices)}")
        if self.advice and may_skip(error):
            add_note(error, self.advice)


class SeededIndices(list[Any]):
    """A batch of indices that carries its request to a `SampleFetcher`."""

    request: FetchRequest


@dataclass(eq=False)
class SampleFetcher(Fetcher):
    """For an iterator that is not torch's, and collates by itself: seeds each batch, and changes nothing else."""

    def samples(self, indices: Any) -> Any:
        scope: AbstractContextManager[None] = nullcontext()
        if isinstance(indices, SeededIndices):
            request = indices.request
            if request.settings is not None and request.settings != self.settings:
                self.begin_pass(request.settings)
            if self.worker is not None:
                seed_globals(request.seed)
            scope = self._held_generators(request.number)
        try:
            with scope:
                if getattr(self.dataset, "__getitems__", None):
                    return self.dataset.__getitems__(list(indices))
                return [self.dataset[index] for index in indices]
        except Exception as error:
            self._note(error, f"loading {name_samples(indices)}")
            raise


ENDED, PASSED = 0, -1  # in place of a number of samples


class Dropped:
    """Stands for a stream's short batch that ``drop_last`` discards."""


class StreamAnswer(NamedTuple):
    samples: int
    batch: Any = None
    saved: bytes | None = None  # the stream's state after it
    sources: Sequence[int] = ()  # of the items that a mix gave for it


@dataclass(eq=False)
class StreamFetcher(Fetcher):
    """Answers each request with its reader's next batch."""

    batch_size: int | None = None
    drop_last: bool = False
    persistent: bool = False
    _salt: int | None = None
    _pass: Iterator[StreamAnswer] | None = None

    def __getitem__(self, request: FetchRequest) -> StreamAnswer:
        if request.settings is not None:
            self._begin_reading(request.settings)
        assert self._pass is not None
        return next(self._pass, StreamAnswer(ENDED))

    def _begin_reading(self, settings: PassSettings) -> None:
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
                yield StreamAnswer(samples, batch, saved, sources)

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
                batch = (
                    Dropped()
                    if dropped
                    else self.collating(self.collate_fn, samples if self.batch_size else samples[0])
                )
            except Exception as error:
                where = " in one worker" * (self.worker is not None)
                self._note(error, f"reading the batch after {done} items{where}")
                raise
            done += len(samples)
            yield len(samples), batch
            if not full:
                return


def _first(items: Iterator[Any], count: int) -> list[Any]:
    """Unlike ``islice``, does not call ``iter`` again: a stream that is its own iterator would start over."""
    samples: list[Any] = []
    with suppress(StopIteration):
        for _ in range(count):
            samples.append(next(items))
    return samples
