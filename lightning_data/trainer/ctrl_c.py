"""Holds back the first Ctrl+C of a run that would save on it, so that the ranks can finish their step first."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_NOTICE = "\nGot Ctrl+C. Stopping after this step, to save a checkpoint. Press it again to interrupt at once.\n"


def may_take_ctrl_c() -> bool:
    """Returns whether Ctrl+C raises ``KeyboardInterrupt`` in this thread. A handler of the user's stays."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    return on_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def announce_stop() -> None:
    try:
        print(_NOTICE, end="", file=sys.stderr, flush=True)
    except RuntimeError:  # the signal has come inside another write, such as a progress bar's
        with suppress(OSError):
            os.write(2, _NOTICE.encode())


@contextmanager
def deferring_ctrl_c(ask: Callable[[], None], announces: bool) -> Iterator[None]:
    """Within the block, the first Ctrl+C calls ``ask``. A second raises, and so does the block's end after one."""
    pid, pressed = os.getpid(), False

    def handle(*_: Any) -> None:
        nonlocal pressed
        if pressed:
            raise KeyboardInterrupt
        pressed = True
        ask()
        if announces and os.getpid() == pid:  # a forked child inherits the handler, and the step may need its work
            announce_stop()

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is handle:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if pressed:  # after the ranks had met for the last time
        raise KeyboardInterrupt
