"""Gives a forked process its own offset in the files that it inherits. Shared ones move under each other's reads."""

import os
import sys
from contextlib import suppress

import psutil

Offsets = list[tuple[int, int, int, int]]  # descriptor, inode, flags and offset


def read_only_files() -> Offsets:
    """Before the fork, as the parent may read on after it."""
    offsets: Offsets = []
    for file in psutil.Process().open_files() if sys.platform == "linux" else ():
        if file.mode == "r":
            with suppress(OSError):  # another thread has closed it
                offsets.append((file.fd, os.fstat(file.fd).st_ino, file.flags, file.position))
    return offsets


def reopen(offsets: Offsets) -> None:
    """After the fork. A file that cannot be opened again, as after a change of user, stays as it is."""
    for fd, inode, flags, offset in offsets:
        with suppress(OSError):
            if os.fstat(fd).st_ino == inode:
                own = os.open(f"/proc/self/fd/{fd}", flags & ~(os.O_NOFOLLOW | os.O_CREAT | os.O_EXCL))
                os.lseek(own, offset, os.SEEK_SET)
                os.dup2(own, fd, os.get_inheritable(fd))
                os.close(own)
