"""Pickling for a new process: multiprocessing's reducers, plus lambdas, closures and local classes by value."""

import ast
import io
import sys
import tokenize
from collections import ChainMap
from functools import cache, reduce
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle
import torch.multiprocessing  # registers the reducers that share tensors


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


class CopyingPickler(Pickler):
    """For data with many readers, or one that comes after the sender has gone: a shared handle serves neither."""

    dispatch_table = cloudpickle.Pickler.dispatch_table

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.Tensor and obj.layout is torch.strided and not obj.is_nested:
            if obj.untyped_storage().nbytes() > obj.nbytes:  # a view would bring its whole base
                return obj.detach().clone().__reduce_ex__(self.proto)
        return super().reducer_override(obj)


class UnpicklableError(TypeError):
    """Names the kind of object that cannot be sent."""


def _comes_with_script(obj: type | FunctionType) -> bool:
    """Whether a new process defines this by importing the main script.

    Such things go by name, as in plain pickle. By value they would be twins that fail ``isinstance``.
    """
    if obj.__module__ not in ("__main__", "__mp_main__"):
        return False
    main = sys.modules["__main__"]
    path, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
    if path is None or (spec is not None and spec.name.rpartition(".")[2] == "__main__"):
        return False  # multiprocessing does not import these again
    names = obj.__qualname__.split(".")
    found: Any = reduce(lambda owner, name: getattr(owner, name, None), names, main)  # type: ignore[arg-type,return-value]
    return found is obj and names[0] not in _guarded_names(path)


@cache
def _guarded_names(path: str) -> frozenset[str]:
    """The names that a script binds under ``if __name__ == "__main__":``."""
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
