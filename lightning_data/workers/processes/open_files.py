"""Gives a forked process its own offset in the files that it inherits. Shared ones move under each other's reads."""

import os
import stat
import sys
from contextlib import suppress

Offsets = list[tuple[int, int, int, int]]  # descriptor, inode, flags and offset


def read_only_files() -> Offsets:
    """Lists the files that are open for reading. Call it before the fork, as the parent may read on after it."""
    if sys.platform != "linux":
        return []
    import fcntl  # not on every platform that can import this package

    offsets: Offsets = []
    for fd in map(int, os.listdir("/proc/self/fd")):  # psutil would leave out files that have been deleted
        with suppress(OSError):  # it has been closed since
            status, flags = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
            if stat.S_ISREG(status.st_mode) and flags & os.O_ACCMODE == os.O_RDONLY:
                offsets.append((fd, status.st_ino, flags, os.lseek(fd, 0, os.SEEK_CUR)))
    return offsets


def reopen(offsets: Offsets) -> None:
    """Opens the files again in the child. One that cannot be opened, as after a change of user, stays as it is."""
    for fd, inode, flags, offset in offsets:
        with suppress(OSError):
            if os.fstat(fd).st_ino == inode:
                own = os.open(f"/proc/self/fd/{fd}", flags & ~(os.O_NOFOLLOW | os.O_CREAT | os.O_EXCL))
                os.lseek(own, offset, os.SEEK_SET)
                os.dup2(own, fd, os.get_inheritable(fd))
                os.close(own)
