"""Holds a worker's native thread pools to one thread. Each would otherwise start one for every core of the machine."""

import os
import sys
from functools import lru_cache
from typing import Any

from threadpoolctl import ThreadpoolController

# Read by the libraries that a worker loads later.
_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")


def native_pools() -> Any:
    """Returns the BLAS and OpenMP libraries that are loaded. Workers that are forked after a call need not search."""
    return _search(len(sys.modules))


@lru_cache(maxsize=1)
def _search(modules: int) -> Any:
    return ThreadpoolController().lib_controllers


def use_one_native_thread() -> None:
    os.environ.update(dict.fromkeys(_VARIABLES, "1"))
    for library in native_pools():
        if library.num_threads != 1:
            library.set_num_threads(1)
    if set_threads := getattr(sys.modules.get("cv2"), "setNumThreads", None):
        set_threads(0)  # with 1 it would wait for the rank's threads, which a fork does not have
