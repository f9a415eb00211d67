"""Gets a run into spawned ranks, and its report and predictions back out."""

import copy
import inspect
import multiprocessing
import os
import pickle
import secrets
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lightning_data.objects.pickling import CopyingPickler, UnpicklableError
from lightning_data.trainer.ctrl_c import announce_stop, may_take_ctrl_c
from lightning_data.workers.processes.open_files import read_only_files, reopen
from lightning_data.workers.processes.shipping import Shipper


class Outcome(NamedTuple):
    rows: list[dict[str, Any]]  # of the report
    predictions: Any
    stopped: bool  # the ranks agreed to stop on SIGTERM
    interrupted: bool  # or on Ctrl+C


class RankMarks:
    """A file in which each rank tells the launching process that it holds Ctrl+C back, and later that it is saving."""

    def __init__(self, outcome_path: Path) -> None:
        self.path = outcome_path.with_suffix(".marks")

    def mark_deferring(self) -> None:
        self._append(b"d")

    def mark_saving(self) -> None:
        self._append(b"s")

    def deferring(self) -> int:
        return self._read().count(b"d")

    def saving(self) -> bool:
        return b"s" in self._read()

    def _append(self, mark: bytes) -> None:
        with open(self.path, "ab", opener=partial(os.open, mode=0o600)) as file:
            file.write(mark)

    def _read(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""


@dataclass
class Launch:
    path: Path  # where local rank 0 leaves its results
    terminated: bool = False  # this process has got a SIGTERM that would have ended it
    interrupted: bool = False  # it has got Ctrl+C, and has left it to the ranks to save
    killed: bool = False  # it has then got a second, and has killed them


class _CtrlCForwarder:
    """Handles Ctrl+C in the launching process, which may get it alone, as in a notebook, or along with its ranks."""

    def __init__(self, launcher: Any, launch: Launch) -> None:
        self._launcher, self._launch, self._marks = launcher, launch, RankMarks(launch.path)

    def __call__(self, signum: int, frame: Any) -> None:
        ranks = self._launcher.procs
        if not ranks or self._marks.deferring() < len(ranks):  # no callback saves, or they are still setting up
            raise KeyboardInterrupt
        if not self._launch.interrupted:
            self._launch.interrupted = True
            self._launcher.kill(signum)
            announce_stop()
        elif not self._marks.saving():  # Lightning, too, lets no Ctrl+C cut a checkpoint short
            self._launch.killed = True
            for rank in ranks:
                rank.kill()

    def remove(self) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)

    @contextmanager
    def installed(self) -> Iterator[None]:
        if not may_take_ctrl_c() or os.name != "posix":  # on Windows, sending the signal would kill the ranks
            yield
            return
        signal.signal(signal.SIGINT, self)
        try:
            yield
        except Exception:
            if not self._launch.killed:  # or `on_exception` would save this process's untrained model
                raise
        finally:
            self.remove()


class _SigtermForwarder:
    """Handles SIGTERM in the launching process: it passes the signal on, and waits for the ranks' checkpoint."""

    def __init__(self, launcher: Any, launch: Launch) -> None:
        self._launcher, self._previous, self._launch = launcher, signal.getsignal(signal.SIGTERM), launch

    def __call__(self, signum: int, frame: Any) -> None:
        self._launch.terminated = self._previous is signal.SIG_DFL
        self._launcher.kill(signum)
        if callable(self._previous):
            self._previous(signum, frame)
        elif not any(rank.is_alive() for rank in self._launcher.procs):
            self._end_by_default()

    def _end_by_default(self) -> None:
        self.remove()
        if self._launch.terminated:
            signal.raise_signal(signal.SIGTERM)

    def remove(self) -> None:
        signal.signal(signal.SIGTERM, self._previous)

    @contextmanager
    def installed(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread() or self._previous is None:
            yield
            return
        signal.signal(signal.SIGTERM, self)
        try:
            yield
        except Exception:
            self._end_by_default()  # the ranks were still setting up, so `on_exception` has nothing to save
            raise
        finally:
            self.remove()


def _stop_forwarding() -> None:
    """Removes the handlers right at a fork, since XLA runs its ranks in threads, which may not set one."""
    for number in (signal.SIGTERM, signal.SIGINT):
        if isinstance(inherited := signal.getsignal(number), _SigtermForwarder | _CtrlCForwarder):
            inherited.remove()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_forwarding)


class _RankEntryPoint:
    """Starts a rank. It travels in one pickle of ours, so that what the model and the loaders share stays shared."""

    def __init__(self, start: Callable[..., Any], trainer: Any, function: Any, args: Any, kwargs: Any) -> None:
        self._start, self._contents = start, (trainer, function, args, kwargs)
        self._files = read_only_files()

    def __call__(self, index: int, _trainer: Any, _function: Any, _args: Any, _kwargs: Any, *rest: Any) -> Any:
        reopen(self._files)
        return self._start(index, *self._contents, *rest)

    def __reduce__(self) -> Any:
        try:
            return _unpack, (Shipper.dumps((self._start, *self._contents)),)
        except UnpicklableError as error:
            raise UnpicklableError(
                f"Cannot send {self._at_fault()} to the spawned ranks: {error}. Let each rank build it: pass a"
                " callable, as in `trainer.fit(model, lambda: DataLoader(MyDataset()))`, or create it in `setup` or a"
                " loader hook."
            ) from error

    def _at_fault(self) -> str:
        _, function, args, _ = self._contents
        for name, value in zip(inspect.signature(function).parameters, args, strict=False):
            try:
                Shipper.dumps(value)
            except UnpicklableError:
                return f"`{name}` (a `{type(value).__name__}`)"
        return "the Trainer, with its callbacks and loggers,"


def _unpack(data: bytes) -> _RankEntryPoint:
    return _RankEntryPoint(*pickle.loads(data))


class _LocalTrainerProxy:
    """Stands for the Trainer in the launching process, and pickles as nothing: `_RankEntryPoint` carries that."""

    def __init__(self, trainer: Any) -> None:
        vars(self)["_trainer"] = trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._trainer, name, value)

    def __reduce__(self) -> Any:
        return tuple, ()


def _launch(launcher: Any, launch: Launch, function: Any, *args: Any, trainer: Any, **kwargs: Any) -> Any:
    del launcher.launch
    sender = copy.copy(launcher)
    # The launcher pickles this method and its arguments with plain pickle.
    sender._wrapping_function = _RankEntryPoint(launcher._wrapping_function, trainer, function, args, kwargs)
    sender.procs = []
    try:
        with _SigtermForwarder(sender, launch).installed(), _CtrlCForwarder(sender, launch).installed():
            return sender.launch(None, trainer=_LocalTrainerProxy(trainer))
    finally:
        del sender._wrapping_function
        vars(launcher).update(vars(sender))


@contextmanager
def launching(trainer: Any) -> Iterator[Launch]:
    """Makes the launcher use `_RankEntryPoint`. Results come back in a file, as a large one would hang its queue."""
    launcher = trainer.strategy.launcher
    launch = Launch(Path(tempfile.gettempdir(), f"lightning_data-{secrets.token_hex(16)}"))
    launcher.launch = partial(_launch, launcher, launch)
    try:
        yield launch
    finally:
        vars(launcher).pop("launch", None)
        launch.path.unlink(missing_ok=True)
        RankMarks(launch.path).path.unlink(missing_ok=True)


def terminate_launcher() -> None:
    if (launcher := multiprocessing.parent_process()) is not None and launcher.pid is not None:
        os.kill(launcher.pid, signal.SIGTERM)


def leave_results(path: Path, results: Outcome) -> None:
    with open(path, "xb", opener=partial(os.open, mode=0o600)) as file:
        CopyingPickler(file).dump(results)


def read_results(path: Path) -> Outcome:
    return pickle.loads(path.read_bytes())
