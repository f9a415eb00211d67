"""What a user has told `FileStream`, and how its files are named and ordered."""

import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.parts import CodeWrapper
from lightning_data.order.computed import Computed
from lightning_data.order.keys import derive_seed

_BLOCKS = 128  # the most digests that a checkpoint holds of a list of files


class FileList:
    """Holds the files. Our searches through users' objects do not enter it, so they cost nothing for each file."""

    def __init__(self, files: Sequence[Any]) -> None:
        self._files = files

    def __len__(self) -> int:
        return len(self._files)

    def get(self, number: int) -> Any:
        return self._files[number]

    def name(self, number: int) -> Any:
        return _plain(self._files[number])

    @cached_property
    def digests(self) -> list[int]:
        return self.digests_like(len(self))

    @cached_property
    def digest(self) -> int:
        return zlib.crc32(ascii(self.digests).encode())

    def digests_like(self, count: int) -> list[int]:
        """Returns a digest of each block of files, with the blocks that a list of ``count`` files has."""
        size = _block_size(count)
        blocks = (self._files[start : start + size] for start in range(0, len(self), size))
        return [zlib.crc32(ascii([_comparable(file) for file in block]).encode()) for block in blocks]

    def difference(self, count: int, digests: Sequence[int]) -> str | None:
        """Says where this list first differs from another, which had ``count`` files and these digests."""
        own = self.digests if count == len(self) else self.digests_like(count)
        if count == len(self) and own == list(digests):
            return None
        pairs = enumerate(zip(own, digests, strict=False))
        block = next((at for at, (one, other) in pairs if one != other), min(len(own), len(digests)))
        size = _block_size(count)
        first, last = block * size, min(block * size + size, len(self)) - 1
        if first > last:
            return f"after {self.name(len(self) - 1)!r}"
        return f"at {self.name(first)!r}" if first == last else f"between {self.name(first)!r} and {self.name(last)!r}"


def _block_size(count: int) -> int:
    return -(-count // _BLOCKS)


def _plain(file: Any) -> Any:
    """Returns a file's name in Python's own types, so that a path counts as its text."""
    if type(file) in (str, int):
        return file
    if isinstance(file, tuple | list):
        return tuple(map(_plain, file))
    if isinstance(file, os.PathLike | str):
        return str(os.fspath(file))
    return int(file) if isinstance(file, Integral) else file


def _comparable(file: Any) -> Any:
    name = _plain(file)
    if type(name) is tuple:
        return tuple(map(_comparable, name))
    return name if type(name) in (str, int) else fingerprint(name, sampled=True)


@dataclass(frozen=True, eq=False)
class FileSource(CodeWrapper):
    files: FileList
    read: Callable[[Any], Iterable[Any]]
    transform: Callable[[Any], Any] | None
    shuffle: bool
    buffer_size: int
    repeat: bool

    def numbers_at(self, places: Sequence[int], seed: int, pass_number: int) -> list[int]:
        """Returns the number of the file at each of these places in a pass's order."""
        key = derive_seed(seed, "files", pass_number) if self.shuffle else None
        return Computed(len(self.files), len(self.files), key).at(np.array(places, np.int64)).tolist()
