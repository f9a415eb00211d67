"""Streams' own ways to split, with which a rank does not read what it would throw away."""

import inspect
from collections.abc import Callable
from typing import Any

from lightning_data.loaders.streams import hugging_face, webdataset


def is_split_throughout(stream: object) -> bool:
    """Streams such as litdata's are told the loader's shape, split themselves, and cannot be wrapped."""
    return all(hasattr(type(stream), name) for name in ("set_num_workers", "set_batch_size"))


def split_over_ranks(stream: Any, rank: int, replicas: int, seed: Callable[[], int]) -> Any:
    """This rank's part of a stream that splits itself over workers, or None if it offers no way.

    ``seed`` gives the pass's seed, which is the same for all readers.
    """
    if hugging_face.is_stream(stream):
        return hugging_face.split(stream, rank, replicas)
    return webdataset.split(stream, rank, replicas, seed)


def is_one_pass_over_files(stream: Any) -> bool:
    """Whether a webdataset pipeline ends by itself, as one that repeats or resamples does not."""
    return getattr(stream, "repetitions", None) == 1 and not hasattr(stream.pipeline[0], "nshards")


def has_shard_method(stream: object) -> bool:
    """Whether ``stream.shard(num_shards=..., index=...)`` is there to give any one of a number of parts."""
    method = getattr(stream, "shard", None)
    return inspect.ismethod(method) and {"num_shards", "index"} <= inspect.signature(method).parameters.keys()
