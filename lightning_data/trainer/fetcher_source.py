"""Hands our steps to Lightning's data fetchers."""

import math
from collections.abc import Callable, Generator, Iterator
from inspect import signature
from typing import Any

from lightning_data.iteration.combined import StepBatch
from lightning_data.objects.containers import around_frozen, holds_frozen
from lightning_data.objects.overrides import override_method
from lightning_data.trainer.adapter import Adapter
from lightning_data.trainer.combined_loader import LoadersMixin


def takes_iterator(step: Callable[..., Any]) -> bool:
    """Returns whether a step method fetches its own batches, in which case it cannot be replayed."""
    return "dataloader_iter" in signature(step).parameters


class FetcherSource:
    """Gives a fetcher its batches. It is empty until `drive`, so Lightning's own ``iter()`` starts nothing."""

    flattened: tuple[()] = ()
    limits: Any = None

    def __init__(self, adapter: Adapter | None = None, loaders: LoadersMixin | None = None) -> None:
        self._adapter, self._loaders = adapter, loaders
        self._steps: Iterator[StepBatch] = iter(())
        self._fetcher: Any = None
        self._looked: set[int] = set()
        self._mode = loaders and loaders._mode  # the prediction loop checks it
        self.current: StepBatch | None = None

    def drive(self, fetcher: Any, steps: Iterator[StepBatch], fetched: int = 0, length: float = math.inf) -> None:
        self._steps, self._fetcher = steps, fetcher
        fetcher.fetched, fetcher.done, fetcher.length = fetched, False, None if length == math.inf else length

    def __len__(self) -> int:
        return 0

    def __iter__(self) -> "FetcherSource":
        return self

    def __next__(self) -> tuple[Any, int, int]:
        step, fetcher = next(self._steps), self._fetcher
        assert self._loaders is not None and self._adapter is not None
        if step.last:  # the fetcher knows the last batch by its count
            fetcher.length = fetcher.fetched + 1
        elif fetcher.length is not None:
            fetcher.length = max(fetcher.length, fetcher.fetched + 2)
        if step.loader not in self._looked:
            self._looked.add(step.loader)
            if holds_frozen(step.data):
                _pass_frozen(self._adapter)
        self.current = StepBatch([], *step[1:])  # the loop decides how long a batch lives
        return step.data[0] if self._loaders.custom else (self._loaders.nested(step.data), step.number, step.loader)

    def drain(self) -> None:
        """Lets the steps' source finish what follows the last one."""
        for _ in self._steps:
            pass

    def reset(self) -> None:
        steps, self._steps = self._steps, iter(())
        if isinstance(steps, Generator):
            steps.close()

    def __reduce__(self) -> Any:
        return FetcherSource, ()


def _pass_frozen(adapter: Adapter) -> None:
    """Gives Lightning the fields of frozen dataclasses for the rest of the run, as it refuses to move or cast those."""
    plugin, hook = adapter.trainer.precision_plugin, "transfer_batch_to_device"
    if "convert_input" not in vars(plugin):
        adapter.run.scope.enter_context(override_method(plugin, "convert_input", around_frozen))
        if not adapter.lightning.is_overridden(hook, adapter.module):
            adapter.run.scope.enter_context(override_method(adapter.module, hook, around_frozen))
