"""Defines the CombinedLoader that Lightning's loops keep in place of the user's."""

import copy
import math
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils._pytree import keystr, tree_flatten_with_path, tree_unflatten  # as Lightning nests loaders

from lightning_data.connector.runner import StageRunner
from lightning_data.iteration.modes import Mode, modes
from lightning_data.objects.parts import has_state, length_of
from lightning_data.trainer.names import CombinedLoaderBase, package_of


def is_combined(value: object) -> bool:
    return package_of(value, "utilities", "CombinedLoader") is not None


def iterates_itself(combined: Any) -> bool:
    """Returns whether a CombinedLoader is of a subclass that has its own iteration."""
    stock = sys.modules[f"{package_of(combined, 'utilities', 'CombinedLoader')}.utilities"].CombinedLoader
    return type(combined).__iter__ is not stock.__iter__ or type(combined).__next__ is not stock.__next__


def mode_of(combined: Any) -> Mode:
    return modes()[combined._mode]()


def keys_of(combined: Any) -> list[str]:
    """Returns each member's place in the user's lists and dicts, such as ``['images'][0]``."""
    numbers = tree_unflatten(range(len(combined.flattened)), combined._spec)
    return [keystr(path) for path, _ in tree_flatten_with_path(numbers)[0]] if len(combined.flattened) > 1 else [""]


class SelfIterating:
    """Iterates a nested CombinedLoader, or a subclass with its own iteration, over other members than it has."""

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
    """Shows this rank's loaders to the Trainer's properties, such as ``train_dataloader``."""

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
        """Returns each member as it is now, here or in the user's CombinedLoader, and whether it was swapped."""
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
        """Makes the next read of `flattened` empty, or Lightning's loop would call ``set_epoch`` a second time."""
        self._hidden = True

    def __len__(self) -> int:
        return _length(self)

    def __bool__(self) -> bool:
        return True

    def _state_dicts(self) -> list[Any]:
        """Returns the states that stock Lightning would load, or none if we seek in a loader that has a state."""
        sought = any(has_state(each.loader) and not each.keeps_own_state for each in self.runner.loaders)
        return [] if sought else super()._state_dicts()

    def nested(self, data: list[Any]) -> Any:
        single = self.runner.mode.in_turn or self._iterables is self._flattened[0]
        return data[0] if single else tree_unflatten(data, self._spec)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "runner": StageRunner([], self.runner.mode)}
