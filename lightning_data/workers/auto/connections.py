"""Notes the connections that loading in the rank leaves open. Workers forked later would read each other's answers.

It keeps one record for the process, since loaders often share a dataset.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_left_open: set[tuple[int, int]] = set()  # each a descriptor and its inode


@contextmanager
def noting_connections() -> Iterator[None]:
    before = _writable()
    try:
        yield
    finally:
        after = _writable()
        _left_open.intersection_update(after)
        _left_open.update(after - before)


def connection_is_open() -> bool:
    return bool(_left_open and _left_open & _writable())


def _writable() -> set[tuple[int, int]]:
    """Returns the open sockets, pipes and files that can be written, but for logs, which are safe to share."""
    if sys.platform != "linux":  # elsewhere workers are spawned
        return set()
    import fcntl  # not on every platform that can import this package

    found: set[tuple[int, int]] = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # it has been closed since
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            if flags & os.O_ACCMODE != os.O_RDONLY and not flags & os.O_APPEND:
                found.add((fd, os.fstat(fd).st_ino))
    return found
