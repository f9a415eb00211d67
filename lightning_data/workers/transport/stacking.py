"""Does the work of ``default_collate`` in a worker, and stacks large tensors straight into slabs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lightning_data.memory.views import is_plain
from lightning_data.workers.torch_names import (
    collate,
    collate_numpy_array_fn,
    collate_tensor_fn,
    default_collate_fn_map,
)
from lightning_data.workers.transport.slabs import Slab, SlabSupply

LARGE = 2**17  # bytes from which data is used where it lies instead of being copied out
MOST_SLABS = 32  # that one batch's tensors get for themselves


class Stacker:
    def __init__(self, supply: SlabSupply) -> None:
        self._supply = supply
        self.stacked: dict[int, Slab] = {}  # by address, since the last batch was sent
        if default_collate_fn_map[torch.Tensor] is collate_tensor_fn:
            default_collate_fn_map[torch.Tensor] = _stack_privately

    def collate(self, samples: Any) -> Any:
        return collate(samples, collate_fn_map={kind: self._handler(fn) for kind, fn in default_collate_fn_map.items()})

    def _handler(self, registered: Callable[..., Any]) -> Callable[..., Any]:
        """Replaces torch's handler of tensors. A handler of the user's gets torch's table, and so sees no slab."""
        if registered is _stack_privately:
            return self._stack
        return registered if registered is collate_numpy_array_fn else partial(_with_torchs_table, registered)

    def _stack(self, tensors: Any, *, collate_fn_map: Any = None) -> Any:
        first, count = tensors[0], len(tensors)
        if not is_plain(first) or count * first.nbytes < LARGE or len(self.stacked) >= MOST_SLABS:
            return _stack_privately(tensors, collate_fn_map=collate_fn_map)
        slab, view = self._supply.take(count * first.nbytes)
        out = torch.from_numpy(view).view(first.dtype).view(count, *first.shape)
        self.stacked[out.data_ptr()] = slab
        return torch.stack(tensors, out=out)


def _stack_privately(tensors: Any, *, collate_fn_map: Any = None) -> Any:
    """Serves ``default_collate`` in a worker. torch's handler would make a shared segment, which we would only copy."""
    if not is_plain(first := tensors[0]):
        return collate_tensor_fn(tensors, collate_fn_map=collate_fn_map)
    return torch.stack(tensors, out=first.new_empty(len(tensors), *first.shape))


def _with_torchs_table(handler: Callable[..., Any], samples: Any, *, collate_fn_map: Any = None) -> Any:
    return handler(samples, collate_fn_map=default_collate_fn_map)
