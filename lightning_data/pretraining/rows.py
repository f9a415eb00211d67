"""Joins pieces of documents into one row of `pack`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_data.pretraining.documents import Document, check_columns, document_length

_NO_LABEL = -100  # the `ignore_index` of torch's losses


def build_row(pieces: Sequence[Document], length: int, pad_value: int) -> dict[str, torch.Tensor]:
    """Returns a row of ``length`` tokens, which shares no memory with its pieces.

    There is at least one piece. Each is a non-empty document or a slice of one, and together they fit in the row.
    """
    keys = pieces[0].keys()
    for piece in pieces:
        check_columns(piece, keys)
    sizes = np.array([document_length(piece) for piece in pieces], np.int64)
    ends = sizes.cumsum()
    starts, used = ends - sizes, int(ends[-1])
    row = {}
    for key in keys:
        columns = [piece[key] for piece in pieces]
        row[key] = values = np.empty(length, _dtype(columns, key))
        np.concatenate(columns, out=values[:used], casting="unsafe")
        values[used:] = pad_value if key == "input_ids" else _NO_LABEL if key == "labels" else 0
    if "labels" in row:
        row["labels"][starts] = _NO_LABEL  # it would be predicted from the document before
    row["position_ids"] = positions = np.arange(length, dtype=np.int64)
    positions[:used] -= starts.repeat(sizes)
    positions[used:] = 0
    row["document_ids"] = numbers = np.zeros(length, np.int64)
    numbers[:used] = np.arange(1, len(pieces) + 1).repeat(sizes)
    return {key: torch.from_numpy(values) for key, values in row.items()}


def _dtype(columns: list[NDArray[Any]], key: str) -> Any:
    kinds = {column.dtype for column in columns}
    if floats := [kind for kind in kinds if kind.kind == "f"]:
        return np.result_type(*floats)
    return np.bool_ if key != "labels" and all(kind.kind == "b" for kind in kinds) else np.int64
