"""Starts workers from a fork server where they would be spawned, so that each does not import torch again.

They still get a fresh copy of the dataset each epoch, which forcing ``persistent_workers`` would break.
"""

import multiprocessing
import sys
from multiprocessing.context import BaseContext
from typing import Any

import torch.multiprocessing

# Only these, and only if in use. Another module may make a generator on import, which all workers would then share.
_PRELOADED = (
    "lightning_data.workers.worker",
    "lightning_data.trainer.for_pytorch_lightning",
    "lightning_data.trainer.for_lightning",
    "torchvision",
    "scipy.stats",
    "pandas",
    "sklearn",
)


def worker_context(chosen: BaseContext | None, fast: bool) -> Any:
    """The user's choice if there is one."""
    if chosen is not None:
        return chosen
    if not fast or sys.platform != "linux" or multiprocessing.get_start_method() == "fork":
        return torch.multiprocessing.get_context()
    context = torch.multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([name for name in _PRELOADED if name in sys.modules])
    return context
