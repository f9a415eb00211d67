"""Turns bytes and tensors into plain data, which checkpoints can hold under ``weights_only=True``."""

import base64
import zlib
from typing import Any

import torch

from lightning_data.objects.fingerprint import tensor_bytes


def to_text(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, _level_for(data))).decode()


def _level_for(data: bytes) -> int:
    """Returns zlib's level. Large data gets the fastest, or none if a sample hardly shrinks, as a metric's scores."""
    if len(data) < 2**20:
        return zlib.Z_DEFAULT_COMPRESSION
    sample = b"".join(data[start : start + 4096] for start in range(0, len(data), len(data) // 16))
    return zlib.Z_BEST_SPEED if len(zlib.compress(sample, zlib.Z_BEST_SPEED)) < 0.75 * len(sample) else 0


def from_text(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


def tensor_from_text(text: str) -> torch.Tensor:
    data = bytearray(from_text(text))
    return torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8, device="cpu")


def encode_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {"dtype": dtype, "shape": list(tensor.shape), "bytes": to_text(tensor_bytes(tensor))}


def decode_tensor(stored: dict[str, Any]) -> torch.Tensor:
    dtype = getattr(torch, stored["dtype"])
    if 0 in stored["shape"]:
        return torch.empty(stored["shape"], dtype=dtype, device="cpu")
    return tensor_from_text(stored["bytes"]).view(dtype).reshape(stored["shape"])
