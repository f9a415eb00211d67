"""Digests an indexable dataset, so that ranks and resumed runs notice when they hold another."""

from typing import Any

import numpy as np
from torch.utils.data import Subset

from lightning_data.loaders.fixed_seeds import FixedSeeds
from lightning_data.loaders.integers import dataset_integers
from lightning_data.loaders.seeds import LoaderSeeds
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.parts import datasets_in

_MANY, _SAMPLE = 2**16, 2**12  # of more than `_MANY` indices, only about `_SAMPLE` are digested


def digests_of(dataset: object, seeds: LoaderSeeds) -> dict[str, Any]:
    """Returns the digests that checkpoints hold. Of large data they are sampled, except in format version 1."""
    sampled = not isinstance(seeds, FixedSeeds)
    parts = datasets_in(dataset, sampled=sampled)
    return {"subsets": subset_digest(parts, sampled), "dataset_integers": dataset_integers(parts)}


def subset_digest(parts: list[Any], sampled: bool) -> int | None:
    indices = [part.indices for part in parts if isinstance(part, Subset)]
    # Checkpoints hold it and refuse a change, so it keeps the method with which they were first written.
    return fingerprint([_array(each, sampled) for each in indices], version=2) if indices else None


def _array(indices: Any, sampled: bool) -> Any:
    if sampled and len(indices) > _MANY:
        indices = [indices[at] for at in range(0, len(indices), len(indices) // _SAMPLE)]
    return np.arange(indices.start, indices.stop, indices.step) if type(indices) is range else np.asarray(indices)
