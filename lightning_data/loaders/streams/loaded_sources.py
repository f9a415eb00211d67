"""Loads the states of a mix's sources, so that a state holds for one pass and does not show in the next.

A mix ends with its first source, so the others are always left midway. Some go on from there in the next pass and some
start over, and of those some start at a loaded state, once or every time. Opening a source three times tells which.
"""

import copy
import warnings
from contextlib import suppress
from typing import Any

from lightning_data.objects.fingerprint import fingerprint
from lightning_data.randomness import generators
from lightning_data.randomness.global_rng import SeededRng, rng_lock
from lightning_data.workers.stream_states import forget_loads, held_generators, with_counts_reset, without_counts


class LoadedSources:
    """Remembers the sources that would begin their next pass at a loaded state."""

    def __init__(self) -> None:
        self._once: dict[Any, Any] = {}  # by name, the sources that begin one iteration at it
        self._always: dict[Any, Any] = {}  # those that begin all there
        self._before: dict[Any, Any] = {}  # each source's state before its first load, and so before any trial

    def load(self, name: Any, source: Any, state: Any) -> None:
        if name not in self._before:
            self._before[name] = _state_or_none(source)
        start = with_counts_reset(source, state)
        source.load_state_dict(copy.deepcopy(start))
        with suppress(Exception):  # a state that fails is found out when it is checked
            first, second, third = (_digest_after_one_item(source) for _ in range(3))
            if first != second == third:
                self._once[name] = source
            elif first == second == third != _digest(source, start):
                self._always[name] = source
        source.load_state_dict(state)

    def forget(self) -> None:
        """Makes each source that starts over begin its next pass as if it had never been given a state."""
        once, always, self._once, self._always = self._once, self._always, {}, {}
        for source in once.values():
            forget_loads(source)
            with suppress(Exception):
                _digest_after_one_item(source)
        for name, source in always.items():
            if (before := self._before[name]) is not None:
                source.load_state_dict(copy.deepcopy(before))
                forget_loads(source)
            else:
                warnings.warn(
                    f"Source {name!r} of a `mix` begins every epoch at the state that the checkpoint gave it, so"
                    " samples are missed. Let `__iter__` use a loaded state only once, or let `state_dict` work before"
                    " the first item.",
                    stacklevel=1,
                )


def _state_or_none(source: Any) -> Any:
    with suppress(Exception):  # some streams have no state before they are read
        return copy.deepcopy(source.state_dict())
    return None


def _digest_after_one_item(source: Any) -> int:
    """Opens a source and reads one item, leaving all generators as they were. Returns a digest of its state."""
    held = list(held_generators(source).values())
    with rng_lock, SeededRng(), generators.seeded(held, [0] * len(held)):
        items = iter(source)
        next(items, None)
        return _digest(source, source.state_dict())


def _digest(source: Any, state: Any) -> int:
    return fingerprint(without_counts(source, state))
