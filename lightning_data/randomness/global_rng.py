"""Runs data code under random states of its own, and leaves the model's as they were.

All of this runs for every batch. It avoids ``torch.manual_seed``, which also reseeds CUDA. NumPy's ``get_state`` costs
more than everything here together, so its generator is swapped whole, and read through its ``ctypes`` interface.
"""

import ctypes
import os
import random
import threading
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from typing_extensions import Self

from lightning_data.objects.text import from_text, tensor_from_text, to_text

# The global generators belong to the process, and ranks can be its threads.
rng_lock = threading.RLock()
_open: list["SeededRng"] = []  # the open scopes in the order of entry; threads can leave them in another
_expected: list["RngState"] = []
if hasattr(os, "register_at_fork"):  # a worker may be forked while another thread fetches. `logging` does the same.
    os.register_at_fork(after_in_child=rng_lock._at_fork_reinit)  # type: ignore[attr-defined]
    os.register_at_fork(after_in_child=_expected.clear)

_get_bits: Any = np.random.get_bit_generator  # type: ignore[attr-defined]
_set_bits: Any = np.random.set_bit_generator  # type: ignore[attr-defined]
_TWISTER_BYTES = 625 * 4  # 624 words and a position


def seed_globals(seed: int) -> None:
    """Seeds the global generators. torch and NumPy get different halves of the 64 bits, or they would draw alike."""
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)
    np.random.seed(seed >> 32)
    random.seed(seed)


class RngState(NamedTuple):
    """The state of the three global generators."""

    torch: torch.Tensor
    numpy: Any
    python: tuple[Any, ...]

    @classmethod
    def take(cls) -> Self:
        bits = _get_bits()
        if rng_lock.acquire(blocking=False):  # otherwise a fetching thread is using the generators
            _set_bits(bits := _get_bits())  # forgets the spare normal draw, which the bits do not hold
            rng_lock.release()
        twister = type(bits) is np.random.MT19937
        numpy = _twister(bits).raw if twister else bits.state
        return cls(torch.default_generator.get_state(), numpy, random.getstate())

    def restore(self) -> None:
        with rng_lock:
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


@lru_cache(maxsize=16)  # the cache also keeps `bits` alive
def _twister(bits: np.random.MT19937) -> "ctypes.Array[ctypes.c_char]":
    return (ctypes.c_char * _TWISTER_BYTES).from_address(bits.ctypes.state_address)


def plain(state: Any) -> Any:
    """Returns a NumPy generator's state with lists in place of its arrays."""
    if isinstance(state, dict):
        return {key: plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def expect_no_draws(state: RngState | None) -> None:
    """Promises that the global generators stay in ``state`` until a call with None, so scopes need not read them."""
    _expected[:] = [] if state is None else [state]


def _current() -> tuple[Any, ...]:
    if _expected and not _open:
        return _expected[0].torch, _get_bits(), _expected[0].python
    return torch.default_generator.get_state(), _get_bits(), random.getstate()


def _put_back(states: tuple[Any, ...]) -> None:
    torch.default_generator.set_state(states[0])
    _set_bits(states[1])
    random.setstate(states[2])


class SeededRng:
    """A scope in which the global generators start from ``seed``, each time that it is entered."""

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed
        self._bits = np.random.MT19937(0)  # the default kind, so that a dataset's `np.random.seed(i)` means the same

    def __enter__(self) -> None:
        with rng_lock:
            self._outer = _current()
            _open.append(self)
            _set_bits(self._bits)
            self._install()

    def __exit__(self, *_: object) -> None:
        with rng_lock:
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


class BatchRng(SeededRng):
    """The scope of a batch that a rank loads itself. It also covers the current GPU's generator, once CUDA is in use.

    That generator's state is a seed and an offset on the host, so this does not wait for the GPU.
    """

    _gpu: tuple[torch.Generator, torch.Tensor] | None = None

    def __enter__(self) -> None:
        # Beside another thread, the model may be drawing, and must not be put back.
        if torch.cuda.is_initialized() and threading.current_thread() is threading.main_thread():
            generator = torch.cuda.default_generators[torch.cuda.current_device()]
            self._gpu = generator, generator.get_state()
            generator.manual_seed(self.seed)
        super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        if self._gpu is not None:
            (generator, state), self._gpu = self._gpu, None
            generator.set_state(state)


class IsolatedRng(SeededRng):
    """A scope in which the global generators start from ``seed`` once, and then go on where they left off."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.state: RngState | None = None

    def continue_from(self, state: RngState) -> None:
        with self:
            state.restore()

    def _install(self) -> None:
        if self.state is None:
            seed_globals(self.seed)
        else:
            torch.default_generator.set_state(self.state.torch)
            random.setstate(self.state.python)

    def _keep(self) -> None:
        self.state = RngState.take()
