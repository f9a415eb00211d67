"""Keeps workers alive when a scheduler signals the whole job: the rank needs their batches to finish its step."""

import multiprocessing
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


def outlive_sigterm() -> None:
    """In a worker. Programs that it starts would inherit ``SIG_IGN``, but do not inherit a handler."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda *_: None)


@contextmanager
def killed_when_terminated() -> Iterator[None]:
    """For processes that the block starts. torch and multiprocessing end a stuck one by SIGTERM, and wait for it."""
    before = set(multiprocessing.active_children())
    try:
        yield
    finally:
        for process in set(multiprocessing.active_children()) - before:
            handle = vars(process)["_popen"]  # multiprocessing calls this directly at exit
            handle.terminate = partial(type(handle).kill, weakref.proxy(handle))


@contextmanager
def own_workers_outliving_sigterm(loader: Any) -> Iterator[None]:
    """For a DataLoader that starts a pool of its own in the block."""
    init = loader.worker_init_fn
    vars(loader)["worker_init_fn"] = partial(_start, init)
    try:
        with killed_when_terminated():
            yield
    finally:
        vars(loader)["worker_init_fn"] = init


def _start(init: Callable[[int], None] | None, worker: int) -> None:
    outlive_sigterm()
    if init is not None:
        init(worker)
