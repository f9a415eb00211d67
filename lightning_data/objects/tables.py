"""Reads the objects of pandas and Arrow for a digest. It imports neither library."""

import sys
from functools import cache
from typing import Any

import numpy as np

_ROWS = 256  # of a longer table, about this many are read: an item may refer to all the data


@cache
def is_table_type(kind: type) -> bool:
    return any(str(base.__module__).partition(".")[0] in ("pandas", "pyarrow") for base in kind.__mro__)


def table_contents(value: Any) -> list[Any] | None:
    """Returns a table, column or cell as arrays and Python objects. None if it is something else, or is unreadable."""
    try:
        return _of_pandas(value, sys.modules.get("pandas")) or _of_arrow(value, sys.modules.get("pyarrow"))
    except Exception:  # not every type of column can be converted, and a check must not end the run
        return None


def _of_pandas(value: Any, pandas: Any) -> list[Any] | None:
    if pandas is None:
        return None
    if isinstance(value, pandas.DataFrame | pandas.Series):
        rows = value.iloc[_some_rows(value)]
        name = value.name if isinstance(value, pandas.Series) else None  # a row's label
        return [len(value), name, np.asarray(rows.index), rows.to_numpy().ravel()]
    if isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray):
        return [len(value), np.asarray(value[_some_rows(value)])]
    return [str(value)] if pandas.api.types.is_scalar(value) else None


def _of_arrow(value: Any, arrow: Any) -> list[Any] | None:
    if arrow is None:
        return None
    if isinstance(value, arrow.Table | arrow.RecordBatch):
        return [len(value), *(np.asarray(column[_some_rows(column)]) for column in value.columns)]
    if isinstance(value, arrow.Array | arrow.ChunkedArray):
        return [len(value), np.asarray(value[_some_rows(value)])]
    if isinstance(value, arrow.Buffer):
        return [value.to_pybytes()]
    return [value.as_py()] if isinstance(value, arrow.Scalar) else None


def _some_rows(table: Any) -> slice:
    return slice(None, None, len(table) // _ROWS | 1)
