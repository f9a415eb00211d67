"""Pickles for other processes, with multiprocessing's reducers. Lambdas, closures and local classes go by value."""

import ast
import io
import pickle
import sys
import tokenize
from collections import ChainMap
from functools import cache
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle
import torch.multiprocessing  # registers the reducers that share tensors

# How cloudpickle recognises a class that it has sent or received by value. It offers no public way to ask.
_BY_CLASS = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS
_BY_TRACKER = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    # Plain cloudpickle would copy shared tensors and refuse a `multiprocessing.Value`. The table has no public name.
    dispatch_table = ChainMap(ForkingPickler._extra_reducers, cloudpickle.Pickler.dispatch_table)  # type: ignore[attr-defined]
    latest: object = None  # after a failure, the object that caused it

    def reducer_override(self, obj: Any) -> Any:
        self.latest = obj
        if not isinstance(obj, type | FunctionType) or _comes_with_script(obj):
            return NotImplemented
        return super().reducer_override(obj)

    @classmethod
    def dumps(cls, obj: object) -> bytes:
        buffer = io.BytesIO()
        pickler = cls(buffer)
        try:
            pickler.dump(obj)
        except Exception as error:
            kind = type(pickler.latest)
            raise UnpicklableError(f"a `{kind.__module__}.{kind.__qualname__}` cannot be pickled ({error})") from error
        return buffer.getvalue()


class ReturningPickler(Pickler):
    """Pickles for a process that already has this one's classes, such as a worker's rank, and gets no twins."""

    def reducer_override(self, obj: Any) -> Any:
        self.latest = obj
        if not isinstance(obj, type | FunctionType) or _has_name(obj):
            return NotImplemented
        if isinstance(obj, type) and obj.__module__ != "builtins":
            return _known_class, _class_ticket(obj)
        return super().reducer_override(obj)


@cache
def _class_ticket(kind: type) -> tuple[str, int, str, bytes]:
    data = _ByValue.dumps(kind)
    return _BY_CLASS.get(kind, ""), id(kind), kind.__qualname__, data


@cache
def _known_class(tracker: str, address: int, name: str, data: bytes) -> type:
    """Finds the class that the sender got from here, by pickle or fork. Unpickling it would rewrite its methods."""
    known: type | None = _BY_TRACKER.get(tracker)
    todo: list[type] = [object]
    while known is None and todo:
        kind = todo.pop()
        known = kind if id(kind) == address and kind.__qualname__ == name else None
        todo += type.__subclasses__(kind)
    return known or pickle.loads(data)


class _ByValue(Pickler):
    dispatch_table = cloudpickle.Pickler.dispatch_table


class CopyingPickler(ReturningPickler):
    """Copies tensors into the pickle, so that it can be read many times, and after the sender has ended."""

    dispatch_table = cloudpickle.Pickler.dispatch_table

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.Tensor and obj.layout is torch.strided and not obj.is_nested:
            if obj.untyped_storage().nbytes() > obj.nbytes:  # a view would bring its whole base
                return obj.detach().clone().__reduce_ex__(self.proto)
        return super().reducer_override(obj)


class UnpicklableError(TypeError):
    """An object cannot be sent to another process. The message names its type."""


def is_importable(obj: Any) -> bool:
    """Returns whether a new process finds this object under its qualified name."""
    return _comes_with_script(obj) if obj.__module__ in ("__main__", "__mp_main__") else _has_name(obj)


def _comes_with_script(obj: type | FunctionType) -> bool:
    """Returns whether a new process defines this class or function when it imports the main script.

    Such things go by name, as in plain pickle. By value they would be twins that fail ``isinstance``, and would
    bring along every global that they use, however large.
    """
    if obj.__module__ not in ("__main__", "__mp_main__"):
        return False
    main = sys.modules["__main__"]
    path, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
    if path is None or (spec is not None and spec.name.rpartition(".")[2] == "__main__"):
        return False  # multiprocessing does not import these again
    return _has_name(obj) and obj.__qualname__.partition(".")[0] not in _guarded_names(path)


def _has_name(obj: type | FunctionType) -> bool:
    found: Any = sys.modules.get(obj.__module__)
    for name in obj.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is obj


@cache
def _guarded_names(path: str) -> frozenset[str]:
    """Returns the names that a script binds under ``if __name__ == "__main__":``."""
    try:
        with tokenize.open(path) as file:
            script = ast.parse(file.read())
    except (OSError, SyntaxError):
        return frozenset()
    guards = [node for node in script.body if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)]
    nodes = [node for guard in guards for statement in guard.body for node in ast.walk(statement)]
    defined = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    assigned = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    return frozenset(defined + assigned)
