"""The fetcher and the server that go on past bad samples. A sample that kills a worker twice in a row is bad too."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lightning_data.order.layout import is_batch
from lightning_data.randomness.global_rng import BatchRng
from lightning_data.workers.bad_samples.replacing import (
    NOWHERE,
    BadSample,
    RepairedBatch,
    SampleReplacer,
    SkipRules,
    candidates,
    key_of,
    may_skip,
)
from lightning_data.workers.config import FetchRequest, LoaderPass, WorkerConfig
from lightning_data.workers.errors import plain_index
from lightning_data.workers.fetchers import IndexFetcher
from lightning_data.workers.processes.deaths import DeathCount, WorkerDiedError
from lightning_data.workers.server import Server, ServerWrapper


def _as_list(indices: Any, batched: bool) -> list[Any]:
    return list(indices) if batched or is_batch(indices) else [indices]


def _like(request: Any, indices: list[Any]) -> Any:
    """Returns the indices in the type that the sampler gave ``request``."""
    if isinstance(request, torch.Tensor):
        return torch.as_tensor(plain_index(indices), dtype=request.dtype)
    return np.array(indices, request.dtype) if isinstance(request, np.ndarray) else indices


@dataclass(eq=False, kw_only=True)
class SkippingFetcher(IndexFetcher):
    """Answers a request that has bad samples with a `RepairedBatch`."""

    rules: SkipRules

    def _load(self, request: FetchRequest) -> Any:
        indices, suspect = _as_list(request.indices, self.batched), request.number in self.rules.suspects
        if self._loads_many(request.indices):
            return self._load_together(request, indices, suspect)
        replacer = self._replacer(self._sample, suspect)
        on_threads = self.threads and self.batched and not suspect
        replacer.load(indices, self._on_threads(request, self._attempt) if on_threads else None)
        return self._result(replacer, lambda _: replacer.samples if self.batched else replacer.samples[0])

    def _replacer(self, load: Callable[[Any], Any], suspect: bool) -> SampleReplacer:
        def mark(place: int) -> None:
            if self.status is not None:
                self.status.sample = place
                if suspect:  # each sample gets the whole `timeout`, so that only a stalled one is blamed
                    self.status.progress += 1

        return SampleReplacer(self.rules, load, mark, self.settings.spares)

    def _attempt(self, index: Any) -> Any:
        return self.rules.attempt(self._sample, index)

    def _loads_many(self, indices: Any) -> bool:
        """Returns whether one call of the dataset gives all samples, as a list of indices asks without a batch size."""
        return self.has_getitems() if self.batched else is_batch(indices)

    def _load_together(self, request: FetchRequest, indices: list[Any], suspect: bool) -> Any:
        def load(some: list[Any]) -> Any:
            return self._samples(some) if self.batched else self._sample(_like(request.indices, some))

        def load_good(good: list[Any]) -> Any:
            try:
                return load(good)
            except Exception as error:  # storage fails now and then, and each sample has just been loaded by itself
                if may_skip(error) and self.batched and all(type(each) is list for each in replacer.samples):
                    return [sample for each in replacer.samples for sample in each]
                raise

        if not suspect and not (self.rules.killers and any(key_of(each) in self.rules.killers for each in indices)):
            try:
                samples = (self._samples if self.batched else self._sample)(request.indices)
            except Exception as error:
                if not may_skip(error):
                    raise
            else:
                return self._collated(samples, indices)
        replacer = self._replacer(lambda index: load([index]), suspect)
        with BatchRng(request.seed):  # so that a batch that was only suspected gets the same draws
            replacer.load(indices)
        return self._result(replacer, load_good)

    def _result(self, replacer: SampleReplacer, samples: Callable[[list[Any]], Any]) -> Any:
        repair = replacer.repair
        batch = self._collated(samples(repair.indices), repair.indices) if replacer.samples else None
        return RepairedBatch(batch, repair) if repair.bad else batch


class SkipBadSamples(ServerWrapper):
    """Counts and reports what a `SkippingFetcher` has skipped, and finds the samples that kill workers."""

    def __init__(self, inner: Server, config: WorkerConfig, rules: SkipRules, batched: bool) -> None:
        super().__init__(inner)
        assert config.bad_samples is not None
        self._config, self._log, self._rules, self._batched = config, config.bad_samples, rules, batched

    def begin(self, loader_pass: LoaderPass, requests: Iterator[FetchRequest]) -> None:
        self._loader_pass, self._deaths = loader_pass, DeathCount(self._config)
        self._warnings: dict[int, str] = {}  # by batch, of deaths that a bad sample may yet explain
        self._rules.suspects.clear()
        self.inner.begin(loader_pass, requests)

    def take(self) -> tuple[FetchRequest, Any]:
        while True:
            request, result = self._take_despite_deaths()
            bad = result.repair.bad if isinstance(result, RepairedBatch) else {}
            if (warning := self._warnings.pop(request.number, None)) and self._rules.killers.keys().isdisjoint(bad):
                warnings.warn(warning, stacklevel=1)
            if not bad:
                return request, result
            self._log.add(result.repair)
            self._loader_pass.results.repairs[request.number] = result.repair
            if result.repair.indices:
                return request, result.batch

    def _take_despite_deaths(self) -> tuple[FetchRequest, Any]:
        while True:
            try:
                return self.inner.take()
            except WorkerDiedError as death:
                if death.request is None:
                    raise
                self._suspect(death.request, death)
                self._warnings[death.request.number] = self._deaths.add(death)

    def _suspect(self, request: FetchRequest, death: WorkerDiedError) -> None:
        """Has the batch loaded sample by sample. A second death on the same sample makes that one bad."""
        suspects = self._rules.suspects
        before, suspects[request.number] = suspects.get(request.number), death.sample
        if before == death.sample != NOWHERE:
            index = candidates(_as_list(request.indices, self._batched), self._loader_pass.settings.spares)[
                death.sample
            ]
            self._rules.killers[key_of(index)] = BadSample(plain_index(index), f"{death} each time")
            suspects[request.number] = NOWHERE
            self._deaths.forget(death.place())
