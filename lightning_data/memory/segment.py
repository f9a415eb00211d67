"""An anonymous file that many processes map copy-on-write.

It has no name, so other users cannot open it and nothing outlives its last reader. It is sealed, and a write goes to
a private copy of the page.
"""

import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import reduction
from typing import Any

import numpy as np
import psutil
from typing_extensions import Self

from lightning_data.memory import memfd
from lightning_data.memory.cgroups import room_in_cgroups

_ALIGNMENT = 64
_CHECK_EVERY = 2**26  # bytes written between two looks at the free memory
_ACCESS = {"r": mmap.ACCESS_READ, "r+": mmap.ACCESS_WRITE, "c": mmap.ACCESS_COPY}  # by `np.memmap`'s modes
_mapped: "weakref.WeakValueDictionary[int, Segment]" = weakref.WeakValueDictionary()


class Segment(mmap.mmap):
    """A mapping that owns ``fd``, and lives as long as any tensor or array in it. A user's file has a ``path``."""

    fd: int
    address: int
    mode: str
    path: str | None

    def __new__(cls, fd: int, mode: str = "c", path: str | None = None) -> Self:
        self = super().__new__(cls, fd, 0, access=_ACCESS[mode])
        self.fd, self.mode, self.path, self.address = fd, mode, path, np.frombuffer(self, np.uint8).ctypes.data
        weakref.finalize(self, os.close, fd)
        _mapped[self.address] = self
        return self


def map_file(path: str, mode: str) -> Segment:
    return Segment(os.open(path, os.O_RDWR if mode == "r+" else os.O_RDONLY), mode, path)


def _reopen(handle: Any, mode: str, path: str | None) -> Segment:
    return Segment(handle.detach(), mode, path)


def _reduce(segment: Segment) -> Any:
    with suppress(OSError):  # a file goes by name while it has one, since a fork server takes few descriptors
        if segment.path and os.path.samestat(os.stat(segment.path), os.fstat(segment.fd)):
            return map_file, (segment.path, segment.mode)
    return _reopen, (reduction.DupFd(segment.fd), segment.mode, segment.path)


reduction.ForkingPickler.register(Segment, _reduce)


def byte_bounds(array: Any) -> tuple[int, int]:
    """Returns the addresses that an array spans. NumPy 1 and 2 have this function under different names."""
    first = array.ctypes.data
    if not array.size:
        return first, first
    reach = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    return first + sum(min(each, 0) for each in reach), first + sum(max(each, 0) for each in reach) + array.itemsize


def pristine_segment(start: int, stop: int) -> Segment | None:
    """Returns the segment that holds these addresses, unless this process has written to them."""
    for segment in _mapped.values():
        if segment.address <= start < stop <= segment.address + len(segment):
            return None if segment.mode == "c" and written(start, stop) else segment
    return None


def written(start: int, stop: int) -> bool:
    """Returns whether this process may have written to these addresses of a copy-on-write mapping."""
    first, last = start // mmap.PAGESIZE, (stop - 1) // mmap.PAGESIZE
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            entries = os.pread(file.fileno(), (last - first + 1) * 8, first * 8)
    except OSError:
        return True
    flags = np.frombuffer(entries, np.uint64) >> np.uint64(61)
    return bool(np.any((flags & 1 == 0) & (flags != 0)))  # present or swapped, and no longer the file's page


class Writer:
    """Fills a new file with ``write``, which reports a lack of memory as an error where a mapping gives a bus error."""

    def __init__(self, fd: int) -> None:
        self._file = open(fd, "wb", closefd=False)  # noqa: SIM115
        self._allowed = 0
        self.size = 0

    def append(self, data: Any) -> int:
        """Writes the data at an aligned offset, and returns that offset."""
        view = memoryview(data)
        if self.size + view.nbytes > self._allowed:
            if view.nbytes > (free := available_memory()):
                raise OSError(f"{view.nbytes / 2**20:,.0f} MiB more are needed and {free / 2**20:,.0f} MiB are free")
            self._allowed = self.size + view.nbytes + min(_CHECK_EVERY, (free - view.nbytes) // 2)
        self.size += self._file.write(bytes(-self.size % _ALIGNMENT))
        offset = self.size
        self.size += self._file.write(view)
        return offset

    def close(self) -> None:
        self._file.close()


@contextmanager
def new_file() -> Iterator[tuple[int, Writer]]:
    """Yields a new file's descriptor and writer. The file is sealed after the block, or closed if that fails."""
    fd = memfd.create("lightning_data")
    writer = Writer(fd)
    try:
        os.fchmod(fd, 0o600)
        yield fd, writer
        writer.close()
        memfd.seal(fd)
    except BaseException as error:
        with suppress(OSError):
            writer.close()
        os.close(fd)
        if isinstance(error, OSError):
            raise MemoryError(
                f"There is too little shared memory for `share`: {error}. For a moment the data is held twice. Give the"
                " job more memory, share the data in several smaller calls, or read it from disk with `numpy.memmap`."
            ) from error
        raise


def available_memory() -> int:
    """Returns the free bytes on this machine, or in this job or container if that is less."""
    return min([psutil.virtual_memory().available, *room_in_cgroups()])
