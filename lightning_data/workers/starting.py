"""Starts workers from a fork server where they would be spawned, so that each does not import torch again.

They still get a fresh copy of the dataset each epoch, which forcing ``persistent_workers`` would break.
"""

import multiprocessing
import sys
import sysconfig
from collections.abc import Iterator
from multiprocessing.context import BaseContext
from types import ModuleType
from typing import Any

import torch.multiprocessing

_INSTALLED = (sysconfig.get_path("stdlib"), "site-packages", "dist-packages")


def worker_context(chosen: BaseContext | None, fast: bool, *users: object) -> Any:
    """The user's choice if there is one. ``users`` are the objects whose code the workers will run."""
    if chosen is not None:
        return chosen
    if not fast or sys.platform != "linux" or multiprocessing.get_start_method() == "fork":
        return torch.multiprocessing.get_context()
    context = torch.multiprocessing.get_context("forkserver")
    wanted = _libraries(["__main__", *map(_module_name, users)], set())
    context.set_forkserver_preload(["lightning_data.workers.jobs", *wanted])
    return context


def _module_name(value: object) -> Any:
    if isinstance(value, ModuleType):
        return value.__name__
    named = value if isinstance(value, type) or type(value) is type(_module_name) else type(value)
    return getattr(named, "__module__", None)


def _libraries(names: list[Any], seen: set[str]) -> Iterator[str]:
    """The installed modules that these ones use. The user's own run again in each worker, as they do under spawn."""
    for name in names:
        module = sys.modules.get(name) if isinstance(name, str) else None
        if module is None or name in seen:
            continue
        seen.add(name)
        path = vars(module).get("__file__") or ""
        own = name in ("__main__", "__mp_main__")
        if not own and (name.startswith("lightning_data") or any(place in path for place in _INSTALLED)):
            yield name
        elif path:
            yield from _libraries([_module_name(value) for value in list(vars(module).values())], seen)
