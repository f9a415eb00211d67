"""Turns arguments into keys, and results into entries: a pickle, and the large buffers that it refers to."""

import hashlib
import io
import pickle
import sys
from functools import cache
from importlib import import_module
from pathlib import PosixPath
from typing import Any

import numpy as np
import torch

from lightning_data.caching.store import KEY_BYTES, Entry
from lightning_data.objects.parts import is_generator
from lightning_data.objects.pickling import CopyingPickler, UnpicklableError

_SMALL = 2**12  # bytes, below which a buffer stays in the pickle
_PIXEL_BYTES = {"RGB": 4, "RGBA": 4, "CMYK": 4, "L": 1}  # as Pillow holds them
_TOLD_BY_TEXT = frozenset((int, str, PosixPath))


class RandomArgumentError(Exception):
    """A random generator is among the arguments."""


class _Fresh(np.ndarray[Any, Any]):
    """Bytes that nothing else refers to, and that therefore need no copy."""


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
        elif obj is _image or obj is _tensor:
            return NotImplemented
        elif _is_image(obj) and getattr(obj, "is_animated", False):
            raise TypeError("its pickle holds only one of its frames")
        elif _is_image(obj) and getattr(obj.palette, "mode", "RGB") != "RGB":
            return _reduce_image(obj)
        return super().reducer_override(obj)


class _KeyPickler(_ValuePickler):
    def reducer_override(self, obj: Any) -> Any:
        if is_generator(obj):
            raise RandomArgumentError
        return super().reducer_override(obj)


def key_of(prefix: bytes, arguments: tuple[Any, ...]) -> bytes:
    """Returns a digest that is equal only for arguments of the same types and contents."""
    if _TOLD_BY_TEXT.issuperset(map(type, arguments)):  # the usual case, at a tenth of the cost
        return digest(prefix + ascii(arguments).encode())
    pickler = _KeyPickler(data := io.BytesIO(), 5)
    pickler.fast = True  # no memo, which would tell equal objects from identical ones
    try:
        pickler.dump(arguments)
    except RandomArgumentError:
        raise
    except Exception as error:
        raise _unpicklable(pickler.latest, error) from error
    return digest(prefix + data.getvalue())


def digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=KEY_BYTES).digest()


def dump(value: Any) -> Entry:
    """Returns an entry that shares no memory with the value."""

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if (view := buffer.raw()).nbytes < _SMALL:
            return True
        array = np.frombuffer(view, np.uint8)
        owner: object = view.obj
        buffers.append(array if type(owner) is _Fresh else array.copy())
        return False

    buffers: list[Any] = []
    pickler = _ValuePickler(data := io.BytesIO(), 5, buffer_callback=stays_inside)
    try:
        pickler.dump(value)
    except Exception as error:
        if _is_image(pickler.latest) and not isinstance(error, TypeError):
            raise  # Pillow has only now decoded the file, which is bad, and may not say so a second time
        raise _unpicklable(pickler.latest, error) from error
    return Entry(data.getvalue(), buffers)


def load(entry: Entry) -> Any:
    """Returns a value that takes over the memory of the entry's buffers."""
    try:
        return pickle.loads(entry.text, buffers=entry.buffers)
    except Exception as error:
        raise UnpicklableError(f"its pickle cannot be loaded ({error})") from error


def _unpicklable(latest: object, error: Exception) -> UnpicklableError:
    return UnpicklableError(f"a `{type(latest).__qualname__}` cannot be pickled ({error})")


# torch's own pickle of a tensor goes through `torch.save`, which takes many times as long.


def _is_plain_tensor(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or vars(tensor):
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()) and tensor.numel() > 0


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    dense = tensor.clone()  # closes gaps, and keeps the order of the dimensions in memory
    memory: Any = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().view(_Fresh)
    return _tensor, (pickle.PickleBuffer(memory), dense.dtype, tuple(dense.shape), dense.stride())


def _tensor(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=dtype).as_strided(shape, strides)


# Pillow's own pickle of an image repacks and copies the pixels several times, and loses a palette's alpha.


def _is_image(value: object) -> bool:
    return (module := sys.modules.get("PIL.Image")) is not None and isinstance(value, module.Image)


def _is_plain_image(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("PIL.Image"), "Image", None)


def _reduce_image(image: Any) -> Any:
    image.load()
    if image.mode in _PIXEL_BYTES and 0 not in image.size:
        pixels: Any = _Fresh(image.width * image.height * _PIXEL_BYTES[image.mode], np.uint8)
        _pixels_in(pixels, image.mode, image.size).paste(image.im, (0, 0, *image.size))
    else:
        pixels = image.tobytes()
    has_palette = image.mode in ("P", "PA") and image.palette is not None
    palette = (image.getpalette(image.palette.mode), image.palette.mode) if has_palette else None
    return _image, (image.mode, image.size, pickle.PickleBuffer(pixels), palette, image.info)


def _pixels_in(buffer: Any, mode: str, size: tuple[int, int]) -> Any:
    """Does what ``Image.frombuffer`` does, which copies an RGB image and makes any other read-only."""
    return _pillow().core.map_buffer(buffer, size, "raw", 0, (mode, 0, 1))


def _image(mode: str, size: tuple[int, int], pixels: Any, palette: Any, info: Any) -> Any:
    if mode in _PIXEL_BYTES and 0 not in size:
        image = _pillow().Image()._new(_pixels_in(pixels, mode, size))  # it has no public way to wrap them
    else:
        image = _pillow().frombytes(mode, size, pixels)
    if palette is not None:
        image.putpalette(*palette)
    image.info = info
    return image


@cache
def _pillow() -> Any:
    return import_module("PIL.Image")  # users who cache no images need not have it
