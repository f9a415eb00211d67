"""Handles SIGTERM and SLURM's requeue signal. A handler only notes them, and all ranks act at one point between steps.

Lightning's handlers communicate and save from wherever the signal finds each rank, which hangs or loses positions.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from subprocess import Popen
from typing import Any, cast

from lightning_data.objects.overrides import override_method
from lightning_data.ranks.base import Ranks
from lightning_data.ranks.requests import Requests
from lightning_data.trainer.adapter import Adapter, adapter_of
from lightning_data.trainer.names import SignalsBase
from lightning_data.trainer.second_signal import ending_on_second_sigterm

_STOP, _REQUEUE = "stop", "requeue"
_log = logging.getLogger(__name__)


def preemptions_of(adapter: Adapter) -> list["Preemption"]:
    """Returns the `Preemption` of the outermost run, followed by those of the runs that its hooks have started."""
    return vars(adapter.trainer)["_preemptions"]


def preemption_of(adapter: Adapter) -> "Preemption":
    return preemptions_of(adapter)[-1]


class Preemption:
    """Lets one run's ranks agree to stop or requeue. Without an ``adapter``, as in a nested run, it does nothing."""

    def __init__(self, adapter: Adapter | None = None) -> None:
        self._adapter, self.requests = adapter, Requests(Ranks())
        self.agreed = False  # all ranks are stopping, with no step under way
        self._requeues = False  # the job is requeued once the step's hooks and schedulers have run

    def open(self) -> None:
        """Connects to the other ranks, once they exist."""
        if self._adapter is not None:
            run = self._adapter.run
            self.requests = Requests(run.ranks, run.ranks.exchange)
            run.watchers.append(self.requests.answer_others)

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
            raise self._adapter.lightning.SIGTERMException

    def between_steps(self, by_all: bool = True) -> None:
        self.look(by_all)
        self.requeue_if_agreed()
        self.stop_if_agreed()

    def _note(self, due: frozenset[str]) -> None:
        self._requeues |= _REQUEUE in due
        if self._adapter is not None and _STOP in due:
            self.agreed = self._adapter.trainer._signal_connector.received_sigterm = True

    def __reduce__(self) -> Any:
        return Preemption, ()


class SignalsMixin(SignalsBase):
    """Replaces Lightning's handlers. Lightning still installs them, and chains the user's own to them."""

    _requeue_signal: Any = None
    _passed_on = False

    def register_signal_handlers(self) -> None:
        super().register_signal_handlers()
        adapter, self._passed_on = adapter_of(self.trainer), False
        if adapter.running and len(preemptions_of(adapter)) == 1:
            started = [each for each in getattr(self.trainer.strategy.launcher, "procs", ()) if isinstance(each, Popen)]
            adapter.run.scope.enter_context(ending_on_second_sigterm(self.trainer.global_rank, started))

    def _sigterm_notifier_fn(self, signum: Any, _: Any) -> None:
        adapter, launcher = adapter_of(self.trainer), self.trainer.strategy.launcher
        if launcher is not None and not isinstance(launcher, adapter.lightning.Launcher) and not self._passed_on:
            self._passed_on = True
            launcher.kill(signum)  # under `ddp`, to the ranks that this one has started, for the user's handlers
        if adapter.running and self.trainer.state.fn != "predict":
            _log.info("Rank %d got SIGTERM, and stops with the others after this step.", self.trainer.global_rank)
            preemptions_of(adapter)[0].requests.ask(_STOP)
        else:  # as on stock Lightning, a prediction goes on
            self.received_sigterm = True

    def _slurm_sigusr_handler_fn(self, signum: Any, frame: Any) -> None:
        adapter = adapter_of(self.trainer)
        if adapter.running:
            self._requeue_signal = signum
            preemptions_of(adapter)[0].requests.ask(_REQUEUE)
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
