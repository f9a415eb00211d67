"""Turns a user's document into arrays of equal length, or says what is wrong with it."""

import struct
from collections.abc import Mapping, Set
from reprlib import repr as brief
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Document = dict[str, NDArray[Any]]

_MADE_BY_PACK = ("position_ids", "document_ids")


def as_document(value: Any, name: object) -> Document:
    """Returns a document's columns under the keys that its rows will have. The user's arrays are not copied.

    ``name`` follows the word "document" in errors. It is formatted only then.
    """
    if type(value) is list or not isinstance(value, Mapping):
        tokens = _as_column(value, None, name)
        return {"input_ids": tokens, "labels": tokens}
    document = {key: _as_column(column, key, name) for key, column in value.items() if key != "attention_mask"}
    if len(set(map(len, document.values()))) != 1:
        raise ValueError(
            f"`pack` needs one or more columns of equal length, and those of document {name} have the lengths"
            f" { ({key: len(column) for key, column in document.items()}) }."
        )
    for key in _MADE_BY_PACK:
        if key in document:
            raise ValueError(f"`pack` makes `{key}` itself, and document {name} already has them. Remove that column.")
    if (mask := value.get("attention_mask")) is not None and not _is_all_set(mask, name):
        raise ValueError(
            f"The `attention_mask` of document {name} has zeros, and `pack` would take that padding for tokens."
            " Tokenise with `padding=False`."
        )
    return document


def document_length(document: Document) -> int:
    return len(next(iter(document.values())))


def check_columns(document: Document, keys: Set[str]) -> None:
    """Raises unless the document has the keys that an earlier one had."""
    if document.keys() != keys:
        raise ValueError(
            f"`pack` needs the same columns in all documents, and one has {sorted(keys)} while another has"
            f" {sorted(document)}."
        )


def _is_all_set(mask: Any, name: object) -> bool:
    return all(mask) if type(mask) is list else bool(_as_column(mask, "attention_mask", name).all())


def _as_column(value: Any, key: str | None, name: object) -> NDArray[Any]:
    if type(value) is list and value and type(value[0]) is int:
        try:  # this is several times as fast as NumPy, and refuses floats
            return np.frombuffer(struct.pack(f"{len(value)}q", *value), np.int64)
        except struct.error:
            pass
    column = _as_array(value)
    if column is None or column.ndim != 1 or column.dtype.kind not in "biuf":
        raise TypeError(
            f"`pack` takes sequences of numbers, and {'' if key is None else f'the column {key!r} of '}document {name}"
            f" is {brief(value)}. {_cure(value, column, key)}"
        )
    return column


def _as_array(value: Any) -> NDArray[Any] | None:
    if type(value) is np.ndarray:
        return value
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)
    if type(value).__module__.startswith("pyarrow."):  # a cell of a column of lists
        value = getattr(value, "values", value)
    try:
        column = np.asarray(value)
    except ValueError:  # its members have unequal shapes
        return None
    has_python_floats = column.dtype.kind == "f" and isinstance(value, list | tuple)
    return column.astype(np.float32) if has_python_floats else column  # as `torch.tensor` has them


def _cure(value: Any, column: NDArray[Any] | None, key: str | None) -> str:
    if column is not None and column.ndim > 1:
        return f"It has the shape {column.shape}. Give each document by itself, and tokenise without `return_tensors`."
    if key is not None:
        return 'Keep only columns that have a number for each token, as with `select_columns(["input_ids"])`.'
    if isinstance(value, str):
        return "Tokenise it first."
    if column is not None and not column.ndim and column.dtype.kind in "iu":
        return "If all tokens are one document, pass `[tokens]`."
    return "A document is a list, array or tensor of tokens, or a dict of equally long ones."
