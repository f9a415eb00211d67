"""Hands our turns to a loop's data fetcher, in the form of Lightning's CombinedLoader."""

from collections.abc import Generator, Iterator
from typing import Any

from torch.utils._pytree import tree_unflatten  # what Lightning's CombinedLoader nests batches with

from lightning_data.integration.host import run_of
from lightning_data.loaders.epoch import Turn
from lightning_data.objects.containers import around_frozen, holds_frozen
from lightning_data.objects.overrides import override_method


class Turns:
    """Empty until `drive` is called, so that Lightning's own ``iter()`` calls start nothing."""

    flattened: tuple[()] = ()
    limits: Any = None

    def __init__(self, trainer: Any = None, loaders: Any = None) -> None:
        self._trainer, self._loaders = trainer, loaders
        self._source: Iterator[Turn] = iter(())
        self._fetcher: Any = None
        self.current: Turn | None = None
        self._looked: set[int] = set()
        self._mode = getattr(loaders, "_mode", None)  # the prediction loop checks it

    def drive(self, fetcher: Any, source: Iterator[Turn], fetched: int = 0, length: float | None = None) -> None:
        self._source, self._fetcher = source, fetcher
        fetcher.fetched, fetcher.done = fetched, False
        fetcher.length = None if length == float("inf") else length

    def __len__(self) -> int:
        return 0

    def __iter__(self) -> "Turns":
        return self

    def __next__(self) -> tuple[Any, int, int]:
        turn = next(self._source)
        fetcher, loaders = self._fetcher, self._loaders
        if turn.last:  # the fetcher knows the last batch by its count
            fetcher.length = fetcher.fetched + 1
        elif fetcher.length is not None:
            fetcher.length = max(fetcher.length, fetcher.fetched + 2)
        if turn.loader not in self._looked:
            self._looked.add(turn.loader)
            if holds_frozen(turn.batches):
                _pass_frozen(self._trainer)
        self.current = Turn([], *turn[1:])  # the loop decides how long a batch lives
        if loaders.custom:
            return turn.batches[0]
        single = loaders._mode == "sequential" or loaders._iterables is loaders._flattened[0]
        return turn.batches[0] if single else tree_unflatten(turn.batches, loaders._spec), turn.number, turn.loader

    def drain(self) -> None:
        """Lets the source finish what follows its last turn."""
        for _ in self._source:
            pass

    def reset(self) -> None:
        source, self._source = self._source, iter(())
        if isinstance(source, Generator):
            source.close()

    def __reduce__(self) -> Any:
        return Turns, ()


def _pass_frozen(trainer: Any) -> None:
    """Lightning refuses to move or cast a frozen dataclass, so for the rest of the run it gets their fields."""
    run, hook = run_of(trainer), "transfer_batch_to_device"
    if run.passes_frozen:
        return
    run.passes_frozen = True
    run.scope.enter_context(override_method(trainer.precision_plugin, "convert_input", around_frozen))
    if not trainer._api.is_overridden(hook, trainer.lightning_module):
        run.scope.enter_context(override_method(trainer.lightning_module, hook, around_frozen))
