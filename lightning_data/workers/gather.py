"""Fetches a batch of a TensorDataset with one gather per tensor, where torch indexes and stacks row by row."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from lightning_data.workers.torch_names import collate_tensor_fn, default_collate_fn_map


def is_torch_subset(dataset: Any) -> bool:
    return (
        isinstance(dataset, Subset)
        and type(dataset).__getitem__ is Subset.__getitem__
        and getattr(dataset.__getitems__, "__func__", None) is Subset.__getitems__
    )


def can_gather(dataset: Any, collate_fn: Any) -> bool:
    """Returns whether every piece of code that a gather would bypass is torch's own."""
    while is_torch_subset(dataset):
        dataset = dataset.dataset
    return (
        collate_fn is default_collate
        and default_collate_fn_map[torch.Tensor] is collate_tensor_fn
        and isinstance(dataset, TensorDataset)
        and type(dataset).__getitem__ is TensorDataset.__getitem__
        and not hasattr(dataset, "__getitems__")
    )


def _to_device_of(index: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return index.to(tensor.device)


def gather(dataset: Any, indices: Any, move: Callable[..., torch.Tensor] = _to_device_of) -> list[torch.Tensor] | None:
    """Returns the collated batch, or None if it might differ from torch's, or if torch has an error to raise."""
    try:
        while isinstance(dataset, Subset):
            chosen, dataset = dataset.indices, dataset.dataset
            if isinstance(chosen, torch.Tensor | np.ndarray):
                indices = np.asarray(chosen)[np.asarray(indices)]
            else:
                indices = [chosen[i] for i in (indices.tolist() if isinstance(indices, np.ndarray) else indices)]
        rows = np.asarray(indices)
        if rows.dtype != np.int64 or rows.ndim != 1 or not all(map(is_simple, dataset.tensors)):
            return None
        index = torch.from_numpy(rows)
        return [tensor.index_select(0, move(index, tensor)) for tensor in dataset.tensors]
    except (IndexError, RuntimeError, TypeError, ValueError):
        return None


def is_simple(tensor: Any) -> bool:
    """Returns whether selecting rows of the tensor gives what stacking them would."""
    return (
        type(tensor) is torch.Tensor
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
        and (tensor.ndim < 4 or tensor.is_contiguous())  # stacking keeps a channels-last format
    )
