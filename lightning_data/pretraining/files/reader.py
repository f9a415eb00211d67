"""Reads one reader's files, shuffles and transforms their items, and says at any moment where it is."""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_data.pretraining.files.events import ReaderEvents
from lightning_data.pretraining.files.open_file import OpenFile
from lightning_data.pretraining.files.plan import Plan
from lightning_data.pretraining.files.redealing import ReaderPosition
from lightning_data.pretraining.files.source import FileSource
from lightning_data.pretraining.files.window import Piece, Window

_OPEN_FILES = 4  # from which a window is filled at a time. Each may be in memory as a whole
_EMPTY_PASSES = 40  # for each reader, before an endless stream gives up. A tiny source has no item for it in most

Entry = tuple[Any, int, Any]  # a file's name, an item's number in it, and the item


def first_state(plan: Plan) -> dict[str, bytes]:
    return {"plan": plan.encode(), "window": Window(plan.first_pass).encode(), "given": b"0"}


def position_in(state: Mapping[str, bytes]) -> ReaderPosition:
    return ReaderPosition(Plan.decode(state["plan"]), Window.decode(state["window"]), int(state["given"]))


@dataclass(eq=False)
class _Feed:
    """A file from which windows are filled. It is read one item ahead, so that its end is known in time."""

    file: OpenFile
    items: Iterator[tuple[int, Any]]
    ahead: tuple[int, Any] | None = None
    taken: list[Entry] = field(default_factory=list)  # for the window that is being filled

    def take(self, count: int) -> int:
        """Takes up to ``count`` items, and returns how many."""
        before = len(self.taken)
        while self.ahead is not None and len(self.taken) < before + count:
            self.taken.append((self.file.name, *self.ahead))
            self.ahead = next(self.items, None)
        return len(self.taken) - before

    def piece(self) -> Piece:
        end = self.file.seen.items if self.ahead is None else self.ahead[0]
        start = self.taken[0][1] if self.taken else end
        return Piece(self.file.at, start, end, len(self.taken), self.ahead is None, self.file.seen)


class FileReader:
    """Goes on from a state, which `first_state` makes for a reader that has yet to begin."""

    def __init__(self, source: FileSource, state: Mapping[str, bytes], events: ReaderEvents) -> None:
        self._source, self._events, self._state = source, events, dict(state)
        self._plan, self._window, self._given = position_in(state)
        self._encoded = self._window  # the window that `_state` has
        self._latest: tuple[OpenFile, int] | None = None  # without a shuffle: the open file, and its next item

    def state(self) -> dict[str, bytes]:
        window = self._window
        if self._latest is not None:
            file, item = self._latest
            window = window._replace(pieces=(Piece(file.at, item, item, 0, False, file.seen),))
        if window is not self._encoded:
            self._state["window"], self._encoded = window.encode(), window
        return {**self._state, "given": b"%d" % self._given}

    def items(self) -> Generator[Any, None, None]:
        transform, empty_passes = self._source.transform, 0
        while self._source.repeat or not self._window.pass_number:
            if self._window.pass_number >= self._plan.first_whole_pass:
                empty_passes += 1
            for name, number, item in self._shuffled() if self._source.shuffle else self._in_order():
                try:
                    result = item if transform is None else self._events.transform(transform, item)
                except Exception as error:
                    self._events.failed(error, (name, number), f"transforming item {number} of {name!r}")
                else:
                    empty_passes = 0
                    yield result
            if not self._source.repeat:
                return
            if empty_passes > _EMPTY_PASSES * self._plan.readers:
                raise RuntimeError(
                    f"A `FileStream` with `repeat=True` gets no item from its files, such as"
                    f" {self._source.files.name(0)!r}, and would wait for ever. Check `read` and `transform`."
                )
            self._window = Window(self._window.pass_number + 1)

    def _begin_pass(self) -> None:
        self._share = self._plan.share(self._window.pass_number, len(self._source.files))
        self._numbers = self._source.numbers_at(self._share.places, self._plan.seed, self._window.pass_number)

    def _open(self, at: int, piece: Piece | None = None) -> tuple[OpenFile, Iterator[tuple[int, Any]]]:
        file = OpenFile(self._source, self._numbers[at], self._share, at, None if piece is None else piece.seen)
        return file, file.own_items(0 if piece is None else piece.start, self._events)

    def _in_order(self) -> Iterator[Entry]:
        self._begin_pass()
        pieces = {piece.at: piece for piece in self._window.pieces}
        for at in range(min(pieces, default=self._window.opened), len(self._numbers)):
            file, items = self._open(at, pieces.get(at))
            self._window = Window(self._window.pass_number, at + 1)
            for number, item in items:
                self._latest = file, number + 1
                yield file.name, number, item
            self._latest = None

    def _shuffled(self) -> Iterator[Entry]:
        self._begin_pass()
        feeds, entries = self._refill()
        while True:
            for at in self._window.order(self._plan)[self._given :].tolist():
                self._given += 1
                if (entry := entries.pop(at, None)) is not None:  # a file may have changed or failed since
                    yield entry
            if not feeds and self._window.opened == len(self._numbers):
                self._window, self._given = self._window._replace(pieces=()), 0
                return
            feeds, entries = self._fill(feeds)

    def _feed(self, at: int, piece: Piece | None = None) -> _Feed:
        file, items = self._open(at, piece)
        return _Feed(file, items, next(items, None))

    def _fill(self, feeds: list[_Feed]) -> tuple[list[_Feed], dict[int, Entry]]:
        """Fills the next window evenly from the open files. Returns those that stay open, and its items by number."""
        window, room, used = self._window, self._source.buffer_size, list(feeds)
        opened = window.opened
        while room and (feeds or opened < len(self._numbers)):
            while len(feeds) < _OPEN_FILES and opened < len(self._numbers):
                used.append(feed := self._feed(opened))
                feeds, opened = [*feeds, feed], opened + 1
            each = max(room // len(feeds), 1)
            for feed in feeds:
                room -= feed.take(min(each, room))
            feeds = [feed for feed in feeds if feed.ahead is not None]
        pieces = tuple(feed.piece() for feed in used if feed.taken or feed.ahead is not None)
        self._window, self._given = Window(window.pass_number, opened, window.number + 1, pieces), 0
        entries = dict(enumerate(entry for feed in used for entry in feed.taken))
        for feed in feeds:
            feed.taken = []
        return feeds, entries

    def _refill(self) -> tuple[list[_Feed], dict[int, Entry]]:
        """Reads the window of a loaded state again, but for the files that were finished."""
        feeds, entries, first = [], dict[int, Entry](), 0
        unfinished = {piece.at for piece, _ in self._window.pieces_left(self._plan, self._given)}
        for piece in self._window.pieces:
            if piece.at in unfinished:
                feed = self._feed(piece.at, piece)
                feed.take(piece.size)
                entries.update(enumerate(feed.taken, first))
                feed.taken = []
                if not piece.last and feed.ahead is not None:
                    feeds.append(feed)
            first += piece.size
        for at in self._window.order(self._plan)[: self._given].tolist():
            entries.pop(at, None)
        return feeds, entries
