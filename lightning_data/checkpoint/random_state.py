"""Saves and restores the generators that a model draws from: the global ones, and that of its device."""

from functools import cache
from typing import Any, NamedTuple

import torch

from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.text import tensor_from_text, to_text
from lightning_data.randomness.global_rng import RngState


class RandomState(NamedTuple):
    host: RngState
    device: torch.Tensor | None

    @classmethod
    def take(cls, device: torch.device) -> "RandomState":
        module = _generator_module(device)
        return cls(RngState.take(), module and module.get_rng_state(device))

    def restore(self, device: torch.device) -> None:
        self.host.restore()
        if self.device is not None and (module := _generator_module(device)):
            module.set_rng_state(self.device, device)

    def same_as(self, other: "RandomState | None") -> bool:
        return other is not None and self.host.python == other.host.python and self._digest() == other._digest()

    def _digest(self) -> int:
        return fingerprint([self.host.torch, self.host.numpy, self.device])

    def encode(self, device: torch.device) -> dict[str, Any]:
        on_device = {} if self.device is None else {device.type: to_text(self.device.numpy().tobytes())}
        return {**self.host.encode(), **on_device}

    @classmethod
    def decode(cls, stored: dict[str, Any], device: torch.device) -> "RandomState":
        on_device = stored.get(device.type)
        return cls(RngState.decode(stored), on_device and tensor_from_text(on_device))


@cache
def _generator_module(device: torch.device) -> Any:
    return getattr(torch, device.type) if device.type in ("cuda", "mps", "xpu") else None
