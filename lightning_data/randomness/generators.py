"""Reads and writes the random generators that users' objects hold."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.text import tensor_from_text, to_text
from lightning_data.randomness.global_rng import plain

# By id, each generator that is seeded for a batch now, with the user's state. A loader's own thread may be loading it.
seeded_now: dict[int, tuple[Any, Any]] = {}


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def set_state(generator: Any, state: Any) -> None:
    """Sets a generator to a state that `get_state` or `encode` has returned."""
    if isinstance(generator, torch.Generator):
        generator.set_state(tensor_from_text(state) if isinstance(state, str) else state)
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def encode(generator: Any) -> Any:
    """Returns a generator's state as plain data."""
    return _plain_state(get_state(generator))


def _plain_state(state: Any) -> Any:
    if isinstance(state, torch.Tensor):
        return to_text(state.numpy().tobytes())
    return [state[0], list(state[1]), state[2]] if isinstance(state, tuple) else plain(state)


def digest(generator: Any) -> int:
    return fingerprint(get_state(generator))


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    # Only this private name gives a `RandomState`'s bit generator, and `seed` refuses any but the default kind.
    elif not isinstance(bits := getattr(generator, "_bit_generator", None), np.random.MT19937 | None):
        generator.set_state({**type(bits)(seed).state, "has_gauss": 0, "gauss": 0.0})
    else:
        generator.seed(seed % 2**32)


def next_seed(generator: torch.Generator, move: bool = False) -> int:
    """Returns the number that the generator draws next. The generator advances only if ``move`` is set."""
    source = generator if move else torch.Generator(generator.device).set_state(generator.get_state())
    return int(torch.randint(2**62, (), generator=source, device=source.device))


def encode_all(generators: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the generators' states by path and type, so that none is restored into a generator of another type."""
    return {key_of(path, generator): _plain_state(_users_state(generator)) for path, generator in generators.items()}


def _users_state(generator: Any) -> Any:
    before = seeded_now.get(id(generator))
    state = get_state(generator)  # another thread may seed it or put it back meanwhile
    return (before or seeded_now.get(id(generator)) or (generator, state))[1]


def restore_all(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for path, generator in generators.items():
        if (state := states.get(key_of(path, generator))) is not None:
            set_state(generator, state)


def key_of(path: str, generator: Any) -> str:
    return f"{path}:{type(getattr(generator, 'bit_generator', generator)).__name__}"


@contextmanager
def seeded(generators: Sequence[Any], seeds: Sequence[int]) -> Iterator[None]:
    """Seeds the generators for the block, and restores their states afterwards."""
    before = list(map(get_state, generators))
    for generator, seed in zip(generators, seeds, strict=True):
        reseed(generator, seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, before, strict=True):
            set_state(generator, state)


class BorrowedGenerators:
    """A scope in which users' generators run on states of ours. Outside it they are as the user left them."""

    def __init__(self, generators: Sequence[Any], states: Sequence[Any] | None, seeds: Sequence[int]) -> None:
        """Starts from ``states``, or else from ``seeds``."""
        self._generators, self.states = generators, states
        if states is None or len(states) != len(generators):
            with seeded(generators, seeds):
                self.states = list(map(get_state, generators))

    def __enter__(self) -> None:
        self._outer = self._swap(self.states or ())

    def __exit__(self, *_: object) -> None:
        self.states = self._swap(self._outer)

    def _swap(self, states: Sequence[Any]) -> list[Any]:
        before = list(map(get_state, self._generators))
        for generator, state in zip(self._generators, states, strict=True):
            set_state(generator, state)
        return before
