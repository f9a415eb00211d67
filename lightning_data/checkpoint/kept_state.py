"""Undoes what ``on_train_epoch_start`` does to checkpointed state when a resume inside the epoch runs it again."""

import copy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from lightning_data.checkpoint.buffers import find_buffers
from lightning_data.objects.fingerprint import fingerprint


@contextmanager
def checkpointed_state_kept(
    module: torch.nn.Module, optimizers: Any, schedulers: Any, callbacks: Sequence[Any], tensors: bool
) -> Iterator[None]:
    """Restores state after the block. ``optimizers`` and ``schedulers`` are functions, as it may make new ones."""
    copies = _copies(_tensors(module)) if tensors else {}
    kept = [_KeptOptimizer(optimizer, with_state=tensors) for optimizer in optimizers()]
    scheduler_states, callback_states = list(map(_kept, schedulers())), list(map(_kept, callbacks))
    yield
    _put_back(_tensors(module), copies)
    for each, optimizer in zip(kept, optimizers(), strict=False):
        each.restore(optimizer)
    holders = *zip(schedulers(), scheduler_states, strict=False), *zip(callbacks, callback_states, strict=True)
    for holder, (kind, state) in holders:
        if kind is type(holder) and fingerprint(state) != fingerprint(holder.state_dict()):
            holder.load_state_dict(state)


def _kept(holder: Any) -> tuple[Any, Any]:
    return type(holder), copy.deepcopy(holder.state_dict())


class _KeptOptimizer:
    def __init__(self, optimizer: Any, with_state: bool) -> None:
        state = getattr(optimizer, "state", {}) if with_state else {}
        self._entries = {key: dict(entry) for key, entry in state.items() if isinstance(entry, dict)}
        self._copies = {key: _copies(entry) for key, entry in self._entries.items()}
        self._settings = [
            {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]

    def restore(self, optimizer: Any) -> None:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for key, entry in self._entries.items():
            if id(key) in held or not torch.is_tensor(key):
                optimizer.state[key] = entry
                _put_back(entry, self._copies[key])
        for group, setting in zip(optimizer.param_groups, self._settings, strict=False):
            group.update(setting)


def _tensors(module: Any) -> dict[str, Any]:
    return {**dict(module.named_parameters()), **{name: holder[key] for name, holder, key in find_buffers(module)}}


def _local(tensors: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Returns the plain tensors, with this rank's shard for a DTensor, so that nothing is gathered."""
    parts = {name: each.detach().to_local() if _is_sharded(each) else each for name, each in tensors.items()}
    return {name: part.detach() for name, part in parts.items() if _is_plain(part)}


def _is_sharded(value: Any) -> bool:
    # Not every torch can import these, and before 2.5 the class is only in the private one.
    modules = map(sys.modules.get, ("torch.distributed.tensor", "torch.distributed._tensor"))
    return any(isinstance(value, getattr(module, "DTensor", ())) for module in modules)


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided and not value.is_meta


def _copies(tensors: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Copies the tensors to the CPU, which has just had room for the checkpoint that they came from."""
    return {name: tensor.to("cpu", copy=True) for name, tensor in _local(tensors).items()}


def _put_back(tensors: dict[str, Any], copies: dict[str, torch.Tensor]) -> None:
    for name, tensor in _local(tensors).items():
        if name in copies and tensor.shape == copies[name].shape and not torch.equal(tensor.cpu(), copies[name]):
            tensor.copy_(copies[name])
