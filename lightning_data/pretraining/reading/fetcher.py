"""Runs one reader's stages, in a worker or in the rank itself, and answers each request with a batch."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from lightning_data.objects.notes import add_note
from lightning_data.order.keys import derive_seed, nth
from lightning_data.pretraining.files.events import ReaderEvents
from lightning_data.pretraining.reading.stages import Names, Reading, Stage, counted_mix, transforms_in
from lightning_data.pretraining.reading.states import SEEDS, seeds_in, seeds_state
from lightning_data.randomness.global_rng import BatchRng, rng_lock, seed_globals
from lightning_data.workers.bad_samples.replacing import BadSample, key_of, may_skip
from lightning_data.workers.config import FetchRequest, PassSettings, ReaderState
from lightning_data.workers.fetchers import ENDED, PASSED, Dropped, Fetcher
from lightning_data.workers.held_generators import HeldGenerators


@dataclass
class Findings:
    """What a reader has met while it made one batch. The rank acts on it when that batch is taken."""

    bad: dict[str, BadSample] = field(default_factory=dict)  # by key
    left_out: list[int | str] = field(default_factory=list)  # each bad item's number, or `REST`, as often as it came
    warnings: list[str] = field(default_factory=list)
    repeating: list[Names] = field(default_factory=list)  # the sources in which it has gone past the first pass
    first_items: dict[str, int] = field(default_factory=dict)  # a digest for each shared file that it has opened


# The number of samples or `ENDED` or `PASSED`, the batch, what has changed in the reader's state, the source of each
# sample, and any findings. It is a plain tuple, since that is shorter to send.
Answer = tuple[int, Any, ReaderState, list[int], Findings | None]


class _TooManyBadSamplesError(BaseException):
    """Ends a batch early, so that the rank hears of them. No stage may take it for the failure of a file."""


class _Log:
    def __init__(self, limit: int, advice: str) -> None:
        self.limit, self.advice = limit, advice
        self.findings = Findings()
        self.held: HeldGenerators | None = None

    def take(self) -> Findings | None:
        findings, self.findings = self.findings, Findings()
        return None if findings == self.findings else findings


class _SourceEvents(ReaderEvents):
    """Notes the events of one stage in a reader's log."""

    def __init__(self, log: _Log, names: Names) -> None:
        self._log, self._names = log, names

    def transform(self, function: Callable[[Any], Any], item: Any) -> Any:
        return function(item) if self._log.held is None else self._log.held.load(function, item)

    def failed(self, error: Exception, sample: tuple[Any, ...], doing: str) -> None:
        log = self._log
        if not (log.limit and may_skip(error)):
            add_note(error, f"While {doing}. {log.advice if may_skip(error) else ''}".rstrip())
            raise error
        index = (*self._names, *sample)
        log.findings.bad[key_of(index)] = BadSample.of(index, error, f"while {doing}, ")
        log.findings.left_out.append(sample[-1])
        if len(log.findings.bad) > log.limit:
            raise _TooManyBadSamplesError

    def warn(self, message: str) -> None:
        if message not in self._log.findings.warnings:
            self._log.findings.warnings.append(message)

    def repeating(self) -> None:
        self._log.findings.repeating.append(self._names)

    def shared_file_began(self, name: Any, digest: int) -> None:
        self._log.findings.first_items[" of the source ".join(map(repr, (name, *self._names[::-1])))] = digest


@dataclass(eq=False, kw_only=True)
class FilesFetcher(Fetcher):
    root: Stage
    batch_size: int | None
    drop_last: bool
    max_bad_samples: int
    advice: str  # added to the errors that `max_bad_samples` would skip
    _pass: Generator[Answer, None, None] | None = None

    def fetch(self, request: FetchRequest) -> Answer:
        if request.settings is not None:
            self.close()
            self.begin_pass(request.settings)
            self._pass = self._answers(request.settings, request.number)
        assert self._pass is not None
        return next(self._pass, (ENDED, None, {}, [], None))

    def close(self) -> None:
        if self._pass is not None:
            self._pass.close()  # and with it the user's open files

    def _answers(self, settings: PassSettings, worker: int) -> Generator[Answer, None, None]:
        """Yields one pass's answers. Workers get requests in turn, so the number of its first one is the worker's."""
        assert settings.readers is not None
        if worker < settings.readers.turn:
            yield PASSED, None, {}, [], None
        state, log = settings.readers.workers[worker], _Log(self.max_bad_samples, self.advice)
        reading = Reading(state, partial(_SourceEvents, log), counted=counted_mix(self.root))
        items, (seed, number), scope = self.root.open(reading), seeds_in(state), BatchRng()
        log.held = self._held_generators(settings.generator_keys, seed)
        samples = size = self.batch_size or 1
        while samples == size:
            scope.seed, number = nth(seed, number), number + 1
            try:
                with nullcontext() if log.held is None else log.held.batch(number):
                    samples, batch = self._seeded_batch(items, scope)
            except _TooManyBadSamplesError:
                samples, batch = ENDED, None
            now = {key: take() for key, take in reading.states.items()} | {SEEDS: seeds_state(seed, number)}
            yield samples, batch, _changes(state, now), list(reading.drawn), log.take()
            state = now
            reading.drawn.clear()

    def _held_generators(self, digests: Mapping[str, int], seed: int) -> HeldGenerators | None:
        keys = {path: derive_seed(digest, seed) for path, digest in digests.items()}
        return HeldGenerators(transforms_in(self.root), self.collate_fn, keys, self.draws, False) if keys else None

    def _seeded_batch(self, items: Iterator[Any], scope: BatchRng) -> tuple[int, Any]:
        if self.worker is not None:
            seed_globals(scope.seed)
            return self._batch(items)
        with rng_lock, scope:
            return self._batch(items)

    def _batch(self, items: Iterator[Any]) -> tuple[int, Any]:
        try:
            samples = list(islice(items, self.batch_size or 1))
            if not samples or (self.drop_last and len(samples) < (self.batch_size or 1)):
                return len(samples), Dropped()
            return len(samples), self.collate(samples if self.batch_size else samples[0])
        except Exception as error:
            self.note(error, "reading a batch")
            raise


def _changes(before: ReaderState, now: ReaderState) -> ReaderState:
    """Returns the parts of a state that differ. The large ones seldom do."""
    return {key: {name: each for name, each in own.items() if each != before[key][name]} for key, own in now.items()}
