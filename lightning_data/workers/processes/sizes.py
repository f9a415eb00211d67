"""Tells how many bytes a batch holds, whatever its type."""

import io
import pickle
from contextlib import suppress
from typing import Any

import torch


class _Scale(pickle.Pickler):
    """Adds up the memory of tensors and arrays, without copying it."""

    def __init__(self, file: io.BytesIO, sizes: list[int]) -> None:
        super().__init__(file, 5, buffer_callback=lambda buffer: sizes.append(memoryview(buffer).nbytes))
        self._sizes = sizes

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, torch.Tensor) or obj.layout is not torch.strided:
            return NotImplemented
        self._sizes.append(obj.nbytes)
        return tuple, ()


def bytes_in(batch: Any) -> int:
    file, sizes = io.BytesIO(), list[int]()
    with suppress(Exception):  # what only the transport can pickle counts as far as this got
        _Scale(file, sizes).dump(batch)
    return file.tell() + sum(sizes)
