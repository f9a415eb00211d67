"""Sees whether a call draws random numbers, by the states of the generators before and after it."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

import numpy as np
import torch

from lightning_data.objects.named_globals import globals_named_by
from lightning_data.objects.parts import generators_in, is_generator
from lightning_data.randomness import generators
from lightning_data.workers.turns import own_turns

_CALLS_ALONE = 3  # that must draw nothing, before those among other threads are trusted
_EARLY_CALLS = 4  # after each of which the source is searched again, as it may make its generators late
_SEARCH_SHARE = 0.03  # of the time, that later searches take


class Verdict(Enum):
    CLEAN = auto()
    DREW = auto()
    UNKNOWN = auto()


class DrawWatch:
    """Judges the calls of one source in one process."""

    def __init__(self, source: Any) -> None:
        self._source, self._clean, self._drew, self._changed = source, 0, False, False
        self._named = [each for each in globals_named_by(source).values() if is_generator(each)]
        self._search()

    @contextmanager
    def alone_if_needed(self) -> Iterator[bool]:
        """Yields whether a call in the block is made alone. Among a loader's threads only the first few are."""
        if (turns := own_turns()) is None:
            yield True
        else:
            with turns.alone(lambda: self._clean < _CALLS_ALONE and not self._drew) as alone:
                yield alone

    def run(self, call: Callable[[], Any], alone: bool) -> tuple[Any, Verdict]:
        if not alone and self._drew:
            return call(), Verdict.UNKNOWN
        if not alone and self._clean >= _CALLS_ALONE:
            return call(), Verdict.CLEAN
        held = self._held
        before, result = _states(held), call()
        if _states(held) == before:
            changed_before, self._changed = self._changed, self._has_new_generator()
            if not self._changed:
                self._clean += 1
                return result, Verdict.CLEAN
            if not changed_before:  # the next call shows whether it draws from the new one, or makes another
                return result, Verdict.UNKNOWN
        self._drew = self._drew or alone
        return result, Verdict.DREW if alone else Verdict.UNKNOWN

    def _has_new_generator(self) -> bool:
        if self._clean >= _EARLY_CALLS and not (self._drew or self._changed) and time.perf_counter() < self._search_at:
            return False
        known = self._held
        self._search()
        return not set(map(id, self._held)) <= set(map(id, known))

    def _search(self) -> None:
        started = time.thread_time()
        self._held = [*generators_in(self._source).values(), *self._named]
        self._search_at = time.perf_counter() + (time.thread_time() - started) / _SEARCH_SHARE


def _states(held: list[Any]) -> list[Any]:
    """Reads all generators, with their spare normal draws. `RngState.take` would discard NumPy's."""
    states = [np.random.get_state(legacy=False), *map(generators.get_state, (torch.default_generator, *held))]
    return [random.getstate(), *map(_comparable, states)]


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _comparable(value) for key, value in state.items()}
    if isinstance(state, torch.Tensor):
        state = state.numpy()
    return state.tobytes() if isinstance(state, np.ndarray) else state
