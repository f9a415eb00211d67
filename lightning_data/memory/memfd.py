"""Anonymous files, through the C library: conda's builds of Python lack ``os.memfd_create`` and the seals' names."""

import ctypes
import os

_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS = 1033
_NO_SHRINK, _NO_GROW, _NO_WRITE = 2, 4, 8


def create(name: str) -> int:
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def seal(fd: int) -> None:
    import fcntl  # not on every platform that can import this package

    fcntl.fcntl(fd, _ADD_SEALS, _NO_SHRINK | _NO_GROW | _NO_WRITE)
