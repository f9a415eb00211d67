"""Connects two ranks on different nodes by a gloo backend of their own. A larger one would be a full mesh of sockets.

torch.distributed does not know the backend. So only its members have to take part in making it, it changes the name of
no group that the user makes later, and it cannot pair with one of the user's collectives.
"""

import atexit
import os
import struct
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# gloo must be told how much to receive. So a message is a header with its length and first bytes, and then any rest.
_ROOM = 248
_HEADER = struct.Struct(f"q{_ROOM}s")

# Each open link's backend. A forked child must never free one, as that joins threads that the child does not have.
_backends: dict["GlooLink", Any] = {}


class GlooLink:
    def __init__(self, store: "dist.Store", is_parent: bool, timeout: float) -> None:
        """Waits until the other rank has made its link on the same store."""
        self._peer, self._pid = int(is_parent), os.getpid()
        self._header = bytearray(_HEADER.size)
        self._expected: Any = None
        self._timeout = timedelta(seconds=timeout)
        _backends[self] = dist.ProcessGroupGloo(store, 1 - self._peer, 2, self._timeout)

    def expect(self, timeout: float) -> None:
        """Tells the other rank that it may send. gloo holds a message back until then, which would cost a hop."""
        self._timeout = timedelta(seconds=timeout)
        self._expected = _backends[self].recv(_tensors(self._header), self._peer, 0)

    def send(self, data: bytes) -> None:
        _backends[self].send(_tensors(bytearray(_HEADER.pack(len(data), data))), self._peer, 0).wait(self._timeout)
        if len(data) > _ROOM:
            _backends[self].send(_tensors(bytearray(data[_ROOM:])), self._peer, 1).wait(self._timeout)
            # The receipt keeps this rank from ending too soon: gloo drops what is still under way when it closes.
            _backends[self].recv(_tensors(bytearray(1)), self._peer, 2).wait(self._timeout)

    def receive(self) -> bytes:
        self._expected.wait(self._timeout)
        self._expected = None
        length, start = _HEADER.unpack(self._header)
        if length <= _ROOM:
            return bytes(start[:length])
        rest = bytearray(length - _ROOM)
        _backends[self].recv(_tensors(rest), self._peer, 1).wait(self._timeout)
        _backends[self].send(_tensors(bytearray(1)), self._peer, 2).wait(self._timeout)
        return bytes(start + rest)

    def close(self) -> None:
        """Ends the backend's threads and connections. In a forked child it does nothing."""
        if os.getpid() == self._pid:
            self._expected = None
            _backends.pop(self, None)


def _tensors(data: bytearray) -> list[torch.Tensor]:
    return [torch.frombuffer(data, dtype=torch.uint8)]


@atexit.register
def _close_all() -> None:
    """Closes the open links while their threads can still take the GIL, which they need to free tensors."""
    for link in list(_backends):
        link.close()
