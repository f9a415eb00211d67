"""Loads a batch around its bad samples. The result depends on the request and the pass alone, not on the worker."""

import errno
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain
from typing import Any, NamedTuple

import torch

from lightning_data.order.keys import derive_seed
from lightning_data.ranks.base import RankFailedError

NOWHERE = -1
_NEVER_SKIPPED = (NameError, ImportError, SyntaxError, MemoryError, torch.cuda.OutOfMemoryError, RankFailedError)


def may_skip(error: Exception) -> bool:
    # torch has no type for a lack of memory on the CPU.
    no_memory = getattr(error, "errno", None) == errno.ENOMEM or "DefaultCPUAllocator" in str(error)
    return not (no_memory or isinstance(error, _NEVER_SKIPPED))


def plain_index(index: Any) -> Any:
    if type(index) is list:
        return list(map(plain_index, index))
    return index.tolist() if hasattr(index, "tolist") else index


def key_of(index: Any) -> str:
    return repr(plain_index(index))


class Refill(Enum):
    """Where the sample comes from that takes a bad one's place. Never from outside what the sampler yields."""

    NEVER = auto()  # it is left out
    FROM_ORDER = auto()  # the epoch's first samples
    FROM_BATCH = auto()  # a sampler has laid the batch out: by source, class or length
    FROM_LATER = auto()  # of the batch, whose earlier samples are longer and would not fit


@dataclass(frozen=True)
class Bad:
    index: Any
    cause: str
    trace: str = ""


@dataclass
class Repair:
    """What was done to one batch."""

    bad: dict[str, Bad] = field(default_factory=dict)  # by key
    indices: list[Any] = field(default_factory=list)  # of the samples that it now has
    places: list[int] = field(default_factory=list)  # for each of those, the place in the request that it fills
    refilled: list[int] = field(default_factory=list)  # places among those


class Mended(NamedTuple):
    """Travels in place of a batch."""

    batch: Any  # None if it has no sample left
    repair: Repair


@dataclass(frozen=True)
class Rules:
    """As of when the workers were started."""

    limit: int
    refill: Refill
    killers: Mapping[str, Bad]
    suspects: Collection[int]  # batches in which a worker has died. They are loaded sample by sample
    loading: Any  # for each worker, in shared memory: the place among its `candidates` of the sample that it is on

    def attempt(self, load: Callable[[Any], Any], index: Any) -> Any:
        """The sample, or a `Bad`."""
        if self.killers and (killer := self.killers.get(key_of(index))):
            return killer
        try:
            return load(index)
        except Exception as error:
            if not may_skip(error):
                raise
            cause = f"{type(error).__name__}: {error}"[:1000]
            return Bad(plain_index(index), cause, "".join(traceback.format_exception(error)))


def candidates(indices: Sequence[Any], spares: Sequence[Any]) -> list[Any]:
    """All that may be loaded for a batch."""
    return [*indices, *(chain.from_iterable(spares) if _are_batches(spares) else spares)]


def _are_batches(spares: Sequence[Any]) -> bool:
    return bool(spares) and type(spares[0]) is list


class SampleReplacer:
    """For one batch. ``spares`` are the first entries of the pass's order: indices, or a batch sampler's lists."""

    def __init__(self, rules: Rules, load: Callable[[Any], Any], worker: int | None, spares: Sequence[Any]) -> None:
        self._rules, self._load, self._worker, self._spares = rules, load, worker, spares
        self.repair, self.samples = Repair(), list[Any]()

    def load(self, indices: Sequence[Any], loaded: Sequence[Any] | None = None) -> None:
        """``loaded`` has a sample or a `Bad` for each index, if they have been tried."""
        self._own, self._all = len(indices), candidates(indices, self._spares)
        self._load_run(range(self._own), loaded)
        if self._rules.refill is Refill.NEVER:
            return
        for run in self._spare_batches():
            if self.samples or self._is_over():
                break
            self._load_run(run)
            self.repair.refilled = list(range(len(self.samples)))
        if self._is_over():
            self.samples = []

    def _is_over(self) -> bool:
        return len(self.repair.bad) > self._rules.limit

    def _try(self, place: int) -> Any:
        index = self._all[place]
        if self.repair.bad and (known := self.repair.bad.get(key_of(index))):
            return known
        self._mark(place)
        result = self._rules.attempt(self._load, index)
        self._mark(NOWHERE)
        return self._noted(result)

    def _mark(self, place: int) -> None:
        if self._worker is not None:
            self._rules.loading[self._worker] = place

    def _noted(self, result: Any) -> Any:
        if isinstance(result, Bad):
            self.repair.bad.setdefault(key_of(result.index), result)
        return result

    def _load_run(self, run: range, loaded: Sequence[Any] | None = None) -> None:
        results = list(map(self._try, run) if loaded is None else map(self._noted, loaded))
        for place, result in zip(run, results, strict=True):
            source = place
            for other in self._stand_ins(place, run) if isinstance(result, Bad) else ():
                if self._is_over():
                    break
                if not isinstance(result := self._try(source := other), Bad):
                    self.repair.refilled.append(len(self.samples))
                    break
            if not isinstance(result, Bad):
                self.samples.append(result)
                self.repair.indices.append(self._all[source])
                self.repair.places.append(place)

    def _stand_ins(self, place: int, run: range) -> Iterator[int]:
        later, earlier = range(place + 1, run.stop), range(place - 1, run.start - 1, -1)
        spares = () if _are_batches(self._spares) else self._turned(range(self._own, len(self._all)), place)
        ways = {
            Refill.NEVER: (),
            Refill.FROM_ORDER: (spares, later, earlier),
            Refill.FROM_BATCH: (later, earlier, spares),
            Refill.FROM_LATER: (later,),
        }
        return chain.from_iterable(ways[self._rules.refill])

    def _spare_batches(self) -> list[range]:
        runs, start = [], self._own
        for batch in self._spares if not self.samples and _are_batches(self._spares) else ():
            runs.append(range(start, start := start + len(batch)))
        return self._turned(runs, 0)

    def _turned(self, choices: Sequence[Any], place: int) -> list[Any]:
        """So that different bad samples get different stand-ins."""
        first = derive_seed(key_of(self._all[place])) % len(choices) if choices else 0
        return [*choices[first:], *choices[:first]]
