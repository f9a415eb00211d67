"""Reduces integers over the ranks of one machine: each sends its own to rank 0 over a socket, and rank 0 answers.

A gloo collective takes several rounds, each through two more threads, which wait for a core when all cores are busy.
"""

import os
import secrets
import socket
import struct
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import torch.distributed as dist

from lightning_data.ranks.base import Ranks

_CREDENTIALS = struct.Struct("3i")  # process, user, group


def same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


class LocalAllReduce:
    def __init__(self, peers: list[socket.socket], is_hub: bool) -> None:
        self._peers, self._is_hub = peers, is_hub

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        form = struct.Struct(f"{len(values) + 1}q")  # an empty message would pass for a closed connection
        result: Sequence[int] = [0, *map(int, values)]
        try:
            if self._is_hub:
                result = list(map(max, result, *(form.unpack(peer.recv(form.size + 1)) for peer in self._peers)))
            for peer in self._peers:
                peer.send(form.pack(*result), socket.MSG_NOSIGNAL)
            if not self._is_hub:
                result = form.unpack(self._peers[0].recv(form.size + 1))
        except (ConnectionError, TimeoutError, struct.error) as error:
            self.close()
            what = "did not come in time" if isinstance(error, TimeoutError) else "has ended, or is at another point"
            raise dist.DistNetworkError(f"This rank waited to agree with the others, and one {what}.") from error
        return list(result[1:])

    def close(self) -> None:
        for peer in self._peers:
            with suppress(OSError), peer:
                peer.shutdown(socket.SHUT_RDWR)  # forked workers hold the socket too


def connect_locally(ranks: Ranks, timeout: float) -> LocalAllReduce | None:
    """Connects each rank to rank 0. Returns None on all ranks if one cannot, as on another node. A collective."""
    if sys.platform != "linux" or ranks.size == 1:
        return None
    with ExitStack() as stack:
        own = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        own.settimeout(timeout)
        if ranks.rank == 0:
            own.bind(f"\0lightning_data/{secrets.token_hex(16)}")
            own.listen(ranks.size)
        address = ranks.broadcast(own.getsockname())
        if ranks.all_reduce_max([ranks.rank > 0 and not (own.connect_ex(address) == 0 and same_user(own))])[0]:
            return None
        if ranks.rank:
            stack.pop_all()
            return LocalAllReduce([own], is_hub=False)
        peers: list[socket.socket] = []
        while len(peers) < ranks.size - 1:
            peer = own.accept()[0]
            peer.settimeout(timeout)
            if same_user(peer):
                peers.append(peer)
            else:
                peer.close()
        return LocalAllReduce(peers, is_hub=True)
