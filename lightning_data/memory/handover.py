"""Lets the first local rank that asks build a file, and hands its descriptor to the others.

Binding an abstract socket elects the builder. Nobody waits for a rank that does not ask, and a builder that dies
breaks the connection.
"""

import errno
import hashlib
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from lightning_data.ranks.base import RankFailedError
from lightning_data.ranks.local_link import same_user
from lightning_data.ranks.node import Node

_TELLING = 3.0  # seconds for which a failed builder stays to tell the others


def once_per_node(node: Node, key: str, build: Callable[[], int], describe: Callable[[Exception], str]) -> int:
    """Returns a descriptor of the file that one call of ``build`` on this node made."""
    address = b"\0lightning_data/" + hashlib.sha256(f"{node.name}/{key}".encode()).hexdigest().encode()
    while True:
        server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            server.bind(address)
        except OSError as error:
            server.close()
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            server.listen(node.ranks)
            return _build_and_serve(server, node, build, describe)
        with suppress(ConnectionRefusedError):  # it does not listen yet, or no longer
            return _receive(address)
        time.sleep(0.01)


def _build_and_serve(
    server: socket.socket, node: Node, build: Callable[[], int], describe: Callable[[Exception], str]
) -> int:
    def serve(message: bytes, fds: list[int]) -> threading.Thread:
        thread = threading.Thread(target=_serve, args=(server, node, message, fds), daemon=True)
        thread.start()
        return thread

    try:
        fd = build()
    except Exception as error:
        serve(describe(error).encode(errors="replace"), []).join(_TELLING)
        raise
    serve(b"ready", [os.dup(fd)])
    return fd


def _serve(server: socket.socket, node: Node, message: bytes, fds: list[int]) -> None:
    server.settimeout(0.2)
    waiting = node.ranks - 1
    with server:
        while waiting and not node.over.is_set():
            with suppress(TimeoutError, ConnectionError), server.accept()[0] as client:
                if same_user(client):
                    waiting -= 1
                    socket.send_fds(client, [message], fds)
        server.shutdown(socket.SHUT_RDWR)  # forked workers may hold the socket too
    for fd in fds:
        os.close(fd)


def _receive(address: bytes) -> int:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
        client.settimeout(None)
        client.connect(address)
        if not same_user(client):
            raise PermissionError("A process of another user answered for the rank that builds the shared data.")
        message, fds = b"", list[int]()
        with suppress(ConnectionResetError):
            message, fds, _, _ = socket.recv_fds(client, 2**16, 1)
    if not fds:
        died = "The rank that built the shared data ended before it was ready. It may have run out of memory."
        raise RankFailedError(message.decode() or died)
    os.set_inheritable(fds[0], False)
    return fds[0]
