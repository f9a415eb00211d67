"""Names samples in errors, and carries an exception out of a worker with its type, attributes and traceback."""

import pickle
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from lightning_data.objects.pickling import ReturningPickler


def plain_index(index: Any) -> Any:
    """Returns an index, or a list of them, with Python's own types in place of arrays and tensors."""
    if type(index) is list:
        return list(map(plain_index, index))
    return index.tolist() if hasattr(index, "tolist") else index


def name_samples(indices: Any) -> str:
    """Names samples for a message, such as "index 4711" or "indices 1, 2, 3"."""
    indices = plain_index(indices)
    if not isinstance(indices, Sequence) or isinstance(indices, str | tuple):
        return f"index {indices!r}"
    shown = [repr(index) for index in indices[:32]]
    if len(indices) == 1:
        return f"index {shown[0]}"
    return f"indices {', '.join(shown)}" + (f" and {len(indices) - 32} more" if len(indices) > 32 else "")


class WorkerTracebackError(Exception):
    """Shows, as the cause of an error, where in a worker it was raised."""


class Failure:
    """An exception that travels to the rank in place of a batch, in the fullest form that can be pickled."""

    def __init__(self, error: Exception, worker: int) -> None:
        self._trace = f"in DataLoader worker process {worker}\n" + "".join(traceback.format_exception(error))
        text, notes = str(error), {"__notes__": getattr(error, "__notes__", [])}
        whole, bare = (type(error), error.args, vars(error)), (type(error), (text,), notes)
        forms = [error, whole, bare, (RuntimeError, (f"{type(error).__name__}: {text}",), notes)]
        self._data = next(data for form in forms if (data := _round_trip(form, text)) is not None)

    def reraise(self) -> NoReturn:
        raise _load(self._data) from WorkerTracebackError(self._trace)


def _load(data: bytes) -> BaseException:
    form = pickle.loads(data)
    if isinstance(form, BaseException):
        return form
    kind, arguments, attributes = form  # many exceptions cannot be made again from their own `args`
    error: BaseException = kind.__new__(kind)
    error.args = arguments
    vars(error).update(attributes)
    return error


def _round_trip(form: object, text: str) -> bytes | None:
    try:
        data = ReturningPickler.dumps(form)
        error = _load(data)
        return data if not isinstance(form, BaseException) or (str(error) == text and error.__notes__) else None
    except Exception:  # whatever the user's class does, a plainer form is left to try
        return None
