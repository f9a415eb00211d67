"""Makes anonymous files through the C library, since conda's Python lacks ``os.memfd_create`` and the seals' names."""

import ctypes
import mmap
import os
import weakref
from typing import Any

import numpy as np

_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS = 1033
_NO_SHRINK, _NO_GROW, _NO_WRITE = 2, 4, 8


def create(name: str) -> int:
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def map_shared(fd: int) -> Any:
    """Maps the file as an array of bytes. Unlike ``mmap.mmap``, it holds no descriptor."""
    libc, size = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t(os.fstat(fd).st_size)
    libc.mmap.restype = ctypes.c_ssize_t
    address = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, ctypes.c_long(0))
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = np.asarray(_Mapping(address, size.value))
    weakref.finalize(memory.base, libc.munmap, ctypes.c_void_p(address), size).atexit = False
    return memory


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}


def seal(fd: int) -> None:
    import fcntl  # not on every platform that can import this package

    fcntl.fcntl(fd, _ADD_SEALS, _NO_SHRINK | _NO_GROW | _NO_WRITE)
