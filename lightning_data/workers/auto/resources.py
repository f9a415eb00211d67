"""Finds a rank's share of its machine, and what its workers and their batches take of it."""

import socket
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any, NamedTuple

import psutil

from lightning_data.memory.segment import available_memory
from lightning_data.ranks.base import Ranks
from lightning_data.ranks.node import ranks_on_this_node
from lightning_data.report.cores import allowed_cores, share_of_cores
from lightning_data.workers.auto.tuner import Room

_FOR_WORKERS = 0.75  # of the memory that the rank would have free without them
_AHEAD_BYTES = 2**30  # or an eighth of that memory, if that is less


class Share(NamedTuple):
    cores: int
    local_ranks: int


def share_of_machine(ranks: Ranks, replicas: int) -> Share:
    """Returns this rank's share. A core counts for all ranks that may run on it, in equal parts. A collective."""
    if ranks.size == 1:
        local_ranks = ranks_on_this_node(replicas)
        return Share(share_of_cores(local_ranks), local_ranks)
    host, own = socket.gethostname(), allowed_cores()
    local = [cores for name, cores in ranks.gather((host, own)) if name == host]
    users = Counter(core for cores in local for core in cores)
    return Share(share_of_cores(len(local), sum(1 / users[core] for core in own)), len(local))


class MemoryGauge:
    """Tells the `Room` for one loader. Reading a process's own memory is slow, so it reads only now and then."""

    def __init__(self, local_ranks: int) -> None:
        self._local_ranks = local_ranks
        self._room, self._workers, self._due = Room(0, 0), -1, 0.0

    def read(self, processes: Sequence[Any], batch_bytes: int) -> Room:
        """Returns the room, given the workers that exist and the bytes of the batches that each has under way."""
        started = perf_counter()
        if len(processes) != self._workers or started >= self._due:
            each = _worker_bytes(processes) + batch_bytes
            total = available_memory() // self._local_ranks + each * len(processes)
            workers = int(_FOR_WORKERS * total / each)
            self._room = Room(workers if processes else max(workers, 1), min(_AHEAD_BYTES, total // 8))
            self._workers, self._due = len(processes), started + max(1.0, 200 * (perf_counter() - started))
        return self._room


def _worker_bytes(processes: Sequence[Any]) -> int:
    """Returns what the oldest worker holds alone. If that is unknown, a worker may come to copy all of the rank."""
    with suppress(IndexError, AttributeError, psutil.Error):  # there is none, it is a thread, or it has ended
        return max(int(psutil.Process(processes[0].pid).memory_full_info().uss), 1)
    return int(psutil.Process().memory_info().rss)
