"""Loads a batch around its bad samples. The result depends on the request and the pass alone, not on the worker."""

import errno
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import torch

from lightning_data.order.keys import derive_seed
from lightning_data.ranks.base import RankFailedError
from lightning_data.workers.errors import plain_index

NOWHERE = -1  # in place of the number of a sample
_NEVER_SKIPPED = (NameError, ImportError, SyntaxError, MemoryError, torch.cuda.OutOfMemoryError, RankFailedError)


def may_skip(error: Exception) -> bool:
    """Returns False for a bug in the code and for a lack of memory, which are not the sample's fault."""
    if isinstance(error, _NEVER_SKIPPED) or getattr(error, "errno", None) == errno.ENOMEM:
        return False
    return not (isinstance(error, RuntimeError) and _allocators_refusal() in re.sub(r"\d+", "", str(error)))


@cache
def _allocators_refusal() -> str:
    """Returns what this torch says, numbers aside, when the CPU has too little memory. It has no type for that."""
    try:
        torch.empty(2**62, dtype=torch.uint8, device="cpu")
    except RuntimeError as error:
        return re.sub(r"\d+", "", str(error).splitlines()[0])
    return "\0"


def key_of(index: Any) -> str:
    return repr(plain_index(index))


class Refill(Enum):
    """Says where the sample that replaces a bad one comes from. It is always one that the sampler yields."""

    NEVER = auto()  # the bad sample is left out
    FROM_ORDER = auto()  # from the epoch's first samples
    FROM_BATCH = auto()  # from the same batch, which a sampler has laid out by source, class or length
    FROM_LATER = auto()  # from later in the batch, since its earlier samples are longer and would not fit


@dataclass(frozen=True)
class BadSample:
    index: Any
    cause: str
    trace: str = ""

    @classmethod
    def of(cls, index: Any, error: Exception, prefix: str = "") -> "BadSample":
        cause = f"{prefix}{type(error).__name__}: {error}"[:1000]
        return cls(index, cause, "".join(traceback.format_exception(error)))


@dataclass
class Repair:
    """What was done about the bad samples of one batch."""

    bad: dict[str, BadSample] = field(default_factory=dict)  # by key
    indices: list[Any] = field(default_factory=list)  # of the samples that it now has
    places: list[int] = field(default_factory=list)  # for each of those, the place in the request that it fills
    refilled: list[int] = field(default_factory=list)  # which of its samples are replacements


class RepairedBatch(NamedTuple):
    """The result of a request that had bad samples."""

    batch: Any  # None if it has no sample left
    repair: Repair


@dataclass(frozen=True)
class SkipRules:
    """What a fetcher must know to skip bad samples. A worker process has them as they were when it started."""

    limit: int
    refill: Refill
    killers: dict[str, BadSample]  # by key, the samples that kill their worker, which are not tried again
    # By their number, batches in which a worker has died, with the place among its `candidates` that it was on.
    suspects: dict[int, int] = field(default_factory=dict)

    def attempt(self, load: Callable[[Any], Any], index: Any) -> Any:
        """Returns the sample, or a `BadSample`."""
        if self.killers and (killer := self.killers.get(key_of(index))):
            return killer
        try:
            return load(index)
        except Exception as error:
            if not may_skip(error):
                raise
            return BadSample.of(plain_index(index), error)


def candidates(indices: Sequence[Any], spares: Sequence[Any]) -> list[Any]:
    """Returns every index that may be loaded for a batch: its own, and then the spares."""
    return [*indices, *(chain.from_iterable(spares) if _are_batches(spares) else spares)]


def _are_batches(spares: Sequence[Any]) -> bool:
    return bool(spares) and type(spares[0]) is list


class SampleReplacer:
    """Loads the samples of one batch, and replaces the bad ones.

    ``spares`` are the first entries of the pass's order: indices, or a batch sampler's lists. ``mark`` is told which of
    the `candidates` is being loaded.
    """

    def __init__(
        self, rules: SkipRules, load: Callable[[Any], Any], mark: Callable[[int], None], spares: Sequence[Any]
    ) -> None:
        self._rules, self._load, self._mark, self._spares = rules, load, mark, spares
        self.repair, self.samples = Repair(), list[Any]()

    def load(self, indices: Sequence[Any], loaded: Sequence[Any] | None = None) -> None:
        """Fills ``samples`` and ``repair``. ``loaded`` has the result for each index, if they have been tried."""
        self._own, self._all = len(indices), candidates(indices, self._spares)
        self._load_run(range(self._own), loaded)
        if self._rules.refill is Refill.NEVER:
            return
        for run in self._spare_batches():
            if self.samples or self._over_limit():
                break
            self._load_run(run)
            self.repair.refilled = list(range(len(self.samples)))
        if self._over_limit():
            self.samples = []

    def _over_limit(self) -> bool:
        return len(self.repair.bad) > self._rules.limit

    def _try(self, place: int) -> Any:
        index = self._all[place]
        if self.repair.bad and (known := self.repair.bad.get(key_of(index))):
            return known
        self._mark(place)
        result = self._rules.attempt(self._load, index)
        self._mark(NOWHERE)
        return self._noted(result)

    def _noted(self, result: Any) -> Any:
        if isinstance(result, BadSample):
            self.repair.bad.setdefault(key_of(result.index), result)
        return result

    def _load_run(self, run: range, loaded: Sequence[Any] | None = None) -> None:
        results = list(map(self._try, run) if loaded is None else map(self._noted, loaded))
        for place, result in zip(run, results, strict=True):
            source = place
            for other in self._stand_ins(place, run) if isinstance(result, BadSample) else ():
                if self._over_limit():
                    break
                if not isinstance(result := self._try(source := other), BadSample):
                    self.repair.refilled.append(len(self.samples))
                    break
            if not isinstance(result, BadSample):
                self.samples.append(result)
                self.repair.indices.append(self._all[source])
                self.repair.places.append(place)

    def _stand_ins(self, place: int, run: range) -> Iterator[int]:
        later, earlier = range(place + 1, run.stop), range(place - 1, run.start - 1, -1)
        spares = () if _are_batches(self._spares) else self._rotated(range(self._own, len(self._all)), place)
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
        return self._rotated(runs, 0)

    def _rotated(self, choices: Sequence[Any], place: int) -> list[Any]:
        """Rotates the choices by the bad sample's index, so that different ones get different replacements."""
        first = derive_seed(key_of(self._all[place])) % len(choices) if choices else 0
        return [*choices[first:], *choices[:first]]
