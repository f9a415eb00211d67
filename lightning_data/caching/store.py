"""A table of entries in a `SharedFile`. It keeps what came first, and never evicts.

Entries are appended, and are also the nodes of a search tree on their keys' bits, so no index has to grow. A writer
links an entry only when it is whole. Readers therefore need no lock, and a writer may be killed at any moment.
"""

import os
import struct
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

from lightning_data.caching.budget import allowance
from lightning_data.caching.files import START, Descriptor, SharedFile, new_file
from lightning_data.memory.segment import available_memory

KEY_BYTES = 16
_UNBOUND = -1
_GRANT = 2**26  # the most bytes that are added between two looks at the free room
_PAUSE = 2.0  # seconds for which a full cache does not try again
_SLOTS = 64  # for counters, so that processes seldom add to the same

_NUMBER, _PAIR = struct.Struct("q"), struct.Struct("2q")
_SETTINGS = struct.Struct("q?4Q")  # the bound, whether it is on a disk, and its maker's `Descriptor`
_STATE = struct.Struct("3qd")
# An entry begins with its children, its key, its text's length and its number of buffers. The buffers' lengths
# follow, then the text, and then the buffers.
_NODE = struct.Struct(f"8q{KEY_BYTES}s2q")
_SETTINGS_AT = START
_STATE_AT = _SETTINGS_AT + _SETTINGS.size
_FLAGS_AT = _STATE_AT + _STATE.size
_COUNTERS_AT = _FLAGS_AT + 8
_ROOT = _COUNTERS_AT + _SLOTS * _PAIR.size
_FIRST = _ROOT + _NODE.size


class Entry(NamedTuple):
    text: bytes
    buffers: Sequence[Any]  # arrays of bytes


class _State(NamedTuple):
    end: int = _FIRST
    granted: int = _FIRST  # the size up to which there is known to be room
    entries: int = 0
    paused_until: float = 0.0  # not zero once an entry has found no room


def new_store(max_bytes: int | None, directory: str | None) -> SharedFile:
    file, bound = new_file(directory), _UNBOUND if max_bytes is None else max_bytes
    head = _SETTINGS.pack(bound, directory is not None, *file.descriptor()) + _STATE.pack(*_State())
    with file.lock:  # which raises here on a file system without locks
        file.write(head.ljust(_FIRST - START, b"\0"), START)
    return file


class Store:
    def __init__(self, file: SharedFile) -> None:
        self.file = file
        self._bound, self._on_disk, *self._maker = file.get(_SETTINGS, _SETTINGS_AT)

    def get(self, key: bytes) -> Entry | None:
        """Returns an entry in new memory."""
        try:
            at, node = self._find(key)
            if node is None:
                return None
            table, buffers = node[10] * _NUMBER.size, []
            rest = self.file.read(table + node[9], at := at + _NODE.size).tobytes()
            at += len(rest)
            for (length,) in _NUMBER.iter_unpack(rest[:table]):
                buffers.append(self.file.read(length, at))
                at += length
            return Entry(rest[table:], buffers)
        except (OSError, struct.error):  # the disk has failed, or a link was read while it was being written
            return None

    def _find(self, key: bytes) -> tuple[int, Any]:
        """Returns where an entry is and its `_NODE`, or else where its link would be and None."""
        fd, at, bits = self.file.fd, _ROOT, int.from_bytes(key, "little")
        while True:
            node = _NODE.unpack(os.pread(fd, _NODE.size, at))
            if node[8] == key:
                return at, node
            bits, branch = bits >> 3, bits & 7
            if node[branch] <= at:
                return at + branch * _NUMBER.size, None
            at = node[branch]

    def put(self, key: bytes, entry: Entry) -> None:
        """Keeps an entry if there is room."""
        lengths = list(map(len, entry.buffers))
        head = b"".join(
            [_NODE.pack(*[0] * 8, key, len(entry.text), len(lengths)), *map(_NUMBER.pack, lengths), entry.text]
        )
        with suppress(OSError), self.file.lock:
            link, known = self._find(key)
            if known is not None:
                return
            state = self._state()
            start, end = state.end, state.end + len(head) + sum(lengths)
            if end > state.granted:
                wanted = end + min(end, _GRANT)
                if end > (most := self._most(start, wanted)):
                    return self._refuse(state, pause=start > 0.9 * most)  # otherwise smaller entries may fit
                state = state._replace(granted=min(wanted, most))
            try:
                at = start
                for piece in (head, *entry.buffers):
                    self.file.write(piece, at)
                    at += len(piece)
            except OSError:
                os.ftruncate(self.file.fd, start)
                return self._refuse(state, pause=True)
            self.file.write(_STATE.pack(end, state.granted, state.entries + 1, state.paused_until), _STATE_AT)
            self.file.write(_NUMBER.pack(start), link)

    def _most(self, size: int, wanted: int) -> int:
        """Returns the size that it may reach. Whatever its bound, it leaves a tenth of the room that it found."""
        if self._on_disk:
            disk = os.fstatvfs(self.file.fd)
            free = disk.f_bavail * disk.f_frsize
        elif self._bound == _UNBOUND:
            return allowance(Descriptor(*self._maker), size, wanted)
        else:
            free = available_memory()
        most = (free + size) * 9 // 10
        return most if self._bound == _UNBOUND else min(most, self._bound)

    def _refuse(self, state: _State, pause: bool) -> None:
        until = time.monotonic() + (_PAUSE if pause else 0)
        self.file.write(_STATE.pack(*state._replace(paused_until=until)), _STATE_AT)

    def _state(self) -> _State:
        return _State(*self.file.get(_STATE, _STATE_AT))

    def is_full(self) -> bool:
        return time.monotonic() < self._state().paused_until

    def claimed(self, key: bytes) -> AbstractContextManager[None]:
        """Makes the others who claim this key wait, so that they find the entry and do not load it too."""
        return self.file.claimed(_FIRST + int.from_bytes(key[:7], "little"))

    # What the report reads.

    def count(self, hits: int, misses: int) -> None:
        at = _COUNTERS_AT + os.getpid() % _SLOTS * _PAIR.size
        try:
            if hits:
                self.file.add(hits, at)
            if misses:
                self.file.add(misses, at + _NUMBER.size)
        except OSError:  # the disk is full
            pass

    def has_any_flag(self) -> bool:
        return any(os.pread(self.file.fd, _COUNTERS_AT - _FLAGS_AT, _FLAGS_AT))

    def has_flag(self, number: int) -> bool:
        return os.pread(self.file.fd, 1, _FLAGS_AT + number) == b"\1"

    def raise_flag(self, number: int) -> bool:
        """Returns True for the first of all processes to raise it."""
        with suppress(OSError), self.file.lock:
            if not self.has_flag(number):
                self.file.write(b"\1", _FLAGS_AT + number)
                return True
        return False

    def figures(self) -> dict[str, Any]:
        state, counters = self._state(), self.file.get(struct.Struct(f"{2 * _SLOTS}q"), _COUNTERS_AT)
        return {
            "hits": sum(counters[0::2]),
            "misses": sum(counters[1::2]),
            "entries": state.entries,
            "bytes": state.end - _FIRST,
            "full": state.paused_until != 0,
        }
