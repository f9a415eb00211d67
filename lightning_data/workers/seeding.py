"""Runs data code under random states of its own, and leaves the model's as they were.

All of this runs for every batch. It avoids ``torch.manual_seed``, which also reseeds CUDA, and NumPy's ``get_state``
and ``set_state``, each of which costs more than everything here together.
"""

import _random
import base64
import ctypes
import os
import random
import threading
import zlib
from typing import Any, NamedTuple, Self

import numpy as np
import torch

# The global generators belong to the process, and ranks can be its threads.
swapping = threading.RLock()
if hasattr(os, "register_at_fork"):  # a worker may be forked while another thread fetches. `logging` does the same.
    os.register_at_fork(after_in_child=swapping._at_fork_reinit)  # type: ignore[attr-defined]
_open: list["Seeded"] = []  # in the order of entry; threads can leave in another

_get_bits: Any = np.random.get_bit_generator  # type: ignore[attr-defined]
_set_bits: Any = np.random.set_bit_generator  # type: ignore[attr-defined]
_TWISTER_BYTES = 625 * 4  # 624 words and a position


_python: Any = random.getstate.__self__  # type: ignore[attr-defined]
_PYTHON_BYTES = id(_python) + object.__basicsize__, _random.Random.__basicsize__ - object.__basicsize__
_remembered: tuple[Any, tuple[Any, ...]] = None, ()


def _python_state() -> tuple[Any, ...]:
    """``random.getstate`` makes 625 integers, so it runs only if a look at the generator's memory shows a change."""
    global _remembered
    known, state = _remembered
    look = ctypes.string_at(*_PYTHON_BYTES), _python.gauss_next
    if look != known:
        _remembered = look, (state := _python.getstate())
    return state


def seed_globals(seed: int) -> None:
    """Takes 64 bits. torch and NumPy get different halves: from one seed they would draw the same numbers."""
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)
    np.random.seed(seed >> 32)
    random.seed(seed)


class Snapshot(NamedTuple):
    """The state of the three global generators."""

    torch: torch.Tensor
    numpy: Any
    python: tuple[Any, ...]

    @classmethod
    def take(cls) -> Self:
        bits = _get_bits()
        if swapping.acquire(blocking=False):  # or else they are a fetching thread's, and not ours to touch
            _set_bits(bits := _get_bits())  # forgets the spare normal draw, which the bits do not hold
            swapping.release()
        twister = type(bits) is np.random.MT19937
        numpy = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES) if twister else bits.state
        return cls(torch.default_generator.get_state(), numpy, _python_state())

    def restore(self) -> None:
        with swapping:
            self._restore()

    def _restore(self) -> None:
        torch.default_generator.set_state(self.torch)
        random.setstate(self.python)
        bits, state = _get_bits(), self.numpy
        if isinstance(state, bytes):
            words = np.frombuffer(state, np.uint32)
            state = {"bit_generator": "MT19937", "state": {"key": words[:-1], "pos": int(words[-1])}}
        bits.state = state
        _set_bits(bits)

    def encode(self) -> dict[str, Any]:
        version, words, spare = self.python
        return {
            "torch": to_text(self.torch.numpy().tobytes()),
            "numpy": to_text(self.numpy) if isinstance(self.numpy, bytes) else plain(self.numpy),
            "python": [version, to_text(np.array(words, np.uint32).tobytes()), spare],
        }

    @classmethod
    def decode(cls, stored: dict[str, Any]) -> Self:
        numpy, (version, words, spare) = stored["numpy"], stored["python"]
        python = version, tuple(np.frombuffer(from_text(words), np.uint32).tolist()), spare
        return cls(tensor_from_text(stored["torch"]), from_text(numpy) if isinstance(numpy, str) else numpy, python)


def to_text(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def from_text(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


def tensor_from_text(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(from_text(text)), dtype=torch.uint8)


def plain(state: Any) -> Any:
    """A NumPy generator's state with lists for arrays."""
    if isinstance(state, dict):
        return {key: plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _current() -> tuple[Any, ...]:
    return torch.default_generator.get_state(), _get_bits(), _python_state()


def _put_back(states: tuple[Any, ...]) -> None:
    torch.default_generator.set_state(states[0])
    _set_bits(states[1])
    random.setstate(states[2])


class Seeded:
    """A scope that starts from ``seed`` each time it is entered."""

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed
        self._bits = np.random.MT19937(0)  # the default kind, so that a dataset's `np.random.seed(i)` means the same

    def __enter__(self) -> None:
        with swapping:
            self._outer = _current()
            _open.append(self)
            _set_bits(self._bits)
            self._install()

    def __exit__(self, *_: object) -> None:
        with swapping:
            after, place = self._outer, _open.index(self)
            del _open[place]
            if place < len(_open):  # another thread's scope began inside this one, and goes on
                after, inner = _current(), _open[place]
                _put_back(inner._outer)
                inner._outer = self._outer
            self._keep()
            _put_back(after)

    def _install(self) -> None:
        seed_globals(self.seed)

    def _keep(self) -> None:
        pass


class Private(Seeded):
    """A scope that starts from ``seed`` and goes on where it left off."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.state: Snapshot | None = None

    def continue_from(self, state: Snapshot) -> None:
        with self:
            state.restore()

    def _install(self) -> None:
        if self.state is None:
            seed_globals(self.seed)
        else:
            torch.default_generator.set_state(self.state.torch)
            random.setstate(self.state.python)

    def _keep(self) -> None:
        self.state = Snapshot.take()
