"""Computes short digests of data, so that ranks and runs can compare it without sending it."""

import array
import dataclasses
import datetime
import hashlib
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from numbers import Number
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
import torch

from lightning_data.objects.tables import is_table_type, table_contents
from lightning_data.objects.walk import attributes

_DEPTH = 8
_SAMPLE = 2**13  # elements
_WHOLE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size
_NO_DATA = (type, weakref.ref, torch.device, torch.dtype, np.dtype)

# The checkpoint format whose method is used. Up to 2, it read no slots, tables, deques, buffers or dates. Both give the
# same digest for data that has none of those.
Version = Literal[2, 3]


def fingerprint(value: object, sampled: bool = False, version: Version = 3) -> int:
    """Returns a 62-bit digest that depends on contents alone, never on addresses, devices or hash seeds.

    If ``sampled``, a large tensor or array counts by some of its elements, which is cheap enough for every batch.
    """
    digest = hashlib.blake2b(digest_size=8)
    for leaf in leaves(value, sampled, version):
        if leaf is not None:
            digest.update(leaf)
            digest.update(b"\0")
    return int.from_bytes(digest.digest(), "little") >> 2


def has_unread_parts(value: object) -> bool:
    """Returns whether other data could have the same digest, because the contents of some object cannot be read."""
    return None in leaves(value, sampled=True)


def leaves(value: Any, sampled: bool = False, version: Version = 3, depth: int = _DEPTH) -> Iterator[bytes | None]:
    """Yields the contents of each tensor, array, table, number and string in ``value``, and None for the unreadable."""
    kind: type = type(value)
    if value is None or isinstance(value, str | Number | PurePath | range):
        yield str(value).encode(errors="replace")
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, torch.Tensor):
        dense = value.layout is torch.strided and not value.is_nested
        yield tensor_bytes(_sample(value.as_subclass(torch.Tensor)) if sampled and dense else value)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield (_sample(value) if sampled else value).tobytes()
    elif not depth:
        yield None
    elif version > 2 and is_table_type(kind) and (contents := table_contents(value)) is not None:
        parts = list(leaves(contents, sampled, version, depth - 1))
        yield b"\0".join(part for part in parts if part is not None)  # as one, since row labels are often just a count
        if None in parts:
            yield None
    elif (children := _children(value, version)) is None:
        yield None
    else:
        for child in children:
            yield from leaves(child, sampled, version, depth - 1)


def _sample(values: Any) -> Any:
    flat = values.reshape(-1)
    return flat[:: len(flat) // _SAMPLE | 1]  # an odd stride falls on no one column


def tensor_bytes(tensor: torch.Tensor) -> bytes:
    if tensor.is_nested:
        return b"".join(map(tensor_bytes, tensor.unbind()))
    if tensor.is_meta:
        return str(tensor.shape).encode()
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return tensor_bytes(sparse.indices()) + tensor_bytes(sparse.values())
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().as_subclass(torch.Tensor)
    flat = torch.empty(plain.numel(), dtype=plain.dtype, device="cpu").copy_(plain.reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes()


def checksums(module: torch.nn.Module) -> list[Any]:
    """Returns values that change when a parameter or buffer does. Each tensor is read on its device, with no copy."""
    tensors = (each for each in (*module.parameters(), *module.buffers()) if not torch.nn.parameter.is_lazy(each))
    sums: dict[torch.device, list[torch.Tensor]] = {}
    unreadable = []
    for tensor in tensors:
        own = getattr(tensor, "_local_tensor", tensor).detach()  # of a DTensor
        plain = own.layout is torch.strided and not (own.is_quantized or own.is_meta or own.is_nested)
        if type(own) is torch.Tensor and plain and (kind := _WHOLE.get(own.element_size())):
            if own.untyped_storage().size():  # FSDP frees what it has gathered
                sums.setdefault(own.device, []).append(own.view(kind).sum(dtype=kind).long())
        else:
            unreadable.append((id(tensor), tensor._version))
    return [unreadable, *(torch.stack(each).tolist() for each in sums.values())]


def _children(value: Any, version: Version) -> list[Any] | None:
    """Returns what an object holds, or None if that cannot be read."""
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple | np.ndarray):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(fingerprint(each, version=version) for each in value)
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if hasattr(type(value), "__array_interface__"):  # such as an image
        return [np.asarray(value)]
    if isinstance(value, torch.nn.Module | torch.utils.data.Dataset) or (callable(value) and not hasattr(value, "to")):
        return [] if isinstance(value, _NO_DATA) else None  # a reference to something that may be large
    own = getattr(value, "__dict__", {})
    if version == 2:
        return list(own.values())
    if isinstance(value, deque):
        return list(value)
    if isinstance(value, bytearray | memoryview | array.array):
        return [bytes(value)]
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | slice):
        return [str(value)]
    held = [each for name, each in {**own, **attributes(value)}.items() if name != "_attrs_cached_hash"]  # by process
    return held if held or isinstance(value, _NO_DATA) else None
