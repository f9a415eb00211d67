"""Makes a worker that we keep for another pass draw what a new one would."""

import random
from collections.abc import Callable

import numpy as np
import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils.worker import _generate_state  # how torch derives a worker's seed for NumPy

from lightning_data.objects.parts import datasets_in, generators_in
from lightning_data.randomness import generators
from lightning_data.workers.config import PassSettings
from lightning_data.workers.fetchers import Fetcher

Init = Callable[[int], None] | None
_UNSET = object()


def only_seeds(worker_init_fn: Init) -> bool:
    """Whether it is none, or the one that ``seed_everything(workers=True)`` adds."""
    function = getattr(worker_init_fn, "func", worker_init_fn)
    return function is None or getattr(function, "__name__", "") == "pl_worker_init_function"


class Renewal:
    """Runs ``worker_init_fn`` for each pass, after undoing what it set on the datasets and what was drawn."""

    def __init__(self, fetcher: Fetcher, init: Init, worker: int) -> None:
        self._fetcher, self._init, self._worker, self._unused = fetcher, init, worker, True
        self._held = list(generators_in((fetcher.dataset, fetcher.collate_fn)).values())
        self._initialise()

    def _initialise(self) -> None:
        self._states = list(map(generators.get_state, self._held))
        parts = [] if only_seeds(self._init) else datasets_in(self._fetcher.dataset)
        before = [(own, dict(own)) for part in parts if (own := getattr(part, "__dict__", None)) is not None]
        if self._init is not None:
            self._init(self._worker)
        self._replaced = [
            (own, name, old.get(name, _UNSET))
            for own, old in before
            for name, value in own.items()
            if old.get(name, _UNSET) is not value
        ]

    def _undo(self) -> None:
        for own, name, value in self._replaced:
            own.pop(name, None) if value is _UNSET else own.update({name: value})
        for generator, state in zip(self._held, self._states, strict=True):
            generators.set_state(generator, state)

    def before_fetch(self, settings: PassSettings | None) -> None:
        """``settings`` come with the first request of a pass."""
        known, unused, self._unused = self._fetcher.settings, self._unused, False
        if settings is None or (unused and settings == known):
            return
        self._undo()
        if settings.epochs_told != known.epochs_told:  # the same epoch may have been set again
            self._fetcher.settings = known._replace(epoch_calls=[None] * len(known.epoch_calls))
        self._fetcher.begin_pass(settings)
        self._seed_as_torch_does(settings.seed)
        self._initialise()

    def _seed_as_torch_does(self, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        base = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
        object.__setattr__(get_worker_info(), "seed", base + self._worker)  # the info is read-only
        random.seed(base + self._worker)
        torch.manual_seed(base + self._worker)
        np.random.seed(_generate_state(base, self._worker))
