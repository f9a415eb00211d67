"""Keeps a module's buffers as they were before the batches that a resume runs again.

Weights change only when the optimizer steps. Buffers, such as BatchNorm's statistics, change in every forward pass.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from lightning_data.objects.fingerprint import tensor_bytes
from lightning_data.objects.text import tensor_from_text, to_text

_LIMIT = 2**16  # elements; larger buffers are mostly constants, and a copy for each step would be dear

_FEW, _LIGHT = 256, 2**20  # buffers, and elements in all, that are copied for each step without a look

BufferRef = tuple[str, dict[str, Any], str]  # the full name, and where the module holds the buffer


def find_buffers(module: torch.nn.Module) -> list[BufferRef]:
    """Returns the buffers that a checkpoint holds. torch has no public way to tell them, or to see one replaced."""
    return [
        (f"{prefix}.{name}".lstrip("."), part._buffers, name)
        for prefix, part in module.named_modules()
        for name in part._buffers
        if name not in part._non_persistent_buffers_set
    ]


class KeptBuffers:
    """A copy of the small buffers. It is made for every step, so all of one dtype and device are copied at once."""

    def __init__(self, places: list[BufferRef]) -> None:
        groups: dict[Any, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, buffer in _small(places).items():
            groups[buffer.dtype, buffer.device][name] = buffer if buffer.ndim == 1 else buffer.reshape(-1)
        self._places = places
        self._copies = [
            (list(group), [each.numel() for each in group.values()], torch.cat(list(group.values())))
            for group in groups.values()
        ]

    def _pairs(self) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        now = _small(self._places)
        for names, sizes, copy in self._copies:
            for name, earlier in zip(names, copy.split(sizes), strict=True):
                if name in now and now[name].dtype == earlier.dtype and now[name].numel() == earlier.numel() > 0:
                    yield name, now[name], earlier

    def changed(self) -> dict[str, str]:
        """Returns, as text, the earlier bytes of the buffers that have changed since the copy."""
        pairs = ((name, tensor_bytes(now), tensor_bytes(earlier)) for name, now, earlier in self._pairs())
        return {name: to_text(earlier) for name, now, earlier in pairs if now != earlier}

    def differences(self) -> dict[str, torch.Tensor | bool]:
        """Returns whether each buffer has changed, without waiting for a GPU."""
        return {
            name: not torch.equal(now.reshape(-1), earlier) if earlier.is_cpu else now.reshape(-1).ne(earlier).any()
            for name, now, earlier in self._pairs()
            if now.device == earlier.device
        }


class BufferWatch:
    """Chooses the buffers to copy for each step. Of very many, it copies those that an epoch's first step changed."""

    def __init__(self) -> None:
        self._all: list[BufferRef] = []
        self._moving: set[str] | None = None  # None until a step's differences have been read
        self._copied: list[BufferRef] = []
        self._many = False
        self._first: tuple[int, KeptBuffers] | None = None  # all of them before the epoch's first step, and its number
        self._unread: dict[str, torch.Tensor | bool] | None = None
        self._compared = False

    def epoch_started(self, module: torch.nn.Module) -> None:
        self._all, self._first, self._compared = find_buffers(module), None, False
        small = _small(self._all).values()
        self._many = len(small) > _FEW or sum(each.numel() for each in small) > _LIGHT
        self._read_differences()

    def _read_differences(self) -> None:
        if self._unread is not None:
            self._moving = {*(self._moving or ()), *(name for name, differs in self._unread.items() if differs)}
        moving, self._unread = self._moving if self._many else None, None
        self._copied = [place for place in self._all if moving is None or place[0] in moving]

    def keep(self, step: int) -> KeptBuffers | None:
        if self._many and not self._compared:
            number, first = self._first = self._first or (step, KeptBuffers(self._all))
            if step == number:
                return first
            self._compared, self._unread = True, first.differences()
            if all(type(each) is bool for each in self._unread.values()):  # or reading them waits until the next epoch
                self._read_differences()
        return KeptBuffers(self._copied) if self._copied else None

    def changed(self, kept: KeptBuffers | None) -> dict[str, str]:
        """Returns the buffers to store in a checkpoint whose batches will run again, and warns of any not copied."""
        copied = {place[0] for place in self._copied}
        later = self._first[1].differences() if self._first is not None and self._first[1] is not kept else {}
        if missed := {name: True for name, differs in later.items() if name not in copied and differs}:
            self._unread = {**(self._unread or {}), **missed}
            self._read_differences()
            warnings.warn(
                f"The buffers {sorted(missed)[:8]} change in some steps only, and this checkpoint is saved inside a"
                " step or an accumulation window. A resume from it may count those batches twice in them. Later"
                " checkpoints of this run will be exact, as is any that is saved after an optimizer step.",
                stacklevel=1,
            )
        return {} if kept is None else kept.changed()


def restore_buffers(module: torch.nn.Module, stored: dict[str, str]) -> None:
    """Writes stored bytes into the buffers. It skips one of another size, as after a load that was not strict."""
    for name, buffer in _small(find_buffers(module)).items():
        if name in stored and (data := tensor_from_text(stored[name])).numel() == buffer.nbytes:
            buffer.copy_(data.view(buffer.dtype).view(buffer.shape))


def _small(places: list[BufferRef]) -> dict[str, torch.Tensor]:
    return {name: buffer for name, holder, key in places if _is_small(buffer := holder.get(key))}  # type: ignore[misc]


def _is_small(buffer: Any) -> bool:
    if type(buffer) is not torch.Tensor or buffer.layout is not torch.strided or buffer.numel() > _LIMIT:
        return False
    special = buffer.requires_grad or buffer.is_quantized or buffer.is_nested or buffer.is_meta
    return not special and (buffer.is_cpu or buffer.is_cuda or buffer.is_mps)  # on XLA a copy would join the graph
