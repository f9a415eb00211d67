"""What Lightning's loops keep and read in place of the user's CombinedLoader."""

import copy
import math
from collections.abc import Generator, Iterator
from typing import Any

from torch.utils._pytree import keystr, tree_flatten_with_path, tree_unflatten  # as Lightning nests loaders

from lightning_data.connector.runner import StageRunner
from lightning_data.iteration.combined import StepBatch
from lightning_data.iteration.modes import Mode, modes
from lightning_data.objects.containers import around_frozen, holds_frozen
from lightning_data.objects.overrides import override_method
from lightning_data.objects.parts import has_state, length_of
from lightning_data.trainer.adapter import Adapter
from lightning_data.trainer.names import CombinedLoaderBase, package_of


def is_combined(value: object) -> bool:
    return package_of(value, "CombinedLoader") is not None


def iterates_itself(combined: Any) -> bool:
    """Whether it is a subclass with its own iteration."""
    methods = ("__iter__", "__next__")
    return any(getattr(type(combined), name).__qualname__ != f"CombinedLoader.{name}" for name in methods)


def mode_of(combined: Any) -> Mode:
    return modes()[combined._mode]()


def keys_of(combined: Any) -> list[str]:
    """Each member's place in the user's lists and dicts, such as ``['images'][0]``."""
    numbers = tree_unflatten(range(len(combined.flattened)), combined._spec)
    return [keystr(path) for path, _ in tree_flatten_with_path(numbers)[0]] if len(combined.flattened) > 1 else [""]


class SelfIterating:
    """A CombinedLoader inside another, or a subclass with its own iteration, as one iterable over other members."""

    def __init__(self, combined: Any, members: list[Any]) -> None:
        self.combined = copy.copy(combined)
        self.combined.flattened = members

    def __iter__(self) -> Iterator[Any]:
        yield from self.combined

    def __len__(self) -> int:
        return _length(self.combined)


def _length(combined: Any) -> int:
    lengths = [length_of(member) for member in combined.flattened]
    total = mode_of(combined).length([math.inf if length is None else length for length in lengths])
    if total == math.inf:
        raise TypeError("A member has no length.")
    return int(total)


class LoadersMixin(CombinedLoaderBase):
    """It shows this rank's loaders to the Trainer's properties. `runner` has their descriptions."""

    runner: StageRunner
    custom: bool  # the user's subclass iterates the members itself, as the runner's only loader
    _given: Any  # the user's CombinedLoader
    _as_built: list[tuple[Any, Any]]  # each member as it was given, and as it is shown
    _hidden = False

    def adopt(self, given: Any, runner: StageRunner, custom: bool) -> None:
        vars(self).update(vars(given), _iterator=None)
        self._given, self.runner, self.custom = given, runner, custom
        self.show()

    def show(self) -> None:
        loaders = self.runner.loaders
        self._flattened = (
            [each.outer for each in loaders[0].leaves()] if self.custom else [each.shown for each in loaders]
        )
        self._iterables = tree_unflatten(self._flattened, self._spec)
        self._as_built = list(zip(self._given.flattened, self._flattened, strict=True))

    def members(self) -> list[tuple[Any, bool]]:
        """Each as the user has it now, here or in their own CombinedLoader, and whether they have swapped it."""
        now = zip(self._given.flattened, self._flattened, self._as_built, strict=True)
        return [(given, given is not built[0]) if shown is built[1] else (shown, True) for given, shown, built in now]

    @property
    def flattened(self) -> list[Any]:
        hidden, self._hidden = self._hidden, False
        return [] if hidden else self._flattened

    @flattened.setter
    def flattened(self, loaders: list[Any]) -> None:
        self._iterables, self._flattened = tree_unflatten(loaders, self._spec), loaders

    def hide_once(self) -> None:
        """From the loop's next look, in which it would call ``set_epoch`` a second time."""
        self._hidden = True

    def __len__(self) -> int:
        return _length(self)

    def __bool__(self) -> bool:
        return True

    def _state_dicts(self) -> list[Any]:
        """For stock Lightning, should it open our checkpoint. The state of a loader that we seek in is no use to it."""
        sought = any(has_state(each.loader) and not each.keeps_own_state for each in self.runner.loaders)
        return [] if sought else super()._state_dicts()

    def nested(self, data: list[Any]) -> Any:
        single = self.runner.mode.in_turn or self._iterables is self._flattened[0]
        return data[0] if single else tree_unflatten(data, self._spec)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "runner": StageRunner([], self.runner.mode)}


class FetcherSource:
    """Hands our steps to a data fetcher. It is empty until `drive`, so Lightning's own ``iter()`` starts nothing."""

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
    """Lightning refuses to move or cast a frozen dataclass, so for the rest of the run it gets their fields."""
    plugin, hook = adapter.trainer.precision_plugin, "transfer_batch_to_device"
    if "convert_input" not in vars(plugin):
        adapter.run.scope.enter_context(override_method(plugin, "convert_input", around_frozen))
        if not adapter.lightning.is_overridden(hook, adapter.module):
            adapter.run.scope.enter_context(override_method(adapter.module, hook, around_frozen))
