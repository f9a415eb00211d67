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
    """Makes this worker ignore SIGTERM, by a handler. Programs that it starts would inherit ``SIG_IGN``."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda *_: None)


@contextmanager
def killed_when_terminated() -> Iterator[None]:
    """Makes ``terminate`` kill the processes that the block starts, since they outlive SIGTERM and are waited for."""
    before = set(multiprocessing.active_children())
    try:
        yield
    finally:
        for process in set(multiprocessing.active_children()) - before:
            handle = vars(process)["_popen"]  # multiprocessing calls this directly at exit
            handle.terminate = partial(type(handle).kill, weakref.proxy(handle))


@contextmanager
def own_workers_outliving_sigterm(loader: Any) -> Iterator[None]:
    """Makes the workers outlive SIGTERM that a DataLoader starts by itself in the block."""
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
