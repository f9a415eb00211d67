"""Packs a stream of documents into rows, and holds the tokens that are waiting for one."""

import io
import json
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_data.pretraining.documents import Document, as_document, check_columns, document_length
from lightning_data.pretraining.rows import build_row

# Whole documents are chosen from a pool that holds the tokens of so many rows, or at most so many documents.
_POOL_ROWS, _POOL_DOCUMENTS = 12, 256
_LONG = 2**22  # tokens
_EMPTY = 100_000  # documents in a row

Row = dict[str, torch.Tensor]


def packer_state(waiting: Sequence[Document] = ()) -> dict[str, bytes]:
    """Returns the state of a packer that begins with these documents."""
    return {"waiting": _encode(waiting), "counts": b"[0, 0]"}


def waiting_in(state: Mapping[str, bytes]) -> list[Document]:
    """Returns the tokens that have been read and are in no row yet."""
    waiting, (_, used) = _decode(state["waiting"]), json.loads(state["counts"])
    return [_slice(waiting[0], used, None), *waiting[1:]] if waiting else []


class Packer:
    def __init__(
        self, length: int, split: bool, pad_value: int, state: Mapping[str, bytes], warn: Callable[[str], None]
    ) -> None:
        self._length, self._split, self._pad_value, self._warn = length, split, pad_value, warn
        self._waiting = waiting_in(state)  # oldest first
        self._used = 0  # tokens of the first of those that are in rows
        self._read: int = json.loads(state["counts"])[0]  # documents
        self._encoded: tuple[list[Document], bytes] | None = None
        self._keys = set(self._waiting[0]) if self._waiting else None
        self.source_ended = False

    def state(self) -> dict[str, bytes]:
        """Returns the state. A long document is encoded once, however many rows it fills."""
        if self._encoded is None or list(map(id, self._encoded[0])) != list(map(id, self._waiting)):
            self._encoded = list(self._waiting), _encode(self._waiting)
        return {"waiting": self._encoded[1], "counts": json.dumps([self._read, self._used]).encode()}

    def rows(self, values: Iterator[Any]) -> Generator[Row, None, None]:
        for document in () if self._split else self._waiting:
            self._check_fits(document, "that was read before the checkpoint")
        while pieces := self._cut(values) if self._split else self._choose(values):
            yield build_row(pieces, self._length, self._pad_value)

    def _read_one(self, values: Iterator[Any]) -> int:
        """Adds the next document that has tokens to those that wait. Returns its length, or 0 at the stream's end."""
        for empty in count():
            if self.source_ended:
                break
            if empty == _EMPTY:
                raise ValueError(
                    f"`pack` has read {_EMPTY} documents in a row that have no token. Check the code that makes them,"
                    " or leave empty ones out of the stream."
                )
            try:
                value = next(values)
            except StopIteration:
                self.source_ended = True
                break
            document, self._read = as_document(value, self._read), self._read + 1
            if size := document_length(document):
                self._check(document, size)
                # A stream may refill its arrays. Those that were made from lists are ours, and cannot be written to.
                self._waiting.append(document if type(value) is list else _copied(document))
                return size
        return 0

    def _check(self, document: Document, size: int) -> None:
        self._keys = self._keys or set(document)
        check_columns(document, self._keys)
        if not self._split:
            self._check_fits(document, self._read - 1)
        elif size > _LONG:
            self._warn(
                f"`pack` got a document of more than {_LONG} tokens, and checkpoints must hold it until it is used up."
                " Let the stream yield it in parts."
            )

    def _check_fits(self, document: Document, name: object) -> None:
        if (size := document_length(document)) > self._length:
            raise ValueError(
                f"`pack(split=False)` cannot fit document {name} of its stream, with {size} tokens, into a row of"
                f" {self._length}. Truncate the documents, or pass `split=True`."
            )

    def _cut(self, values: Iterator[Any]) -> list[Document]:
        pieces, room = [], self._length
        while room and (self._waiting or self._read_one(values)):
            document, start = self._waiting[0], self._used
            size = document_length(document)
            end = min(size, start + room)
            pieces.append(document if end - start == size else _slice(document, start, end))
            room, self._used = room - (end - start), end % size
            if not self._used:
                del self._waiting[0]
        return pieces

    def _choose(self, values: Iterator[Any]) -> list[Document]:
        sizes = list(map(document_length, self._waiting))
        tokens = sum(sizes)
        while tokens < _POOL_ROWS * self._length and (len(sizes) < _POOL_DOCUMENTS or tokens < 2 * self._length):
            if not (size := self._read_one(values)):
                break
            sizes.append(size)
            tokens += size
        if not sizes:
            return []
        chosen = [0, *(1 + at for at in _fullest(sizes[1:], self._length - sizes[0]))]  # so none waits for ever
        return [self._waiting.pop(at) for at in reversed(chosen)][::-1]


def _fullest(sizes: Sequence[int], room: int) -> list[int]:
    """Returns the places of the sizes that fill the room best. It goes no further into the list than it must."""
    sums, within = [1], (2 << room) - 1  # bit n of `sums[k]` says whether some of the first k sizes add up to n
    for size in sizes:
        if sums[-1] >> room:
            break
        sums.append((sums[-1] | sums[-1] << size) & within)
    chosen, left = [], sums[-1].bit_length() - 1
    for at in reversed(range(len(sums) - 1)):
        if not sums[at] >> left & 1:
            chosen.append(at)
            left -= sizes[at]
    return chosen[::-1]


def _slice(document: Document, start: int, end: int | None) -> Document:
    return {key: column[start:end] for key, column in document.items()}


def _copied(document: Document) -> Document:
    return {key: column.copy() if column.flags.writeable else column for key, column in document.items()}


def _encode(documents: Sequence[Document]) -> bytes:
    """Writes a line of JSON with the keys and lengths, and then each key's values in NumPy's format."""
    if not documents:
        return b""
    columns = {key: np.concatenate([document[key] for document in documents]) for key in documents[0]}
    first = next(iter(columns.values()))
    copies = [key for key, each in list(columns.items())[1:] if each.dtype == first.dtype and (each == first).all()]
    file = io.BytesIO()
    file.write(json.dumps([list(columns), copies, list(map(document_length, documents))]).encode() + b"\n")
    for key, column in columns.items():
        if key not in copies:
            np.save(file, _narrowed(column), allow_pickle=False)
    return file.getvalue()


def _narrowed(column: NDArray[Any]) -> NDArray[Any]:
    if column.dtype.kind not in "iu":
        return column
    kind = np.result_type(np.min_scalar_type(column.min()), np.min_scalar_type(column.max()))
    return column.astype(kind) if kind.kind in "iu" else column


def _decode(data: bytes) -> list[Document]:
    if not data:
        return []
    file, columns = io.BytesIO(data), dict[str, NDArray[Any]]()
    keys, copies, sizes = json.loads(file.readline())
    for key in keys:
        columns[key] = columns[keys[0]] if key in copies else np.load(file, allow_pickle=False)
    ends = np.cumsum(sizes).tolist()
    return [_slice(columns, end - size, end) for size, end in zip(sizes, ends, strict=True)]
