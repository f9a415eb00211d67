"""Finds what users' code reaches through its modules and classes, and so is not among an object's members."""

from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from lightning_data.objects.parts import leads_to_data
from lightning_data.objects.walk import find


def globals_named_by(root: object) -> dict[str, Any]:
    """Returns the attributes of the classes in ``root``, and the globals that their methods and its functions name.

    It follows calls of functions in the same module, and reads ``module.name`` too.
    """
    code: dict[Any, None] = {}  # classes and functions

    def enter(value: Any) -> bool:
        if not leads_to_data(value):
            return False
        function = value.__func__ if type(value) is MethodType else value
        code.update(dict.fromkeys([function] if type(function) is FunctionType else type(value).__mro__[:-1]))
        return True

    find(root, lambda _: False, enter, depth=24, sampled=True)
    found: dict[str, Any] = {}
    todo = list(code)
    for owner in todo:
        for name, value in vars(owner).items() if isinstance(owner, type) else _named_by(owner):
            value = value.__func__ if type(value) in (staticmethod, classmethod) else value
            found[f"{owner.__qualname__}:{name}"] = value
            if type(value) is FunctionType and value.__module__ == owner.__module__ and value not in code:
                code[value] = None
                todo.append(value)
    return found


def _named_by(function: FunctionType) -> list[tuple[str, Any]]:
    names, space = _names_in(function.__code__), function.__globals__
    own = [(name, space[name]) for name in names if name in space]
    modules = [(prefix, vars(module)) for prefix, module in own if type(module) is ModuleType]
    return own + [(f"{prefix}.{name}", inner[name]) for prefix, inner in modules for name in names if name in inner]


def _names_in(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for each in code.co_consts if type(each) is CodeType for name in _names_in(each))]
