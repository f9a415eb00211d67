"""Connects two ranks of one machine by a Unix socket.

A message through gloo passes one more thread, which waits for a core when all cores are busy.
"""

import os
import secrets
import socket
import struct
from contextlib import suppress

_CREDENTIALS = struct.Struct("3i")  # process, user, group
_LENGTH = struct.Struct("q")
_SMALL = 256  # bytes, which hold a step's agreement


def same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


class LocalLink:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    def expect(self, timeout: float) -> None:
        if timeout != self._socket.gettimeout():
            self._socket.settimeout(timeout)

    def send(self, data: bytes) -> None:
        self._socket.sendall(_LENGTH.pack(len(data)) + data, socket.MSG_NOSIGNAL)

    def receive(self) -> bytes:
        """Returns the next message. It cannot read beyond that, since the two ranks take turns."""
        first = self._socket.recv(_SMALL)
        if len(first) > _LENGTH.size and len(first) == _LENGTH.size + _LENGTH.unpack_from(first)[0]:
            return first[_LENGTH.size :]
        data = bytearray(first)
        while len(data) < _LENGTH.size or len(data) < _LENGTH.size + _LENGTH.unpack_from(data)[0]:
            if not (piece := self._socket.recv(2**16)):
                raise ConnectionResetError
            data += piece
        return bytes(data[_LENGTH.size :])

    def close(self) -> None:
        with suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)  # forked workers hold the socket too


def listen_locally(ranks: int) -> socket.socket:
    """Returns a socket with a random name, which only processes of this machine and network namespace can reach."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0lightning_data/{secrets.token_hex(16)}")
    listener.listen(ranks)
    return listener


def connect_locally(address: bytes) -> LocalLink | None:
    """Returns None if nobody of this user listens there, as for a rank in another container."""
    connection = socket.socket(socket.AF_UNIX)
    if connection.connect_ex(address) == 0 and same_user(connection):
        return LocalLink(connection)
    connection.close()
    return None


def accept_locally(listener: socket.socket, timeout: float) -> LocalLink:
    listener.settimeout(timeout)
    while not same_user(connection := listener.accept()[0]):
        connection.close()
    return LocalLink(connection)
