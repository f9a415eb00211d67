"""Decides, for each call of a source, whether it is answered from the store and whether its result is kept."""

import errno
import os
import sys
import warnings
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from lightning_data.caching import values
from lightning_data.caching.budget import own_budget
from lightning_data.caching.draws import DrawWatch, Verdict
from lightning_data.caching.files import Handle, Ticket, open_file
from lightning_data.caching.store import Store, new_store
from lightning_data.objects.pickling import UnpicklableError

MISSING: Any = object()
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSYS)
_alive: "weakref.WeakSet[Keeper]" = weakref.WeakSet()


class Refusal(IntEnum):
    """Why some results are not kept. Each is a flag in the store."""

    RANDOM = 0
    UNPICKLABLE = 1


@dataclass(frozen=True)
class Settings:
    name: str  # of the source, for messages
    max_bytes: int | None
    directory: str | None


class Keeper:
    """The part of a cache that is not the user's. Without a ``handle`` it keeps nothing."""

    def __init__(self, settings: Settings, handle: Handle | None) -> None:
        self.settings, self.handle = settings, handle
        self._store: Store | None = None
        self._watch: tuple[int, DrawWatch] | None = None  # with the process that it belongs to
        _alive.add(self)

    def key(self, prefix: bytes, arguments: tuple[Any, ...]) -> bytes | None:
        """Returns None for a call that is not to be cached."""
        if self.handle is None:
            return None
        try:
            return values.key_of(prefix, arguments)
        except values.RandomArgumentError:
            self._warn_of_draws()
        except UnpicklableError as error:
            self._warn_of_pickling("arguments", error)
        self.store.count(hits=0, misses=1)
        return None

    @property
    def store(self) -> Store:
        assert self.handle is not None
        file, store = self.handle.file, self._store
        if store is None or store.file is not file:
            store = self._store = Store(file)
        return store

    def read(self, key: bytes) -> Any:
        """Returns a private copy of what was kept, or `MISSING`."""
        if (entry := self.store.get(key)) is not None:
            try:
                return values.load(entry)
            except UnpicklableError as error:
                self._warn_of_pickling("results", error)
        return MISSING

    def call(self, source: Any, key: bytes | None, load: Callable[[], Any]) -> Any:
        if key is None:
            return load()
        store = self.store
        if (result := self.read(key)) is MISSING:
            if store.is_full():
                store.count(hits=0, misses=1)
                return self.keep(None, load())
            watch, seldom_kept = self._watch_of(source), store.has_any_flag()
            with watch.alone_if_needed() as alone, nullcontext() if seldom_kept else store.claimed(key):
                if (result := self.read(key)) is MISSING:
                    store.count(hits=0, misses=1)
                    result, clean = self._judged(watch, load, alone)
                    return self.keep(key if clean else None, result)
        store.count(hits=1, misses=0)
        return result

    def call_unclaimed(self, source: Any, load: Callable[[], Any]) -> tuple[Any, bool]:
        """Returns the result of a call for many keys, and whether it may be kept."""
        if self.store.is_full():
            return load(), False
        watch = self._watch_of(source)
        with watch.alone_if_needed() as alone:
            return self._judged(watch, load, alone)

    def keep(self, key: bytes | None, result: Any) -> Any:
        """Returns a private copy of the result, if it can be copied, and keeps it if there is a key."""
        try:
            copy = values.load(entry := values.dump(result))  # the source may go on using its own
        except UnpicklableError as error:
            self._warn_of_pickling("results", error)
            return result
        if key is not None:
            self.store.put(key, entry)
        return copy

    def watch_anew(self) -> None:
        """Forgets what the source's calls have shown, since it has been changed."""
        self._watch = None

    def _watch_of(self, source: Any) -> DrawWatch:
        if self._watch is None or self._watch[0] != os.getpid():
            self._watch = os.getpid(), DrawWatch(source)
        return self._watch[1]

    def _judged(self, watch: DrawWatch, load: Callable[[], Any], alone: bool) -> tuple[Any, bool]:
        result, verdict = watch.run(load, alone)
        if verdict is Verdict.DREW:
            self._warn_of_draws()
        return result, verdict is Verdict.CLEAN

    def _warn_of_draws(self) -> None:
        if self.store.raise_flag(Refusal.RANDOM):
            warnings.warn(
                f"`cache({self.settings.name})` does not keep the calls that draw random numbers, since that would"
                " freeze your augmentation. Cache only the step before it, as in"
                " `ImageFolder(root, transform, loader=cache(default_loader))`.",
                stacklevel=2,
            )

    def _warn_of_pickling(self, what: str, error: UnpicklableError) -> None:
        if self.store.raise_flag(Refusal.UNPICKLABLE):
            warnings.warn(
                f"`cache({self.settings.name})` cannot keep calls with such {what}: {error}. Let the source"
                " take and return plain data, such as paths, images, arrays and tensors on the CPU.",
                stacklevel=2,
            )

    def __reduce__(self) -> Any:
        return _unpickled, (self.settings, None if self.handle is None else self.handle.file.ticket())


def any_cache_exists() -> bool:
    return bool(_alive)


def new_keeper(settings: Settings, site: str | None = None) -> Keeper:
    """Makes an empty cache. In a spawned process, one with a ``site`` is the one that its parent made there."""
    if sys.platform != "linux":
        return Keeper(settings, None)
    try:
        own_budget()
        return Keeper(settings, Handle(new_store(settings.max_bytes, settings.directory), site))
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        warnings.warn(
            f"A `cache` could not make its file, and keeps nothing: {error.strerror}. If its `directory` is full, make"
            " room there. If too many files are open, cache a whole `ConcatDataset` and not each of very many parts.",
            stacklevel=2,
        )
        return Keeper(settings, None)


def _unpickled(settings: Settings, ticket: Ticket | None) -> Keeper:
    """Joins the pickled cache if that is alive on this node, and otherwise starts an empty one."""
    if ticket is not None and sys.platform == "linux":
        try:
            if (file := open_file(ticket)) is not None:
                own_budget()
                return Keeper(settings, Handle(file))
        except OSError as error:
            warnings.warn(
                f"`cache({settings.name})` starts empty in this process, which may not open that of the one that made"
                f' it ({error.strerror}). If the job has changed its user, use `multiprocessing_context="fork"`.',
                stacklevel=2,
            )
    with suppress(OSError):  # another machine may lack the directory
        return new_keeper(settings)
    return Keeper(settings, None)
