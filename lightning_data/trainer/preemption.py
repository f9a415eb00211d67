"""Handles SIGTERM, Ctrl+C and SLURM's requeue signal. A handler only notes them, and all ranks act between two steps.

Lightning's handlers communicate and save from wherever the signal finds each rank, which hangs or loses positions.
"""

import logging
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from subprocess import Popen
from typing import Any, cast

from lightning_data.objects.overrides import override_method
from lightning_data.ranks.base import Ranks
from lightning_data.ranks.requests import Request, Requests
from lightning_data.trainer.adapter import Adapter, adapter_of
from lightning_data.trainer.ctrl_c import deferring_ctrl_c, may_take_ctrl_c
from lightning_data.trainer.launching import RankMarks
from lightning_data.trainer.names import SignalsBase
from lightning_data.trainer.second_signal import thread_watches_sigterm, watching_sigterm
from lightning_data.workers.processes.sigterm import workers_outliving_ctrl_c

_log = logging.getLogger(__name__)


def preemptions_of(adapter: Adapter) -> list["Preemption"]:
    """Returns the `Preemption` of the outermost run, followed by those of the runs that its hooks have started."""
    return vars(adapter.trainer)["_preemptions"]


def preemption_of(adapter: Adapter) -> "Preemption":
    return preemptions_of(adapter)[-1]


class Preemption:
    """Lets one run's ranks agree to stop or requeue. Without an ``adapter``, as in a nested run, it does nothing."""

    def __init__(self, adapter: Adapter | None = None, marks: RankMarks | None = None) -> None:
        """``marks`` is given in a rank that was spawned or forked."""
        self._adapter, self.marks, self.requests = adapter, marks, Requests(Ranks())
        self.agreed = False  # all ranks are stopping, with no step under way
        self.interrupt: KeyboardInterrupt | None = None  # with which they stop, if it is for Ctrl+C
        self.defers_ctrl_c = False
        self._requeues = False  # the job is requeued once the step's hooks and schedulers have run

    def open(self) -> None:
        """Connects to the other ranks, once they exist."""
        if self._adapter is not None:
            run = self._adapter.run
            self.requests = Requests(run.ranks, run.ranks.exchange)
            run.watchers.append(self.requests.answer_others)
            self.defers_ctrl_c = may_take_ctrl_c() and _saves_on_exception(self._adapter)
            if self.defers_ctrl_c:
                run.scope.enter_context(workers_outliving_ctrl_c())

    def look(self, by_all: bool = True) -> None:
        """Notes the requests that are due here, after which ``trainer.received_sigterm`` is the same on all ranks."""
        if due := self.requests.passing(by_all):
            self._note(due)

    def meet(self) -> None:
        """Notes every rank's pending requests, and requeues if one asks for that. A collective."""
        self._note(self.requests.meet())
        self.requeue_if_agreed()

    def requeue_if_agreed(self) -> None:
        if self._requeues and self._adapter is not None:
            self._requeues = False
            cast(SignalsMixin, self._adapter.trainer._signal_connector).requeue()

    def stop_if_agreed(self) -> None:
        if self.agreed and self._adapter is not None:
            raise self.interrupt or self._adapter.lightning.SIGTERMException

    def is_agreed_stop(self, error: BaseException) -> bool:
        """Returns whether all ranks are stopping with this error. A second Ctrl+C is not such a stop."""
        if not self.agreed or self._adapter is None:
            return False
        return error is self.interrupt or isinstance(error, self._adapter.lightning.SIGTERMException)

    def between_steps(self, by_all: bool = True) -> None:
        self.look(by_all)
        self.requeue_if_agreed()
        self.stop_if_agreed()

    def _note(self, due: Request) -> None:
        self._requeues |= Request.REQUEUE in due
        if self._adapter is not None and Request.TERMINATE in due:
            self.agreed = self._adapter.trainer._signal_connector.received_sigterm = True
        if Request.INTERRUPT in due:
            self.agreed, self.interrupt = True, KeyboardInterrupt()

    def __reduce__(self) -> Any:
        return Preemption, ()


def _saves_on_exception(adapter: Adapter) -> bool:
    """Returns whether a callback may save on an exception in this run. Any ``on_exception`` of the user's may."""
    lightning = adapter.lightning
    return adapter.trainer.state.fn != "predict" and any(
        isinstance(each, lightning.OnExceptionCheckpoint)
        or getattr(each, "save_on_exception", False)
        or lightning.is_users(each, "on_exception")
        for each in adapter.callbacks
    )


class SignalsMixin(SignalsBase):
    """Replaces Lightning's handlers. Lightning still installs them, and chains the user's own to them."""

    _requeue_signal: Any = None

    def register_signal_handlers(self) -> None:
        adapter, preemption = adapter_of(self.trainer), preemption_of(adapter_of(self.trainer))
        ask = partial(preemption.requests.ask, Request.INTERRUPT)
        defers = adapter.running and preemption.defers_ctrl_c and may_take_ctrl_c()
        if defers and preemption.marks is not None:
            # The launching process counts the presses. Lightning's teardown restores this handler, so the rank keeps
            # it while it hands over its results.
            signal.signal(signal.SIGINT, lambda *_: ask())
            preemption.marks.mark_deferring()
        super().register_signal_handlers()
        vars(self)["_unsent"] = signal.SIGTERM
        if defers and preemption.marks is None:
            adapter.run.scope.enter_context(deferring_ctrl_c(ask, announces=self.trainer.local_rank == 0))
        if adapter.running and len(preemptions_of(adapter)) == 1:
            started = [each for each in getattr(self.trainer.strategy.launcher, "procs", ()) if isinstance(each, Popen)]
            adapter.run.scope.enter_context(watching_sigterm(self.trainer.global_rank, started, self._pass_on))

    def _pass_on(self) -> None:
        """Under ``ddp``, sends SIGTERM once to the ranks that this one has started, for the user's handlers."""
        launcher = self.trainer.strategy.launcher
        if launcher is not None and not isinstance(launcher, adapter_of(self.trainer).lightning.Launcher):
            if number := vars(self).pop("_unsent", None):  # in one operation, as a thread or the handler may call
                launcher.kill(number)

    def _sigterm_notifier_fn(self, signum: Any, _: Any) -> None:
        adapter = adapter_of(self.trainer)
        if not thread_watches_sigterm():
            self._pass_on()
        if adapter.running and self.trainer.state.fn != "predict":
            _log.info("Rank %d got SIGTERM, and stops with the others after this step.", self.trainer.global_rank)
            preemptions_of(adapter)[0].requests.ask(Request.TERMINATE)
        else:  # as on stock Lightning, a prediction goes on
            self.received_sigterm = True

    def _slurm_sigusr_handler_fn(self, signum: Any, frame: Any) -> None:
        adapter = adapter_of(self.trainer)
        if adapter.running:
            self._requeue_signal = signum
            preemptions_of(adapter)[0].requests.ask(Request.REQUEUE)
        else:
            super()._slurm_sigusr_handler_fn(signum, frame)

    def requeue(self) -> None:
        """Runs Lightning's handler, which saves a checkpoint and calls ``scontrol``."""
        super()._slurm_sigusr_handler_fn(self._requeue_signal, None)  # type: ignore[arg-type]


def keeping_earlier_checkpoints(trainer: Any) -> AbstractContextManager[None]:
    """Keeps ``on_exception`` from putting untrained weights in the place of the checkpoint that a call resumes from."""

    def save(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if trainer.interrupted and not trainer._has_looped:
            _log.info("No checkpoint is saved, since this process holds nothing newer than the one to resume from.")
        else:
            stock(*args, **kwargs)

    return override_method(trainer, "save_checkpoint", save)
