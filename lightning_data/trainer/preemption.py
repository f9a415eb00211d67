"""SIGTERM and SLURM's requeue signal. A handler only notes them, and all ranks act at the same point between steps.

Lightning's handlers communicate and save from wherever the signal finds each rank, which hangs or loses positions.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from subprocess import Popen
from typing import Any

from lightning_data.objects.fingerprint import checksums
from lightning_data.objects.overrides import override_method
from lightning_data.ranks.base import Ranks
from lightning_data.ranks.requests import Requests
from lightning_data.trainer.adapter import Adapter, adapter_of
from lightning_data.trainer.names import SignalsBase
from lightning_data.trainer.second_signal import ending_on_second_sigterm

_STOP, _REQUEUE = "stop", "requeue"
_log = logging.getLogger(__name__)


class Preemption:
    """For one run. Without an ``adapter`` it gets no signals, as in a run that a hook has started inside another."""

    def __init__(self, adapter: Adapter | None = None) -> None:
        self._adapter, self.requests = adapter, Requests(Ranks())
        self.agreed = False  # all ranks are stopping, with no step under way
        self._requeues = False  # once the step's hooks and schedulers have run

    def open(self) -> None:
        """Once the ranks exist."""
        if self._adapter is not None:
            run = self._adapter.run
            self.requests = Requests(run.ranks, run.ranks.exchange)
            run.watchers.append(self.requests.answer_others)

    def look(self, by_all: bool = True) -> None:
        """After this, ``trainer.received_sigterm`` is the same on all ranks."""
        if due := self.requests.passing(by_all):
            self._note(due)

    def meet(self) -> None:
        """A collective."""
        self._note(self.requests.meet())
        self.requeue_if_agreed()

    def requeue_if_agreed(self) -> None:
        if self._requeues and self._adapter is not None:
            self._requeues = False
            self._adapter.signals.requeue()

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
            self.agreed = self._adapter.signals.received_sigterm = True

    def __reduce__(self) -> Any:
        return Preemption, ()


class SignalsMixin(SignalsBase):
    """Lightning still installs the handlers, and chains the user's own to them."""

    _requeue_signal: Any = None
    _passed_on = False

    def register_signal_handlers(self) -> None:
        super().register_signal_handlers()
        adapter, self._passed_on = adapter_of(self.trainer), False
        if adapter.running and len(adapter.trainer._preemptions) == 1:
            started = [each for each in getattr(self.trainer.strategy.launcher, "procs", ()) if isinstance(each, Popen)]
            adapter.run.scope.enter_context(ending_on_second_sigterm(self.trainer.global_rank, started))

    def _sigterm_notifier_fn(self, signum: Any, _: Any) -> None:
        adapter, launcher = adapter_of(self.trainer), self.trainer.strategy.launcher
        if launcher is not None and not isinstance(launcher, adapter.lightning.Launcher) and not self._passed_on:
            self._passed_on = True
            launcher.kill(signum)  # under `ddp`, to the ranks that this one has started, for the user's handlers
        if adapter.running and self.trainer.state.fn != "predict":
            _log.info("Rank %d got SIGTERM, and stops with the others after this step.", self.trainer.global_rank)
            adapter.trainer._preemptions[0].requests.ask(_STOP)
        else:  # as on stock Lightning, a prediction goes on
            self.received_sigterm = True

    def _slurm_sigusr_handler_fn(self, signum: Any, frame: Any) -> None:
        adapter = adapter_of(self.trainer)
        if adapter.running:
            self._requeue_signal = signum
            adapter.trainer._preemptions[0].requests.ask(_REQUEUE)
        else:
            super()._slurm_sigusr_handler_fn(signum, frame)

    def requeue(self) -> None:
        """Saves, and calls ``scontrol``."""
        super()._slurm_sigusr_handler_fn(self._requeue_signal, None)  # type: ignore[arg-type]


def changes_weights(adapter: Adapter, hooks: Callable[[], None]) -> bool:
    """A collective. Runs the hooks, and tells whether they swap weights in, such as an average for validation."""
    if adapter.device.type == "xla":  # a look would cut its graph
        hooks()
        return True
    before = checksums(adapter.module)
    hooks()
    return bool(adapter.run.ranks.all_reduce_max([before != checksums(adapter.module)])[0])


def keeping_earlier_checkpoints(trainer: Any) -> AbstractContextManager[None]:
    """For a resume. ``on_exception`` would put untrained weights in the place of its checkpoint."""

    def save(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if trainer.interrupted and not trainer._has_looped:
            _log.info("No checkpoint is saved, since this process holds nothing newer than the one to resume from.")
        else:
            stock(*args, **kwargs)

    return override_method(trainer, "save_checkpoint", save)
