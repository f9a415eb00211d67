"""Puts a class of ours between one of Lightning's and a subclass that someone else has written."""

import copyreg
import types
from functools import cache
from typing import Any, SupportsIndex


def with_inserted_base(theirs: Any, ours: Any) -> type:
    """Returns a class with the name and methods of ``theirs``, whose ``super()`` calls reach ``ours``."""
    if issubclass(ours, theirs):
        return ours
    return theirs if issubclass(theirs, ours) else _combine(theirs, ours)


@cache
def _combine(theirs: type, ours: type) -> type:
    names = {"__module__": theirs.__module__, "__qualname__": theirs.__qualname__, "__doc__": theirs.__doc__}
    return types.new_class(theirs.__name__, (_RebuiltByPickle, theirs, ours), exec_body=lambda body: body.update(names))


class _RebuiltByPickle:
    """Has pickle make an instance's class anew, since no name leads to a class that is made here."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if (
            _RebuiltByPickle not in cls.__bases__
        ):  # a library's registry of its subclasses is to hold only those that it knows
            super().__init_subclass__(**kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced: Any = super().__reduce_ex__(max(int(protocol), 2))
        build, args, *rest = reduced
        if build is copyreg.__newobj__ and _RebuiltByPickle in type(self).__bases__:  # type: ignore[attr-defined]
            build, args = _new_instance, (*type(self).__bases__[1:], *args[1:])
        return build, args, *rest


def _new_instance(theirs: type, ours: type, *args: Any) -> Any:
    kind: Any = with_inserted_base(theirs, ours)
    return kind.__new__(kind, *args)
