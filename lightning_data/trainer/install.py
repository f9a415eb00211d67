"""Defines `install`, which reaches the Trainers that other people's code builds.

It wraps the ``__init__`` of Lightning's Trainer, and changes nothing else of it. A Trainer that passes through there
gets a class of ours, and keeps that for life.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import wraps
from importlib import import_module
from typing import Any

from lightning_utilities.core import rank_zero

from lightning_data.options import DataOptions
from lightning_data.trainer.inserted_base import with_inserted_base

_OURS = {
    "pytorch_lightning": "lightning_data.trainer.for_pytorch_lightning",
    "lightning.pytorch": "lightning_data.trainer.for_lightning",
}
_in_force: list["_Installation"] = []  # oldest first
_wrappers: dict[type, Any] = {}  # our `__init__`, by the class that has it


def install(data: DataOptions | None = None) -> AbstractContextManager[None]:
    """Makes every Trainer that is built from now on ours, for libraries that build or subclass Lightning's.

    It holds for ``pytorch_lightning`` and ``lightning.pytorch``, whenever they and the library are imported. As a
    context manager it is undone at the end of the block; Trainers that were built inside stay ours.

    Args:
        data: The settings of each Trainer that is not given its own. ``None`` keeps those of an earlier call that is
            still in force, or else the defaults.

    Example:
        >>> with lightning_data.install(DataOptions(log_wait_share=False)):
        ...     forecaster.fit(series)
    """
    if data is not None and not isinstance(data, DataOptions):
        raise TypeError(
            f"`install(data=...)` takes a `DataOptions`, not a `{type(data).__name__}`. Write"
            " `install(DataOptions(...))`, or `install()` for the defaults."
        )
    return _Installation(data)


def installed_options() -> DataOptions:
    """Returns the options for a Trainer that is given none."""
    return next((each.data for each in reversed(_in_force) if each.data is not None), DataOptions())


class _Installation:
    """Stands for one call of `install`. Calls may be undone in any order."""

    def __init__(self, data: DataOptions | None) -> None:
        self.data = data
        self.__enter__()

    def __enter__(self) -> None:
        log = rank_zero.log  # the package that is imported last takes over the other's messages, and so their level
        for package, stock in _stock_trainers():
            if stock not in _wrappers:
                stock.__init__ = _wrappers[stock] = _adopting(stock.__init__, package)
        if log.name != rank_zero.__name__:
            rank_zero.log = log
        if self not in _in_force:
            _in_force.append(self)

    def __exit__(self, *_: object) -> None:
        if self in _in_force:
            _in_force.remove(self)
        while _wrappers and not _in_force:
            stock: Any
            stock, wrapper = _wrappers.popitem()
            if stock.__init__ is wrapper:  # or it lies under someone else's wrapper, and stays there idle
                stock.__init__ = wrapper.__wrapped__


def _stock_trainers() -> Iterator[tuple[str, Any]]:
    for package in _OURS:
        found = None
        with suppress(Exception):  # a package that is absent or broken builds no Trainer
            found = import_module(package).Trainer
        if found is not None:
            yield package, found


def _adopting(init: Callable[..., None], package: str) -> Callable[..., None]:
    @wraps(init)
    def adopting_init(self: Any, *args: Any, **kwargs: Any) -> None:
        if _in_force:
            rank_zero.log = logging.getLogger(f"{package}.utilities.rank_zero")
        init(self, *args, **kwargs)
        if _in_force:
            ours = import_module(_OURS[package]).Trainer  # only now, as it refuses a version that we cannot work with
            self.__class__ = with_inserted_base(type(self), ours)
            self._attach_connector(installed_options())

    return adopting_init
