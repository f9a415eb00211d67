"""Anonymous files that the processes of one node read and write together.

A file has no name, so it ends with its last process, and no later job can find it. Its locks are the kernel's, which
frees those of a process that is killed. LMDB and SQLite need a name, which a killed job would leave behind.
"""

import errno
import multiprocessing
import os
import secrets
import struct
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_data.memory import memfd

if sys.platform == "linux":  # on other systems no file is made
    import fcntl

START = 16  # of a file's contents, which follow its token

# A process opens each file once, because closing any descriptor of it would drop all the process's locks on it.
_opened: "weakref.WeakValueDictionary[bytes, SharedFile]" = weakref.WeakValueDictionary()
_guard = threading.RLock()  # of that table, and of `SharedFile.add`


def _free_thread_locks() -> None:
    _guard._at_fork_reinit()  # type: ignore[attr-defined]
    for file in _opened.values():
        file.new_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_thread_locks)


class Descriptor(NamedTuple):
    """Says where one process has a file open."""

    pid: int
    fd: int
    device: int
    inode: int

    @property
    def path(self) -> str:
        return f"/proc/{self.pid}/fd/{self.fd}"

    def is_open(self) -> bool:
        """Raises ``PermissionError`` if that process may not be looked into."""
        try:
            status = os.stat(self.path)
        except (FileNotFoundError, ProcessLookupError):
            return False
        return (status.st_dev, status.st_ino) == (self.device, self.inode)


# Lets another process open a file: its token, its host and a `Descriptor`. It is plain data, so that a process can
# carry it without importing us.
Ticket = tuple[bytes, str, tuple[int, ...]]


@cache
def this_host() -> str:
    """Names the processes that can see each other's ids."""
    with suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{os.stat('/proc/self/ns/pid').st_ino}"
    return os.uname().nodename


class _Lock:
    """Excludes other threads, and the other processes that lock this place of the file."""

    def __init__(self, fd: int, place: int) -> None:
        self._fd, self._place, self._among_threads = fd, place, threading.RLock()

    def __enter__(self) -> None:
        self._among_threads.acquire()
        try:
            while not self._took_it():
                time.sleep(0.001)
        except BaseException:
            self._among_threads.release()
            raise

    def _took_it(self) -> bool:
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX, 1, self._place)
        except OSError as error:
            if error.errno != errno.EDEADLK:  # the kernel takes all threads of a process for one
                raise
            return False
        return True

    def __exit__(self, *_: object) -> None:
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, self._place)
        finally:
            self._among_threads.release()


class SharedFile:
    def __init__(self, fd: int, token: bytes) -> None:
        self.fd, self.token = fd, token
        weakref.finalize(self, os.close, fd).atexit = False
        self.new_locks()

    def new_locks(self) -> None:
        self.lock, self._claims = _Lock(self.fd, 0), dict[int, _Lock]()

    def descriptor(self) -> Descriptor:
        status = os.fstat(self.fd)
        return Descriptor(os.getpid(), self.fd, status.st_dev, status.st_ino)

    def ticket(self) -> Ticket:
        return self.token, this_host(), tuple(self.descriptor())

    def get(self, form: struct.Struct, at: int) -> tuple[Any, ...]:
        return form.unpack(os.pread(self.fd, form.size, at))

    def read(self, size: int, at: int) -> Any:
        """Returns these bytes as a new array."""
        rest = (buffer := np.empty(size, np.uint8)).data
        while rest.nbytes:
            if not (count := os.preadv(self.fd, [rest], at)):
                raise OSError(errno.EIO, "The file ends early.")
            rest, at = rest[count:], at + count
        return buffer

    def write(self, data: Any, at: int) -> None:
        """Raises ``OSError`` if there is no room, where a write to a mapping would give a bus error."""
        rest = memoryview(data)
        while rest.nbytes:
            count = os.pwrite(self.fd, rest, at)
            rest, at = rest[count:], at + count

    def add(self, amount: int, at: int) -> None:
        """Adds to a number. It takes no lock among processes, so of two that add at the same instant one is lost."""
        with _guard:
            total = int.from_bytes(os.pread(self.fd, 8, at), "little") + amount
            os.pwrite(self.fd, total.to_bytes(8, "little"), at)

    @contextmanager
    def claimed(self, place: int) -> Iterator[None]:
        """Makes those wait who claim the same positive number. Now and then two threads get in, unlike in `lock`."""
        with self._claims.setdefault(place, _Lock(self.fd, place)):
            try:
                yield
            finally:
                self._claims.pop(place, None)


def new_file(directory: str | None = None) -> SharedFile:
    """Makes a file in memory, or on the disk of ``directory``."""
    if directory is None:
        fd = memfd.create("lightning_data cache")
    else:
        os.makedirs(directory, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory) as nameless:
            fd = os.dup(nameless.fileno())
    file = SharedFile(fd, secrets.token_bytes(START))
    if fd > os.sysconf("SC_OPEN_MAX") * 3 // 4 > 0:  # the rest are left to the user's code
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    os.fchmod(fd, 0o600)
    file.write(file.token, 0)
    with _guard:
        return _opened.setdefault(file.token, file)


def open_file(ticket: Ticket) -> SharedFile | None:
    """Returns None if the file is on another host, or if the process that gave the ticket has closed it.

    Raises ``PermissionError`` if that process is another user's, or has changed its user.
    """
    token, host, descriptor = ticket[0], ticket[1], Descriptor(*ticket[2])
    with _guard, suppress(FileNotFoundError, ProcessLookupError):
        if (known := _opened.get(token)) is not None:
            return known
        if host == this_host() and descriptor.is_open():
            file = SharedFile(os.open(descriptor.path, os.O_RDWR), token)
            if os.pread(file.fd, START, 0) == token:
                return _opened.setdefault(token, file)
    return None


class Handle:
    """Leads to a file, and can be turned to another.

    A spawned process imports its modules again, and so makes their handles again. A handle with a ``name`` there leads
    to the file that the parent's handle of that name leads to.
    """

    def __init__(self, file: SharedFile, name: str | None = None) -> None:
        self._file, self._name = file, name
        self._process: object = None
        self._inherit()

    @property
    def file(self) -> SharedFile:
        self._inherit()
        return self._file

    def turn_to(self, file: SharedFile) -> None:
        self._file = file
        if self._name is not None:
            _tickets_for_children()[self._name] = file.ticket()

    def _inherit(self) -> None:
        """Runs more than once, since a spawned process imports the main script before it knows its parent."""
        if self._name is not None and self._process is not (process := multiprocessing.current_process()):
            ticket, file = _tickets_for_children().get(self._name), None
            with suppress(OSError):
                file = None if ticket is None else open_file(ticket)
            self.turn_to(file or self._file)
            self._process = process


def _tickets_for_children() -> dict[str, Ticket]:
    # multiprocessing hands this private dict to each child. The environment would also reach later jobs.
    return vars(multiprocessing.current_process())["_config"].setdefault("lightning_data.caches", {})
