"""Streams' own ways to split, with which a rank does not read what it would throw away."""

import copy
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any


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
    twin.pipeline = list(stream.pipeline)
    for name in ("single_node_only", "split_by_node"):
        if name in names:
            twin.pipeline[names.index(name)] = _EveryNth(rank, replicas)
            return twin
    if names.index("split_by_worker") != 1:  # a stage that we do not know may split already
        return None
    twin.pipeline.insert(1, _EveryNth(rank, replicas))
    return twin


@dataclass
class _EveryNth:
    start: int
    step: int

    def __call__(self, shards: Iterator[Any]) -> Iterator[Any]:
        return islice(shards, self.start, None, self.step)


def has_shard_method(stream: object) -> bool:
    """Whether ``stream.shard(num_shards=..., index=...)`` is there to give any one of a number of parts."""
    method = getattr(stream, "shard", None)
    return inspect.ismethod(method) and {"num_shards", "index"} <= inspect.signature(method).parameters.keys()
