"""Shared memory that a worker fills again and again, so that a batch faults in no fresh pages.

A slab is written only while neither side refers to what it holds. If the rank keeps its batches, the worker makes new
slabs and never waits. Slabs travel as descriptors over a socket, and the rank hands them on to the next workers.
"""

import errno
import os
import secrets
import socket
import struct
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from lightning_data.memory import memfd

HEADER = 64  # bytes, of which the first says that the rank has yet to give the slab back
_IDLE_BATCHES = 16  # after which a slab is given up
_NUMBER = struct.Struct("q")


class PageLocks(Protocol):
    """Page-locks the slabs that a GPU reads, and says when it has read them."""

    def takes(self, batch: Any) -> bool: ...

    def lock(self, memory: Any) -> bool: ...

    def unlock(self, address: int) -> None: ...

    def after_reads(self, give_back: Callable[[], None]) -> None: ...


@dataclass(eq=False)
class Slab:
    number: int
    memory: Any
    fd: int | None
    used: int = 0  # in a worker, the batch that it last served
    view: "weakref.ref[Any] | None" = None  # in a worker, what is being written
    lent: bool = False  # in the rank
    locked: bool = False

    def close(self, close: Callable[[int], None] = os.close) -> None:
        fd, self.fd = self.fd, None
        if fd is not None:
            close(fd)

    __del__ = close

    def is_free(self) -> bool:
        return not self.memory[0] and (self.view is None or self.view() is None)

    def give_back(self) -> None:
        self.memory[0] = 0
        self.lent = False

    def send(self, channel: socket.socket) -> None:
        socket.send_fds(channel, [_NUMBER.pack(self.number)], [self.fd or 0])

    @classmethod
    def receive(cls, channel: socket.socket) -> "Slab":
        """Returns the next slab from the channel, or raises ``OSError`` if none has been sent."""
        message, fds, _, _ = socket.recv_fds(channel, _NUMBER.size, 1)
        if not fds:
            raise OSError("No descriptor has arrived.")
        os.set_inheritable(fds[0], False)
        return cls(_NUMBER.unpack(message)[0], memfd.map_shared(fds[0]), fds[0])


class SlabSupply:
    """Makes and reuses one worker's slabs."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._batch = channel, 0
        self._slabs: list[Slab] = []
        channel.setblocking(False)
        with suppress(OSError):
            while True:
                self._slabs.append(Slab.receive(channel))
                self._slabs[-1].close()
        channel.setblocking(True)

    def take(self, size: int) -> tuple[Slab, Any]:
        """Returns a slab, and an array of ``size`` bytes in it that keeps it taken."""
        fitting = (each for each in self._slabs if size <= len(each.memory) - HEADER <= 2 * size)
        slab = next(filter(Slab.is_free, fitting), None)
        if slab is None:
            fd = memfd.create("lightning_data batch")
            os.fchmod(fd, 0o600)
            os.ftruncate(fd, HEADER + size + -size % (1 << max(size.bit_length() - 3, 0)))  # for slightly larger ones
            self._slabs.append(slab := Slab(secrets.randbits(63), memfd.map_shared(fd), fd))
        view = slab.memory[HEADER : HEADER + size]
        slab.used, slab.view = self._batch, weakref.ref(view)
        return slab, view

    def send(self, slabs: list[Slab]) -> list[int]:
        """Ends a batch. Returns the numbers of the slabs that will not come again."""
        for slab in slabs:
            slab.memory[0] = 1
            if slab.fd is not None:
                self._introduce(slab)
        self._batch += 1
        retired = [slab.number for slab in self._slabs if self._batch - slab.used > _IDLE_BATCHES]
        if retired:
            self._slabs = [slab for slab in self._slabs if slab.number not in retired]
        return retired

    def clear(self) -> None:
        """Gives up all slabs, which the rank has forgotten."""
        self._slabs = []

    def _introduce(self, slab: Slab) -> None:
        try:
            slab.send(self._channel)
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:  # all descriptors that the user has under way count as the sender's
                raise
            import resource  # not on every platform that can import this package

            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
            slab.send(self._channel)
        slab.close()
