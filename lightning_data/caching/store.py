"""A table of byte strings in a `SharedFile`. It keeps what came first, and never evicts.

Entries are appended, and are also the nodes of a search tree on their keys' bits, so no index has to grow. A writer
links an entry only when it is whole. Readers therefore need no lock, and a writer may be killed at any moment.
"""

import os
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from lightning_data.caching.budget import allowance
from lightning_data.caching.files import START, Descriptor, SharedFile, new_file
from lightning_data.memory.segment import available_memory

KEY_BYTES = 16
_UNBOUND = -1
_GRANT = 2**26  # the most bytes that are added between two looks at the free room
_PAUSE = 2.0  # seconds for which a full cache does not try again
_SLOTS = 64  # for counters, so that processes seldom wait for each other

_NUMBER, _PAIR = struct.Struct("q"), struct.Struct("2q")
_SETTINGS = struct.Struct("q?4Q")  # the bound, whether it is on a disk, and its maker's `Descriptor`
_STATE = struct.Struct("3qd")
_NODE = struct.Struct(f"8q{KEY_BYTES}sq")  # children, key, and the number of parts, whose lengths and bytes follow
_SETTINGS_AT = START
_STATE_AT = _SETTINGS_AT + _SETTINGS.size
_FLAGS_AT = _STATE_AT + _STATE.size
_COUNTERS_AT = _FLAGS_AT + 8
_ROOT = _COUNTERS_AT + _SLOTS * _PAIR.size
_FIRST = _ROOT + _NODE.size


class _State(NamedTuple):
    end: int = _FIRST
    granted: int = _FIRST  # the size up to which there is known to be room
    entries: int = 0
    paused_until: float = 0.0  # not zero once an entry has found no room


def new_store(max_bytes: int | None, directory: str | None) -> SharedFile:
    file, bound = new_file(directory), _UNBOUND if max_bytes is None else max_bytes
    head = _SETTINGS.pack(bound, directory is not None, *file.descriptor()) + _STATE.pack(*_State())
    file.write(head.ljust(_FIRST - START, b"\0"), START)
    return file


class Store:
    def __init__(self, file: SharedFile) -> None:
        self._file = file

    def get(self, key: bytes) -> list[Any] | None:
        """Returns an entry's parts, each in new memory."""
        try:
            at, count = self._find(key)
            if not count:
                return None
            lengths = self._file.get(struct.Struct(f"{count}q"), at)
            parts, at = [np.empty(length, np.uint8) for length in lengths], at + count * _NUMBER.size
            for part in parts:
                self._file.read_into(part, at)
                at += len(part)
        except (OSError, struct.error):  # the disk has failed, or a link was read while it was being written
            return None
        return parts

    def _find(self, key: bytes) -> tuple[int, int]:
        """Returns where an entry's lengths are and their number, or else where its link would be and 0."""
        at, bits = _ROOT, int.from_bytes(key, "little")
        while True:
            node = self._file.get(_NODE, at)
            if node[8] == key:
                return at + _NODE.size, node[9]
            bits, branch = divmod(bits, 8)
            if node[branch] <= at:
                return at + branch * _NUMBER.size, 0
            at = node[branch]

    def put(self, key: bytes, parts: Sequence[memoryview]) -> None:
        """Keeps an entry if there is room."""
        head = _NODE.pack(*[0] * 8, key, len(parts)) + b"".join(_NUMBER.pack(part.nbytes) for part in parts)
        with suppress(OSError), self._file.locked(_STATE_AT):
            link, found = self._find(key)
            if found:
                return
            state = self._state()
            start, end = state.end, state.end + len(head) + sum(part.nbytes for part in parts)
            if end > state.granted:
                wanted = end + min(end, _GRANT)
                if end > (most := self._most(start, wanted)):
                    return self._refuse(state, pause=start > 0.9 * most)  # otherwise smaller entries may fit
                state = state._replace(granted=min(wanted, most))
            try:
                at = start
                for part in (memoryview(head), *parts):
                    self._file.write(part, at)
                    at += part.nbytes
            except OSError:
                os.ftruncate(self._file.fd, start)
                return self._refuse(state, pause=True)
            self._file.write(_STATE.pack(end, state.granted, state.entries + 1, state.paused_until), _STATE_AT)
            self._file.write(_NUMBER.pack(start), link)

    def _most(self, size: int, wanted: int) -> int:
        """Returns the size that it may reach. Whatever its bound, it leaves a tenth of the room that it found."""
        bound, on_disk, *maker = self._file.get(_SETTINGS, _SETTINGS_AT)
        if on_disk:
            disk = os.fstatvfs(self._file.fd)
            free = disk.f_bavail * disk.f_frsize
        elif bound == _UNBOUND:
            return allowance(Descriptor(*maker), size, wanted)
        else:
            free = available_memory()
        most = (free + size) * 9 // 10
        return most if bound == _UNBOUND else min(most, bound)

    def _refuse(self, state: _State, pause: bool) -> None:
        until = time.monotonic() + (_PAUSE if pause else 0)
        self._file.write(_STATE.pack(*state._replace(paused_until=until)), _STATE_AT)

    def _state(self) -> _State:
        return _State(*self._file.get(_STATE, _STATE_AT))

    def is_full(self) -> bool:
        return time.monotonic() < self._state().paused_until

    @contextmanager
    def claimed(self, key: bytes) -> Iterator[None]:
        """Makes the others who claim this key wait, so that they find the entry and do not load it too."""
        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(self._file.locked(_FIRST + int.from_bytes(key[:7], "little")))
            yield

    # What the report reads.

    def count(self, hits: int, misses: int) -> None:
        at = _COUNTERS_AT + os.getpid() % _SLOTS * _PAIR.size
        with suppress(OSError), self._file.locked(at):
            before = self._file.get(_PAIR, at)
            self._file.write(_PAIR.pack(before[0] + hits, before[1] + misses), at)

    def has_flag(self, number: int) -> bool:
        return os.pread(self._file.fd, 1, _FLAGS_AT + number) == b"\1"

    def raise_flag(self, number: int) -> bool:
        """Returns True for the first of all processes to raise it."""
        with suppress(OSError), self._file.locked(_FLAGS_AT):
            if not self.has_flag(number):
                self._file.write(b"\1", _FLAGS_AT + number)
                return True
        return False

    def figures(self) -> dict[str, Any]:
        state, counters = self._state(), self._file.get(struct.Struct(f"{2 * _SLOTS}q"), _COUNTERS_AT)
        return {
            "hits": sum(counters[0::2]),
            "misses": sum(counters[1::2]),
            "entries": state.entries,
            "bytes": state.end - _FIRST,
            "full": state.paused_until != 0,
        }
