"""Reads one file for one reader, and checks that it gives what it gave before a resume."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lightning_data.objects.fingerprint import fingerprint
from lightning_data.pretraining.files.events import ReaderEvents
from lightning_data.pretraining.files.plan import Share
from lightning_data.pretraining.files.progress import Seen
from lightning_data.pretraining.files.source import FileSource


class OpenFile:
    """Counts and digests a file's items. It holds no iterator, so that a file is closed once its reader is dropped."""

    def __init__(self, source: FileSource, number: int, share: Share, at: int, seen: Seen | None = None) -> None:
        self._source, self._number, self._share, self.at = source, number, share, at
        self._progress = share.progress_at(share.places[at])
        self._earlier = max(self._progress.seen, seen or Seen())
        self._count, self._digest, self._ended = 0, 0, False
        self.name = source.files.name(number)

    @property
    def seen(self) -> Seen:
        return max(self._earlier, Seen(self._count, self._digest, self._ended))

    def own_items(self, start: int, events: ReaderEvents) -> Iterator[tuple[int, Any]]:
        """Yields the reader's unconsumed items from ``start`` on, each with its number in the file."""
        stripe, stripes, progress = self._share.stripe, self._share.stripes, self._progress
        is_begun, held, held_digest = bool(progress.before or progress.others), None, None
        for number, item in enumerate(self._all_items(events)):
            digest = _digest(item)
            if item is held and held_digest not in (None, digest) and self._source.shuffle:
                raise RuntimeError(
                    f"`read` has changed an item of {self.name!r} after it yielded it, and a `FileStream` that"
                    " shuffles holds items for a while. Yield a new object each time."
                )
            held, held_digest = item, digest
            self._count, self._digest = number + 1, zlib.crc32(digest.to_bytes(8, "little"), self._digest)
            if self._count >= self._earlier.items > 0:
                self._compare(events)
            if not number and stripes > 1:
                events.shared_file_began(self.name, digest)
            if number >= start and number % stripes == stripe and not (is_begun and progress.has_consumed(number)):
                yield number, item
        if self._ended and self._count < self._earlier.items:
            self._warn_of_change(events)

    def _all_items(self, events: ReaderEvents) -> Iterator[Any]:
        try:
            items = self._source.read(self._source.files.get(self._number))
            if not (is_wrong := items is None or isinstance(items, str | bytes | dict)):
                yield from items
        except Exception as error:
            return events.failed(error, (self.name, "rest"), f"reading {self.name!r} from item {self._count} on")
        if is_wrong:
            raise TypeError(
                f"`read` must yield a file's items or return a list of them, and for {self.name!r} it has returned a"
                f" `{type(items).__name__}`. If that is the file's one item, write `yield` in place of `return`."
            )
        self._ended = True

    def _compare(self, events: ReaderEvents) -> None:
        earlier = self._earlier
        if self._digest != earlier.digest if self._count == earlier.items else earlier.ended:
            self._warn_of_change(events)

    def _warn_of_change(self, events: ReaderEvents) -> None:
        self._earlier = Seen()
        events.warn(
            f"The file {self.name!r} gives other items than it gave before the checkpoint. The resume goes by their"
            " numbers, so some of that file's items may be repeated or missed. Leave files as they are during a run,"
            " and let `transform` draw random numbers rather than `read`."
        )


def _digest(item: Any) -> int:
    """Digests an item. It runs for each one, so the usual kinds take a short way. Checkpoints hold the result."""
    kind = type(item)
    if kind is str:
        item, kind = item.encode(errors="replace"), bytes
    if kind is bytes:
        return zlib.crc32(item)
    if kind is dict:
        return zlib.crc32(struct.pack(f"{len(item)}Q", *[_digest(value) for value in item.values()]))
    if kind is list and item and type(item[0]) is int:
        with suppress(struct.error):
            return zlib.crc32(struct.pack(f"{len(item)}q", *item))
    return item % 2**63 if kind is int else fingerprint(item, sampled=True)
