"""Chooses how workers are started, and starts them.

Where they would be spawned they come from a fork server, so that each does not import torch again. They still get a
fresh copy of the dataset each epoch, which forcing ``persistent_workers`` would break.
"""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from multiprocessing.context import BaseContext
from typing import Any

import torch.multiprocessing

from lightning_data.workers.processes.forking import Launcher
from lightning_data.workers.processes.queues import direct_queue
from lightning_data.workers.processes.sigterm import killed_when_terminated

_FEW = 2  # workers, for which a launcher would save the rank less than it costs

# Ranks can be threads, and two forks at once are unsafe: filelock, which torch imports, refuses the second.
_starting = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_starting._at_fork_reinit)  # type: ignore[attr-defined]

# The fork server imports those of these that the rank has. Any other module may make a generator on import, which all
# workers would then share.
_PRELOADED = (
    "lightning_data.workers.indexed",
    "lightning_data.trainer.for_pytorch_lightning",
    "lightning_data.trainer.for_lightning",
    "torchvision",
    "scipy.stats",
    "pandas",
    "sklearn",
)


def worker_context(chosen: BaseContext | None, fast_paths: bool) -> Any:
    """Returns the multiprocessing context for a loader's workers, which is the user's if they chose one."""
    base: Any = chosen or torch.multiprocessing.get_context()
    if not _has_fast_paths(base, fast_paths):
        return base
    method = base.get_start_method()
    if method == "fork" or (method == "spawn" and chosen is not None):
        return base
    from multiprocessing import forkserver  # not on every platform that can import this package

    preloaded = vars(vars(forkserver)["_forkserver"])["_preload_modules"]  # it can be set in public, but not read
    kept = [name for name in preloaded if name != "__main__" or method == "forkserver"]
    multiprocessing.set_forkserver_preload([*dict.fromkeys([*kept, *filter(sys.modules.get, _PRELOADED)])])
    return torch.multiprocessing.get_context("forkserver")


def _has_fast_paths(context: Any, fast_paths: bool) -> bool:
    """Returns False also for a context of the user's own making, such as one of threads, which is used as it is."""
    return fast_paths and sys.platform == "linux" and type(context).__module__ == BaseContext.__module__


def new_queue(context: Any, fast_paths: bool, unread: int) -> Any:
    """Returns a queue between a rank and its workers, in which at most ``unread`` messages will wait."""
    return direct_queue(context, unread) if _has_fast_paths(context, fast_paths) else context.Queue()


def start_processes(context: Any, fast_paths: bool, targets: list[Callable[[], None]]) -> Iterator[Any]:
    """Runs each target in a process of its own, and yields the processes as they start."""
    with _starting, drawing_on_cpu(), killed_when_terminated():
        if len(targets) > _FEW and _has_fast_paths(context, fast_paths) and context.get_start_method() == "fork":
            yield from Launcher(context, targets).start()
            return
        for target in targets:
            process = context.Process(target=target, args=())
            process.daemon = True
            process.start()
            yield process


def drawing_on_cpu() -> AbstractContextManager[Any]:
    """Makes the CPU the default device: for the seed that torch's iterators draw, and for workers that are forked."""
    return nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")
