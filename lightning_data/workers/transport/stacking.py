"""Lets a worker's collate function stack large tensors straight into slabs, so that nothing copies them afterwards."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map  # documented, but not exported

from lightning_data.memory.views import is_plain
from lightning_data.workers.transport.slabs import Slab, Supply

LARGE = 2**17  # bytes from which data is used where it lies instead of being copied out
MOST_SLABS = 32  # that one batch's tensors get for themselves
_WORTH_WATCHING = 2**20  # bytes of a batch that had to be copied


def torch_stacks() -> bool:
    """Whether the default collate function still treats tensors as torch does."""
    return default_collate_fn_map[torch.Tensor] is collate_tensor_fn


class Stacker(TorchFunctionMode):
    """Serves ``default_collate``, and as a mode also the calls of ``torch.stack`` in a collate function of the user's.

    The mode slows each of torch's functions a little, so it is on only for as long as it saves a large copy.
    """

    def __init__(self, supply: Supply) -> None:
        self._supply = supply
        self._thread = threading.get_ident()  # slabs are for it alone, and a dataset may collate on other threads
        self.stacked: dict[int, Slab] = {}  # by address, since the last batch was sent
        self._copied_without: int | None = None  # bytes of the batch after which the mode was turned on
        self._watches = False
        if torch_stacks():
            default_collate_fn_map[torch.Tensor] = self._collate_tensors

    def collate(self, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
        if not self._watches:
            return collate_fn(samples)
        with self:
            return collate_fn(samples)

    def end_batch(self, copied: int) -> None:
        self.stacked.clear()
        if self._copied_without is None and copied >= _WORTH_WATCHING:
            self._copied_without, self._watches = copied, True
        elif self._copied_without is not None and copied >= self._copied_without:
            self._watches = False

    def _collate_tensors(self, batch: Any, *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if not is_plain(first):
            return collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
        out = self._in_slab(first, len(batch))
        return torch.stack(batch, out=first.new_empty(len(batch), *first.shape) if out is None else out)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.stack and args and args[1:] in ((), (0,)) and kwargs.keys() <= {"dim"}:
            tensors = args[0]
            alike = all(is_plain(each) and each.is_contiguous() and each.dtype == tensors[0].dtype for each in tensors)
            if tensors and alike and not kwargs.get("dim"):
                return func(tensors, out=self._in_slab(tensors[0], len(tensors)))
        return func(*args, **kwargs)

    def _in_slab(self, first: torch.Tensor, count: int) -> torch.Tensor | None:
        size = count * first.nbytes
        if size < LARGE or len(self.stacked) >= MOST_SLABS or threading.get_ident() != self._thread:
            return None
        slab, view = self._supply.take(size)
        out = torch.from_numpy(view).view(first.dtype).view(count, *first.shape)
        self.stacked[out.data_ptr()] = slab
        return out
