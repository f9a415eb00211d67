"""The dataset that `pack` makes of indexable documents, and the measuring of their lengths."""

import io
import operator
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from tqdm.auto import tqdm

from lightning_data.objects.notes import add_note
from lightning_data.objects.parts import leads_to_data
from lightning_data.objects.snapshot import Snapshot
from lightning_data.objects.walk import find
from lightning_data.order.packed import Numbers, Piece, RowLayout
from lightning_data.pretraining.documents import Document, as_document, document_length
from lightning_data.pretraining.rows import build_row
from lightning_data.ranks.node import current_node

_QUIET = 1.0  # seconds of measuring before a progress bar shows
_AT_ONCE = 2**12  # documents that Arrow measures
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")


class PackedDataset(Dataset[dict[str, torch.Tensor]]):
    """Builds each row from its own documents when it is asked for."""

    def __init__(self, documents: Any, layout: RowLayout, length: int, pad_value: int) -> None:
        self.documents = documents
        self._layout, self._length, self._pad_value = layout, length, pad_value

    def __len__(self) -> int:
        return self._layout.rows

    def __getitem__(self, index: Any) -> dict[str, torch.Tensor]:
        if not -len(self) <= (row := operator.index(index)) < len(self):
            raise IndexError(f"There is no row {row} among the {len(self)} that `pack` has made.")
        pieces = list(map(self._load, self._layout.pieces(row % len(self))))
        return build_row(pieces, self._length, self._pad_value)

    def _load(self, piece: Piece) -> Document:
        number, start, stop, size = piece
        value, is_whole = _read(self.documents, number), stop - start == size
        if not is_whole and _is_lists_of(value, size):  # or each row of a long document would convert all of it
            return as_document(_cut(value, start, stop), number)
        document = as_document(value, number)
        if (found := document_length(document)) != size:
            raise ValueError(
                f"Document {number} has {found} tokens, and `pack` planned its rows for {size}. Give the right"
                " `lengths`, in the documents' order. A document must have the same length each time it is read."
            )
        return document if is_whole else _cut(document, start, stop)


def _read(documents: Any, number: int) -> Any:
    try:
        return documents[number]
    except Exception as error:
        add_note(error, f"It was raised when `pack` read document {number}.")
        raise


def _is_lists_of(value: Any, size: int) -> bool:
    columns = list(value.values()) if isinstance(value, Mapping) else [value]
    return all(isinstance(column, list | tuple) and len(column) == size for column in columns)


def _cut(value: Any, start: int, stop: int) -> Any:
    if isinstance(value, Mapping):
        return {key: column[start:stop] for key, column in value.items()}
    return value[start:stop]


def measure(documents: Any) -> Numbers:
    """Returns the length of each document. Only the first rank shows its progress."""
    quiet = current_node().rank > 0 or any(os.environ.get(name, "0") != "0" for name in _RANK_VARIABLES)
    lengths, column = np.empty(len(documents), np.int64), _stored_column(documents)
    title = "Measuring documents for `pack`"
    with _leaving_no_open_file(documents), tqdm(None, title, len(lengths), delay=_QUIET, disable=quiet) as bar:
        for start in range(0, len(lengths), _AT_ONCE):
            stop = min(start + _AT_ONCE, len(lengths))
            if column is not None and not (cells := column[start:stop].column(0)).null_count:
                lengths[start:stop] = import_module("pyarrow.compute").list_value_length(cells).to_numpy()
                bar.update(stop - start)
                continue
            for number in range(start, stop):
                lengths[number] = document_length(as_document(_read(documents, number), number))
                bar.update()
    return lengths


def _stored_column(documents: Any) -> Any:
    """Returns one column of a Hugging Face dataset without a transform, whose lengths Arrow knows. Otherwise None."""
    datasets: Any = sys.modules.get("datasets")
    if type(documents) is not getattr(datasets, "Dataset", None) or documents.format["type"] == "custom":
        return None
    for key in as_document(_read(documents, 0), 0) if len(documents) else ():
        if hasattr(documents.features[key], "feature"):  # as each kind of list has
            return documents.with_format("arrow", [key])
    return None


@contextmanager
def _leaving_no_open_file(documents: Any) -> Iterator[None]:
    """Puts the documents' attributes back if reading has opened a file that they keep.

    They open it on first use so that each worker has its own. Forked workers would otherwise share one file position.
    """
    holders: list[Any] = []

    def enter(value: object) -> bool:
        if entered := leads_to_data(value) and not isinstance(value, type | ModuleType):
            holders.append(value)
        return entered

    def files() -> dict[int, Any]:
        return {id(file): file for file in find(documents, lambda value: isinstance(value, io.IOBase), enter).values()}

    before, snapshot = files(), Snapshot(holders)
    yield
    if files().keys() - before.keys():
        snapshot.undo(snapshot.changes())
