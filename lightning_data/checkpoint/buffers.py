"""Keeps a module's buffers as they were before the batches that a resume runs again.

Weights change only when the optimizer steps. Buffers, such as BatchNorm's statistics, change in every forward pass.
"""

from collections import defaultdict
from typing import Any

import torch

from lightning_data.objects.fingerprint import tensor_bytes
from lightning_data.objects.text import tensor_from_text, to_text

_LIMIT = 2**16  # elements; larger buffers are mostly constants, and a copy for each step would be dear

Place = tuple[str, dict[str, Any], str]  # the full name, and where the module holds the buffer


def find_buffers(module: torch.nn.Module) -> list[Place]:
    """Those that a checkpoint holds. torch has no public way to tell them, or to see one that is assigned anew."""
    return [
        (f"{prefix}.{name}".lstrip("."), part._buffers, name)
        for prefix, part in module.named_modules()
        for name in part._buffers
        if name not in part._non_persistent_buffers_set
    ]


class KeptBuffers:
    """Made for every step, so it takes one copy for each type and device rather than one for each buffer."""

    def __init__(self, places: list[Place]) -> None:
        groups: dict[Any, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, buffer in _small(places).items():
            groups[buffer.dtype, buffer.device][name] = buffer if buffer.ndim == 1 else buffer.reshape(-1)
        self._places = places
        self._copies = [
            (list(group), [each.numel() for each in group.values()], torch.cat(list(group.values())))
            for group in groups.values()
        ]

    def changed(self) -> dict[str, str]:
        """The earlier bytes of those that have changed since, as text."""
        now, changed = _small(self._places), {}
        for names, sizes, copy in self._copies:
            for name, earlier in zip(names, copy.cpu().split(sizes), strict=True):
                if name in now and _fits(now[name], earlier) and tensor_bytes(now[name]) != tensor_bytes(earlier):
                    changed[name] = to_text(tensor_bytes(earlier))
        return changed


def restore_buffers(module: torch.nn.Module, stored: dict[str, str]) -> None:
    """Leaves alone a buffer that is no longer of the stored size, as after a load that was not strict."""
    for name, buffer in _small(find_buffers(module)).items():
        if name in stored and (data := tensor_from_text(stored[name])).numel() == buffer.nbytes:
            buffer.copy_(data.view(buffer.dtype).view(buffer.shape))


def _small(places: list[Place]) -> dict[str, torch.Tensor]:
    return {name: buffer for name, holder, key in places if _is_small(buffer := holder.get(key))}  # type: ignore[misc]


def _is_small(buffer: Any) -> bool:
    if type(buffer) is not torch.Tensor or buffer.layout is not torch.strided or buffer.numel() > _LIMIT:
        return False
    special = buffer.requires_grad or buffer.is_quantized or buffer.is_nested or buffer.is_meta
    return not special and (buffer.is_cpu or buffer.is_cuda or buffer.is_mps)  # on XLA a copy would join the graph


def _fits(buffer: torch.Tensor, earlier: torch.Tensor) -> bool:
    return buffer.dtype == earlier.dtype and buffer.numel() == earlier.numel() > 0
