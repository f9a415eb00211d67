"""Chooses how workers are started.

Where they would be spawned they come from a fork server, so that each does not import torch again. They still get a
fresh copy of the dataset each epoch, which forcing ``persistent_workers`` would break.
"""

import multiprocessing
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from multiprocessing import context
from typing import Any

import torch.multiprocessing

from lightning_data.workers.processes.forking import Launcher
from lightning_data.workers.processes.queues import direct_queue

_FEW = 2  # workers, for which a launcher would save the rank less than it costs

# Only these, and only if in use. Another module may make a generator on import, which all workers would then share.
_PRELOADED = (
    "lightning_data.workers.processes.worker",
    "lightning_data.trainer.for_pytorch_lightning",
    "lightning_data.trainer.for_lightning",
    "torchvision",
    "scipy.stats",
    "pandas",
    "sklearn",
)


def worker_context(chosen: context.BaseContext | None, fast: bool) -> Any:
    """The user's choice if there is one."""
    base: Any = chosen or torch.multiprocessing.get_context()
    if not fast or sys.platform != "linux" or not _is_standard(base):
        return base
    method = base.get_start_method()
    if method == "fork" or (method == "spawn" and chosen is not None):
        return base
    from multiprocessing import forkserver  # not on every platform that can import this package

    preloaded = vars(vars(forkserver)["_forkserver"])["_preload_modules"]  # it can be set in public, but not read
    kept = [name for name in preloaded if name != "__main__" or method == "forkserver"]
    multiprocessing.set_forkserver_preload([*dict.fromkeys([*kept, *filter(sys.modules.get, _PRELOADED)])])
    return torch.multiprocessing.get_context("forkserver")


def _is_standard(base: Any) -> bool:
    """A context of the user's own making is left as it is."""
    return type(base).__module__ == context.__name__


class _FastContext(context.BaseContext):
    def __init__(self, base: Any, workers: int, prefetch: int) -> None:
        launches = workers > _FEW and base.get_start_method() == "fork"
        vars(self).update(
            Process=Launcher(base, workers).process if launches else base.Process,
            Queue=partial(direct_queue, base, workers * (prefetch + 2)),
            Event=base.Event,
        )


def pool_context(chosen: context.BaseContext | None, fast: bool, workers: int, prefetch: int) -> Any:
    """For one pool of ours."""
    base = worker_context(chosen, fast)
    return _FastContext(base, workers, prefetch) if fast and sys.platform == "linux" and _is_standard(base) else base


def drawing_on_cpu() -> AbstractContextManager[Any]:
    """torch's iterators draw their seed on the default device, and the generator that we give them is the CPU's."""
    return nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")
