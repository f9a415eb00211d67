"""Reads and writes the random generators that samplers and streams hold as attributes."""

import random
from typing import Any

import numpy as np
import torch

from lightning_data.objects.text import tensor_from_text, to_text
from lightning_data.randomness.global_rng import plain


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def set_state(generator: Any, state: Any) -> None:
    """Takes what `get_state` or `encode` gave."""
    if isinstance(generator, torch.Generator):
        generator.set_state(tensor_from_text(state) if isinstance(state, str) else state)
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def encode(generator: Any) -> Any:
    """The state as plain data."""
    state = get_state(generator)
    if isinstance(state, torch.Tensor):
        return to_text(state.numpy().tobytes())
    return [state[0], list(state[1]), state[2]] if isinstance(state, tuple) else plain(state)


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


class BorrowedGenerators:
    """A scope in which the user's generators run on states of ours. Outside it they are as the user left them."""

    def __init__(self, generators: list[Any], states: list[Any] | None, seeds: list[int]) -> None:
        """Starts from ``states``, or else from ``seeds``. The last seed also serves generators beyond them."""
        self._generators = generators
        self._states = states if states is not None and len(states) == len(generators) else None
        self._seeds = seeds

    def __enter__(self) -> None:
        self._outer = [get_state(generator) for generator in self._generators]
        for number, generator in enumerate(self._generators):
            if self._states is None:
                reseed(generator, self._seeds[number] if number < len(self._seeds) else self._seeds[-1] + number)
            else:
                set_state(generator, self._states[number])

    def __exit__(self, *_: object) -> None:
        self._states = [get_state(generator) for generator in self._generators]
        for generator, state in zip(self._generators, self._outer, strict=True):
            set_state(generator, state)
