"""Keeps workers alive when a scheduler signals the whole job: the rank needs their batches to finish its step."""

import multiprocessing
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

_outlived = [signal.SIGTERM]


def outlived_signals() -> tuple[int, ...]:
    """Returns the signals that a worker must outlive if this rank starts it now."""
    return tuple(_outlived)


@contextmanager
def workers_outliving_ctrl_c() -> Iterator[None]:
    _outlived.append(signal.SIGINT)
    try:
        yield
    finally:
        _outlived.remove(signal.SIGINT)


def outlive(numbers: tuple[int, ...]) -> None:
    """Makes this worker ignore the signals, by a handler. Programs that it starts would inherit ``SIG_IGN``."""
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            signal.signal(number, lambda *_: None)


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
    vars(loader)["worker_init_fn"] = partial(_start, init, outlived_signals())
    try:
        with killed_when_terminated():
            yield
    finally:
        vars(loader)["worker_init_fn"] = init


def _start(init: Callable[[int], None] | None, signals: tuple[int, ...], worker: int) -> None:
    outlive(signals)
    if init is not None:
        init(worker)
