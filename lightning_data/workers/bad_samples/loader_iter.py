"""The iterator over indexable data that may have bad samples. One that kills a worker twice in a row is bad."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lightning_data.order.layout import is_batch
from lightning_data.randomness.global_rng import SeededRng
from lightning_data.workers.ahead import AheadLoaderIter
from lightning_data.workers.bad_samples.ledger import BadSampleLog
from lightning_data.workers.bad_samples.mending import (
    NOWHERE,
    Bad,
    Mended,
    Rules,
    SampleReplacer,
    candidates,
    key_of,
    may_skip,
    plain_index,
)
from lightning_data.workers.config import Delivery, FetchRequest
from lightning_data.workers.fetchers import Fetcher, FetcherParts, IndexFetcher
from lightning_data.workers.indexed import IndexedLoaderIter
from lightning_data.workers.processes.pool import WorkerDiedError
from lightning_data.workers.processes.worker import IDLE


def _as_list(indices: Any, batched: bool) -> list[Any]:
    return list(indices) if batched or is_batch(indices) else [indices]


def _like(request: Any, indices: list[Any]) -> Any:
    """In the type that the sampler gives the dataset."""
    if isinstance(request, torch.Tensor):
        return torch.as_tensor(plain_index(indices), dtype=request.dtype)
    return np.array(indices, request.dtype) if isinstance(request, np.ndarray) else indices


@dataclass(eq=False, kw_only=True)
class MendingFetcher(IndexFetcher):
    rules: Rules
    advice: str = ""

    def _load(self, request: FetchRequest) -> Any:
        indices, suspect = _as_list(request.indices, self.batched), request.number in self.rules.suspects
        if self._loads_many(request.indices):
            return self._load_together(request, indices, suspect)
        mending = SampleReplacer(self.rules, self._sample, self.worker, self.settings.spares)
        on_threads = self.threads and self.batched and not suspect
        mending.load(indices, self._on_threads(request, self._attempt) if on_threads else None)
        return self._result(mending, lambda _: mending.samples if self.batched else mending.samples[0])

    def _attempt(self, index: Any) -> Any:
        return self.rules.attempt(self._sample, index)

    def _loads_many(self, indices: Any) -> bool:
        """Whether one call of the dataset gives all samples. Without a batch size, a list of indices asks for that."""
        return self._has_getitems() if self.batched else is_batch(indices)

    def _load_together(self, request: FetchRequest, indices: list[Any], suspect: bool) -> Any:
        def load(some: list[Any]) -> Any:
            return self._samples(some) if self.batched else self._sample(_like(request.indices, some))

        def load_mended(good: list[Any]) -> Any:
            try:
                return load(good)
            except Exception as error:  # storage fails now and then, and each sample has just been loaded by itself
                if may_skip(error) and self.batched and all(type(each) is list for each in mending.samples):
                    return [sample for each in mending.samples for sample in each]
                raise

        if not suspect and not (self.rules.killers and any(key_of(each) in self.rules.killers for each in indices)):
            try:
                samples = (self._samples if self.batched else self._sample)(request.indices)
            except Exception as error:
                if not may_skip(error):
                    raise
            else:
                return self._collated(samples, indices)
        mending = SampleReplacer(self.rules, lambda index: load([index]), self.worker, self.settings.spares)
        with SeededRng(request.seed):  # so that a batch that was only suspected gets the same draws
            mending.load(indices)
        return self._result(mending, load_mended)

    def _result(self, mending: SampleReplacer, samples: Callable[[list[Any]], Any]) -> Any:
        repair = mending.repair
        batch = self._collated(samples(repair.indices), repair.indices) if mending.samples else None
        return Mended(batch, repair) if repair.bad else batch


class MendingLoaderIter(IndexedLoaderIter):
    _cure = ""

    def start(self) -> None:
        self._suspects: dict[int, int] = {}  # by batch, the place of the sample that its latest worker died on
        self._untold: dict[int, str] = {}  # deaths that a bad sample may yet explain
        super().start()

    @property
    def _ledger(self) -> BadSampleLog:
        assert self._config.ledger is not None
        return self._config.ledger

    def _new_fetcher(self, parts: FetcherParts) -> Fetcher:
        self._rules = self._ledger.rules(self._parts.num_workers, self._suspects)
        return MendingFetcher(*parts, **self._fetching(), rules=self._rules)

    def _progress(self) -> object:
        """In a batch that has timed out once, each sample gets the whole time, so that only a stalled one is blamed."""
        assert self._worker is not None
        out, fetching = self._requests.out, list(self._worker.fetching)
        if out and out[0].number in self._suspects and out[0].number in fetching:
            return self._rules.loading[fetching.index(out[0].number)]
        return None

    def _deliver(self, request: FetchRequest, result: Any) -> Delivery | None:
        killed = isinstance(result, Mended) and not self._ledger.killers.keys().isdisjoint(result.repair.bad)
        if (message := self._untold.pop(request.number, None)) and not killed:
            warnings.warn(message, stacklevel=1)
        if not isinstance(result, Mended):
            return Delivery(result)
        self._ledger.enter(result.repair)
        self._pass.results.repairs[request.number] = result.repair
        return Delivery(result.batch) if result.repair.indices else None

    def _recover(self, death: WorkerDiedError) -> tuple[int, str]:
        assert self._worker is not None
        places = {self._worker.fetching[worker]: self._rules.loading[worker] for worker in death.workers}
        number, where = super()._recover(death)
        if number != IDLE:
            before, self._suspects[number] = self._suspects.get(number), places[number]
            if before == places[number] != NOWHERE:
                self._mark_fatal(number, death)
        return number, where

    def _mark_fatal(self, number: int, death: WorkerDiedError) -> None:
        request = next(each for each in self._requests.out if each.number == number)
        index = candidates(_as_list(request.indices, self._batched), self._pass.settings.spares)[self._suspects[number]]
        self._ledger.killers[key_of(index)] = Bad(plain_index(index), f"{death} each time")
        self._suspects[number] = NOWHERE
        del self._deaths[number]

    def _tell_of_death(self, culprit: int, message: str) -> None:
        if culprit == IDLE:
            super()._tell_of_death(culprit, message)
        else:
            self._untold[culprit] = message


class MendingAheadLoaderIter(MendingLoaderIter, AheadLoaderIter):
    pass
