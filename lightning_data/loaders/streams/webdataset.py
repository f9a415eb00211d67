"""Splits webdataset's pipelines by archives, in an order that all ranks and workers agree on."""

import copy
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from itertools import islice, takewhile
from typing import Any

from torch.utils.data import ChainDataset, Dataset, IterableDataset

from lightning_data.objects.copies import shallow_copy
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.order.keys import derive_seed

_RUNS = 1_000_003  # of a stage in one epoch, if its pipeline repeats
_NODE_SPLITS = ("single_node_only", "split_by_node")
_COMPARED = 64  # archives


def is_pipeline(stream: object) -> bool:
    return isinstance(getattr(stream, "__dict__", {}).get("pipeline"), list) and hasattr(stream, "compose")


def _is_mixer(stream: object) -> bool:
    iterate = getattr(type(stream), "__iter__", None)
    return iterate is ChainDataset.__iter__ or getattr(iterate, "__module__", None) == "webdataset.mix"


def split(stream: Any, rank: int, replicas: int, seed: Callable[[], int]) -> Any:
    """A copy that gives this rank's part, or None. Its own `split_by_node` finds no ranks in a spawned worker."""
    if _is_mixer(stream) and isinstance(stream.datasets, list | tuple):
        members = [split(member, rank, replicas, seed) for member in stream.datasets]
        twin = copy.copy(stream)
        twin.datasets = members
        return twin if members and all(member is not None for member in members) else None
    if not is_pipeline(stream):
        return None
    names, twin = [getattr(stage, "__name__", "") for stage in stream.pipeline], shallow_copy(stream)
    stages = twin.pipeline = [copy.copy(stage) if _counts_runs(stage) else stage for stage in stream.pipeline]
    if "split_by_worker" not in names:
        listing = [stages[0], *takewhile(lambda stage: _is_shuffle(stage) or _splits(stage), stages[1:])]
        if hasattr(stages[0], "urls") and any(map(_is_unseeded, listing)):  # readers could not take turns at its items
            stages.insert(len(listing), import_module("webdataset").split_by_worker)
            return split(twin, rank, replicas, seed)
        stages[0] = split(stages[0], rank, replicas, seed)
        return None if stages[0] is None else twin
    last_split = max(at for at, stage in enumerate(stages) if _splits(stage))
    unseeded = [at for at in range(last_split) if _is_unseeded(stages[at])]
    for at in unseeded:
        stages[at] = _SeededStage(stages[at], seed, at)
    by_rank = _EveryNth(rank, replicas, [(stage, stage.epoch) for stage in filter(_counts_runs, stages)])
    by_worker = names.index("split_by_worker")
    if own := [at for at, name in enumerate(names) if name in _NODE_SPLITS]:
        stages[own[0]] = by_rank
    elif all(map(_is_shuffle, stream.pipeline[1:by_worker])):
        stages.insert(by_worker, by_rank)
    else:  # a stage that we do not know may split already
        return None
    return twin


def archive_order(stream: Any) -> int | None:
    """A digest of the first archives that a pipeline splits, if they come from a plain list."""
    stages = list(takewhile(lambda stage: not _splits(stage), stream.pipeline))
    source = stages[0].stage if stages and isinstance(stages[0], _SeededStage) else next(iter(stages), None)
    listed = isinstance(source, list) or type(source).__name__ == "SimpleShardList"
    if not listed or len(stages) == len(stream.pipeline):
        return None
    twin = shallow_copy(stream)
    twin.pipeline = list(map(copy.copy, stages))
    return fingerprint(list(islice(twin.iterator1(), _COMPARED)))


def _splits(stage: object) -> bool:
    return isinstance(stage, _EveryNth) or getattr(stage, "__name__", "") in (*_NODE_SPLITS, "split_by_worker")


def _is_shuffle(stage: object) -> bool:
    return getattr(getattr(stage, "f", None), "__name__", "") == "_shuffle" or type(stage).__name__ == "detshuffle"


def _is_unseeded(stage: Any) -> bool:
    """A shuffle without a seed, or a list of archives with ``seed=True``, which stands for the time."""
    if _is_shuffle(stage) and hasattr(stage, "kw"):
        return stage.kw.get("seed") is None and len(stage.args) < 3
    return hasattr(stage, "urls") and isinstance(getattr(stage, "seed", None), float)


@dataclass(eq=False)
class _SeededStage:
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
    """Stages such as `detshuffle` take the number of their runs for the epoch. A resume or a new worker resets that."""
    return isinstance(getattr(stage, "epoch", None), int) and not hasattr(stage, "set_epoch")


@dataclass(eq=False)
class _EveryNth(Dataset[Any]):
    """A stage. It is a `Dataset` because those, at any depth, are told the epoch."""

    start: int
    step: int
    counters: list[tuple[Any, int]]  # stages that count their runs, and where each began

    def set_epoch(self, epoch: int) -> None:
        for stage, first in self.counters:
            stage.epoch = first + epoch * _RUNS

    def __call__(self, shards: Iterator[Any]) -> Iterator[Any]:
        return islice(shards, self.start, None, self.step)
