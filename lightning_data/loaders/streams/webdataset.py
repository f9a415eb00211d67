"""Splits webdataset's pipelines by archives, in an order that all ranks and workers agree on."""

import copy
import random
import sys
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

from torch.utils.data import ChainDataset, Dataset, IterableDataset

from lightning_data.objects.copies import shallow_copy
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.order.keys import derive_seed

_RUNS = 1_000_003  # the most runs of a stage in one epoch, if its pipeline repeats
_COMPARED = 64  # archives whose order the readers compare


def _wds() -> Any:
    """Returns the library if the user has imported it, and None otherwise."""
    return sys.modules.get("webdataset")


def is_pipeline(stream: object) -> bool:
    return getattr(_wds(), "DataPipeline", None) in type(stream).__mro__


def is_one_pass(stream: Any) -> bool:
    """Returns whether a stream is a pipeline that ends by itself, as one that repeats or resamples does not."""
    return is_pipeline(stream) and stream.repetitions == 1 and not hasattr(stream.pipeline[0], "nshards")


def _joins_streams(stream: object) -> bool:
    kinds = (ChainDataset, getattr(_wds(), "RandomMix", ChainDataset), getattr(_wds(), "RoundRobin", ChainDataset))
    return getattr(type(stream), "__iter__", None) in [kind.__iter__ for kind in kinds]


def split(stream: Any, rank: int, replicas: int, seed: Callable[[], int]) -> Any:
    """Returns a copy of the stream that gives this rank's archives, or None if it cannot be split by archives.

    The library's `split_by_node` is replaced, since it finds no ranks in a spawned worker. ``seed`` gives the pass's
    seed, which is the same for all readers.
    """
    if _joins_streams(stream) and isinstance(stream.datasets, list | tuple):
        members = [split(member, rank, replicas, seed) for member in stream.datasets]
        twin = copy.copy(stream)
        twin.datasets = members
        return twin if members and all(member is not None for member in members) else None
    if not is_pipeline(stream):
        return None
    twin = shallow_copy(stream)
    stages = twin.pipeline = [copy.copy(stage) if _counts_runs(stage) else stage for stage in stream.pipeline]
    by_worker = next((at for at, stage in enumerate(stages) if _splits_workers(stage)), None)
    if by_worker is None:
        listing = [stages[0], *takewhile(lambda stage: _is_shuffle(stage) or _splits(stage), stages[1:])]
        if hasattr(stages[0], "urls") and any(map(_is_unseeded, listing)):  # readers could not take turns at its items
            stages.insert(len(listing), _wds().split_by_worker)
            return split(twin, rank, replicas, seed)
        stages[0] = split(stages[0], rank, replicas, seed)
        return None if stages[0] is None else twin
    last_split = max(at for at, stage in enumerate(stages) if _splits(stage))
    for at in range(last_split):
        if _is_unseeded(stages[at]):
            stages[at] = _SeededStage(stages[at], seed, at)
    by_rank = _EveryNth(rank, replicas, [(stage, stage.epoch) for stage in filter(_counts_runs, stages)])
    if by_node := [at for at, stage in enumerate(stages) if _splits_nodes(stage)]:
        stages[by_node[0]] = by_rank
    elif all(map(_is_shuffle, stream.pipeline[1:by_worker])):
        stages.insert(by_worker, by_rank)
    else:  # a stage that we do not know may split already
        return None
    return twin


def archive_order(stream: Any) -> int | None:
    """Returns a digest of the first archives that a pipeline splits, if they come from a list of known length."""
    stages = list(takewhile(lambda stage: not _splits(stage), stream.pipeline))
    source = stages[0].stage if stages and isinstance(stages[0], _SeededStage) else next(iter(stages), None)
    listed = isinstance(source, list) or (hasattr(source, "urls") and isinstance(source, Sized))
    if not listed or len(stages) == len(stream.pipeline):
        return None
    twin = shallow_copy(stream)
    twin.pipeline = list(map(copy.copy, stages))
    return fingerprint(list(islice(twin.iterator1(), _COMPARED)))


# These two go by name: users copy the library's functions into their own code, and a second split would lose samples.


def _splits_nodes(stage: object) -> bool:
    return getattr(stage, "__name__", "") in ("split_by_node", "single_node_only")


def _splits_workers(stage: object) -> bool:
    return getattr(stage, "__name__", "") == "split_by_worker"


def _splits(stage: object) -> bool:
    return isinstance(stage, _EveryNth) or _splits_nodes(stage) or _splits_workers(stage)


def _is_shuffle(stage: object) -> bool:
    return getattr(stage, "f", None) is _wds().shuffle.f or isinstance(stage, _wds().detshuffle)


def _is_unseeded(stage: Any) -> bool:
    """Returns whether it is a shuffle without a seed, or a list of archives that ``seed=True`` seeds by the clock."""
    if _is_shuffle(stage) and hasattr(stage, "kw"):
        return stage.kw.get("seed") is None and len(stage.args) < 3
    return hasattr(stage, "urls") and isinstance(getattr(stage, "seed", None), float)


@dataclass(eq=False)
class _SeededStage:
    """Runs an unseeded stage under a seed that all readers share."""

    stage: Any
    seed: Callable[[], int]
    place: int
    _runs: tuple[int, int] = (0, 0)  # the pass's seed, and how often the stage has run with it

    def __call__(self, *source: Iterator[Any]) -> Iterator[Any]:
        seed = self.seed()
        self._runs = seed, self._runs[1] + 1 if self._runs[0] == seed else 0
        stage, own = copy.copy(self.stage), derive_seed(*self._runs, self.place)
        if isinstance(stage, IterableDataset):
            vars(stage)["seed"] = own
            return iter(stage)
        stage.kw = {**stage.kw, "rng": random.Random(own)}
        return stage(*source)


def _counts_runs(stage: object) -> bool:
    """Returns whether a stage takes the count of its runs for the epoch, which a resume or a new worker resets."""
    return isinstance(getattr(stage, "epoch", None), int) and not hasattr(stage, "set_epoch")


@dataclass(eq=False)
class _EveryNth(Dataset[Any]):
    """A stage that keeps one rank's archives. It is a `Dataset`, so that it is told the epoch at any depth."""

    start: int
    step: int
    counters: list[tuple[Any, int]]  # stages that count their runs, and where each began

    def set_epoch(self, epoch: int) -> None:
        for stage, first in self.counters:
            stage.epoch = first + epoch * _RUNS

    def __call__(self, shards: Iterator[Any]) -> Iterator[Any]:
        return islice(shards, self.start, None, self.step)
