"""Streams' own ways to split, with which a rank does not read what it would throw away."""

import copy
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import Dataset

_RUNS = 1_000_003  # of a stage in one epoch, if its pipeline repeats


def is_split_throughout(stream: object) -> bool:
    """Streams such as litdata's are told the loader's shape, split themselves, and cannot be wrapped."""
    return all(hasattr(type(stream), name) for name in ("set_num_workers", "set_batch_size"))


def split_over_ranks(stream: Any, rank: int, replicas: int) -> Any:
    """This rank's part of a stream that splits itself over workers, or None if it offers no way."""
    if getattr(sys.modules.get("datasets"), "IterableDataset", None) in type(stream).__mro__:
        if stream._distributed or replicas == 1:  # Hugging Face does not tell in public whether it has been split
            return stream
        from datasets.distributed import split_dataset_by_node

        return split_dataset_by_node(stream, rank, replicas)
    if isinstance(getattr(stream, "pipeline", None), list) and hasattr(stream, "compose"):
        return _split_pipeline(stream, rank, replicas)
    return None


def _split_pipeline(stream: Any, rank: int, replicas: int) -> Any:
    """A webdataset pipeline. Its own `split_by_node` is replaced too: in a spawned worker it finds no ranks."""
    names = [getattr(stage, "__name__", "") for stage in stream.pipeline]
    if "split_by_worker" not in names:
        return None
    twin = copy.copy(stream)
    twin.pipeline = [copy.copy(stage) if _counts_runs(stage) else stage for stage in stream.pipeline]
    split = _EveryNth(rank, replicas, [(stage, stage.epoch) for stage in filter(_counts_runs, twin.pipeline)])
    for name in ("single_node_only", "split_by_node"):
        if name in names:
            twin.pipeline[names.index(name)] = split
            return twin
    if names.index("split_by_worker") != 1:  # a stage that we do not know may split already
        return None
    twin.pipeline.insert(1, split)
    return twin


def is_one_pass_over_files(stream: Any) -> bool:
    """Whether a webdataset pipeline ends by itself, as one that repeats or resamples does not."""
    return getattr(stream, "repetitions", None) == 1 and not hasattr(stream.pipeline[0], "nshards")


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


def has_shard_method(stream: object) -> bool:
    """Whether ``stream.shard(num_shards=..., index=...)`` is there to give any one of a number of parts."""
    method = getattr(stream, "shard", None)
    return inspect.ismethod(method) and {"num_shards", "index"} <= inspect.signature(method).parameters.keys()
