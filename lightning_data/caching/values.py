"""Turns arguments into keys, and results into parts: a pickle, and the large buffers that it refers to."""

import hashlib
import io
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_data.caching.store import KEY_BYTES
from lightning_data.objects.parts import is_generator
from lightning_data.objects.pickling import CopyingPickler, UnpicklableError

_SMALL = 2**12  # bytes, below which a buffer stays in the pickle


class RandomArgumentError(Exception):
    """A random generator is among the arguments."""


class _ValuePickler(CopyingPickler):
    def reducer_override(self, obj: Any) -> Any:
        self.latest = obj
        if isinstance(obj, torch.Tensor):
            if obj.requires_grad or not obj.is_cpu:  # a copy would lose the graph, or be on another rank's device
                raise TypeError("it needs a gradient, or is not on the CPU")
            if _is_plain_tensor(obj):
                return _reduce_tensor(obj)
        elif _is_plain_image(obj):
            return _reduce_image(obj)
        elif _is_image(obj) and getattr(obj, "is_animated", False):
            raise TypeError("its pickle holds only one of its frames")
        return super().reducer_override(obj)


class _KeyPickler(_ValuePickler):
    def reducer_override(self, obj: Any) -> Any:
        if is_generator(obj):
            raise RandomArgumentError
        return super().reducer_override(obj)


def key_of(arguments: Any) -> bytes:
    """Returns a digest that is equal only for arguments of the same types and contents."""
    pickler = _KeyPickler(data := io.BytesIO(), 5)
    pickler.fast = True  # no memo, which would tell equal objects from identical ones
    try:
        pickler.dump(arguments)
    except RandomArgumentError:
        raise
    except Exception as error:
        raise _unpicklable(pickler.latest, error) from error
    return digest(data.getvalue())


def digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=KEY_BYTES).digest()


def dump(value: Any) -> list[memoryview]:
    """Returns the value's parts, which may be views of its own memory."""

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if (view := buffer.raw()).nbytes >= _SMALL:
            buffers.append(view)
        return view.nbytes < _SMALL

    buffers: list[memoryview] = []
    pickler = _ValuePickler(data := io.BytesIO(), 5, buffer_callback=stays_inside)
    try:
        pickler.dump(value)
    except Exception as error:
        if _is_image(pickler.latest) and not isinstance(error, TypeError):
            raise  # Pillow has only now decoded the file, which is bad, and may not say so a second time
        raise _unpicklable(pickler.latest, error) from error
    return [data.getbuffer(), *buffers]


def load(parts: Sequence[Any]) -> Any:
    """Returns a value that takes over the memory of the parts."""
    try:
        return pickle.loads(parts[0], buffers=parts[1:])
    except Exception as error:
        raise UnpicklableError(f"its pickle cannot be loaded ({error})") from error


def private_copy(value: Any, parts: Sequence[memoryview] | None = None) -> Any:
    """Returns what a later reader would get, since the source may have returned an object that it goes on using."""
    if _is_plain_image(value):
        return value.copy()
    return load([np.frombuffer(part, np.uint8).copy() for part in parts or dump(value)])


def _unpicklable(latest: object, error: Exception) -> UnpicklableError:
    return UnpicklableError(f"a `{type(latest).__qualname__}` cannot be pickled ({error})")


# torch's own pickle of a tensor goes through `torch.save`, which takes many times as long.


def _is_plain_tensor(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or vars(tensor):
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()) and tensor.numel() > 0


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    dense = tensor.clone()  # closes gaps, and keeps the order of the dimensions in memory
    memory = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
    return _tensor, (pickle.PickleBuffer(memory), dense.dtype, tuple(dense.shape), dense.stride())


def _tensor(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=dtype).as_strided(shape, strides)


# Pillow's own pickle of an image copies the pixels twice more, and loses a palette's alpha.


def _is_image(value: object) -> bool:
    return (module := sys.modules.get("PIL.Image")) is not None and isinstance(value, module.Image)


def _is_plain_image(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("PIL.Image"), "Image", None)


def _reduce_image(image: Any) -> Any:
    layout = "RGBX" if image.mode == "RGB" else image.mode  # as Pillow holds it, which is 3 times as fast to unpack
    palette = None if image.palette is None else (image.getpalette(image.palette.mode), image.palette.mode)
    pixels = pickle.PickleBuffer(image.tobytes("raw", layout))
    return _image, (image.mode, image.size, pixels, layout, palette, image.info)


def _image(mode: str, size: tuple[int, int], pixels: Any, layout: str, palette: Any, info: Any) -> Any:
    from PIL import Image  # users who cache no images need not have it

    image = Image.new(mode, size, None)
    image.frombytes(pixels, "raw", layout)
    if palette is not None:
        image.putpalette(*palette)
    image.info = info
    return image
