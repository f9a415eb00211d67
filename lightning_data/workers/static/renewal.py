"""Makes a worker that we keep for another pass draw what a new one would."""

import sys
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

from torch.utils.data import get_worker_info

from lightning_data.objects.parts import datasets_in, generators_in
from lightning_data.randomness import generators
from lightning_data.workers.config import FetchRequest, PassSettings
from lightning_data.workers.processes.worker import WorkerJob, seed_worker

_UNSET = object()
_LIGHTNINGS_SEEDING = ("lightning.fabric.utilities.seed", "lightning_fabric.utilities.seed")


def only_seeds(worker_init_fn: Callable[[int], None] | None) -> bool:
    """Returns whether there is no ``worker_init_fn``, or only the one that ``seed_everything(workers=True)`` adds."""
    function = worker_init_fn.func if isinstance(worker_init_fn, partial) else worker_init_fn
    lightnings = [getattr(sys.modules.get(module), "pl_worker_init_function", None) for module in _LIGHTNINGS_SEEDING]
    return function is None or any(function is each for each in lightnings)


class RenewingJob(WorkerJob):
    """Runs ``worker_init_fn`` for each pass, after undoing what it set on the datasets and what was drawn."""

    _unused = True

    def initialise(self, worker: int) -> None:
        if self._unused:
            self._draws = copy(self.fetcher.draws)
            self._held = list(generators_in((self.fetcher.dataset, self.fetcher.collate_fn)).values())
        self._states = list(map(generators.get_state, self._held))
        parts = [] if only_seeds(self.worker_init_fn) else datasets_in(self.fetcher.dataset)
        before = [(own, dict(own)) for part in parts if (own := getattr(part, "__dict__", None)) is not None]
        super().initialise(worker)
        self._replaced = [
            (own, name, old.get(name, _UNSET))
            for own, old in before
            for name, value in own.items()
            if old.get(name, _UNSET) is not value
        ]

    def fetch(self, request: FetchRequest) -> Any:
        unused, self._unused = self._unused, False
        in_process = self.fetcher.worker is not None  # a thread has the rank's own dataset
        if in_process and request.settings is not None and not (unused and request.settings == self.fetcher.settings):
            self._renew(request.settings)
        return super().fetch(request)

    def _renew(self, settings: PassSettings) -> None:
        self._undo()
        self.fetcher.draws = copy(self._draws)
        known, info = self.fetcher.settings, get_worker_info()
        assert info is not None
        if settings.epoch_call_count != known.epoch_call_count:  # the same epoch may have been set again
            self.fetcher.settings = known._replace(epoch_calls=[None] * len(known.epoch_calls))
        self.fetcher.begin_pass(settings)
        seed_worker(info.id, info.num_workers, settings.seed, info.dataset)
        self.initialise(info.id)

    def _undo(self) -> None:
        for own, name, value in self._replaced:
            if value is _UNSET:
                own.pop(name, None)
            else:
                own[name] = value
        for generator, state in zip(self._held, self._states, strict=True):
            generators.set_state(generator, state)
