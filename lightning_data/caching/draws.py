"""Sees whether a call draws random numbers, by the states of the generators before and after it."""

import ctypes
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

import numpy as np
import torch

from lightning_data.objects.named_globals import globals_named_by
from lightning_data.objects.parts import GLOBAL_GENERATORS, generators_in
from lightning_data.randomness import generators
from lightning_data.workers.turns import own_turns

_CALLS_ALONE = 3  # that must draw nothing, before those among other threads are trusted
# A source may make a generator late. It is searched again after its first calls, and after any other while the
# searches have taken no more than some seconds and a share of the time.
_EARLY_CALLS, _SEARCH_SECONDS, _SEARCH_SHARE = 2, 0.005, 0.005


class Verdict(Enum):
    CLEAN = auto()
    DREW = auto()
    UNKNOWN = auto()


class DrawWatch:
    """Judges the calls of one source in one process."""

    def __init__(self, source: Any) -> None:
        self._source, self._clean, self._drew, self._changed = source, 0, False, False
        self._search_at = time.process_time() - _SEARCH_SECONDS / _SEARCH_SHARE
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
        before, result = list(map(_state, held)), call()
        if list(map(_state, held)) == before:
            changed_before, self._changed = self._changed, self._has_new_generator()
            if not self._changed:
                self._clean += 1
                return result, Verdict.CLEAN
            if not changed_before:  # the next call shows whether it draws from the new one, or makes another
                return result, Verdict.UNKNOWN
        self._drew = self._drew or alone
        return result, Verdict.DREW if alone else Verdict.UNKNOWN

    def _has_new_generator(self) -> bool:
        if self._clean >= _EARLY_CALLS and not (self._drew or self._changed) and time.process_time() < self._search_at:
            return False
        known = self._held
        self._search()
        return not set(map(id, self._held)) <= set(map(id, known))

    def _search(self) -> None:
        started = time.thread_time()
        roots = {id(each): each for each in (self._source, *globals_named_by(self._source).values())}
        found = {id(each): each for root in roots.values() for each in generators_in(root).values()}
        self._held = [*found.values(), *GLOBAL_GENERATORS]
        self._search_at += (time.thread_time() - started) / _SEARCH_SHARE


def _state(generator: Any) -> Any:
    """Returns what changes with each draw, even one that only uses up a spare normal value.

    Asking a Mersenne Twister for its state would cost a tenth of a JPEG's decoding, so its memory is read instead.
    """
    if isinstance(generator, random.Random):
        return _memory(generator, random.Random.__mro__[1]), getattr(generator, "gauss_next", None)
    if isinstance(generator, np.random.RandomState) and type(bits := generator._bit_generator) is np.random.MT19937:
        return _memory(generator, np.random.RandomState), _memory(bits, np.random.MT19937)
    return _comparable(generators.get_state(generator))


def _memory(value: object, kind: type) -> bytes:
    """Returns the fields that an object has in C, without its count of references."""
    return ctypes.string_at(id(value) + object.__basicsize__, kind.__basicsize__ - object.__basicsize__)


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _comparable(value) for key, value in state.items()}
    if isinstance(state, torch.Tensor):
        state = state.numpy()
    return state.tobytes() if isinstance(state, np.ndarray) else state
