"""Derives seeds from other seeds. Stored positions depend on these values, so they never change."""

import hashlib

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_FIRST, _SECOND = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def derive_seed(*parts: int | str) -> int:
    """Hashes the parts into 63 bits. A sum would make seed 1 in epoch 0 the same as seed 0 in epoch 1."""
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def nth(key: int, n: int) -> int:
    """Returns the ``n``-th 64-bit value of the SplitMix64 sequence at ``key``. It is cheap enough for every batch."""
    x = (key + (n + 1) * _GOLDEN) & _MASK
    x = ((x ^ (x >> 30)) * _FIRST) & _MASK
    x = ((x ^ (x >> 27)) * _SECOND) & _MASK
    return x ^ (x >> 31)


def nth_of_each(key: int, n: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Returns `nth` for each element of an array."""
    x = n * np.uint64(_GOLDEN)
    x += np.uint64((key + _GOLDEN) & _MASK)
    x ^= x >> np.uint64(30)
    x *= np.uint64(_FIRST)
    x ^= x >> np.uint64(27)
    x *= np.uint64(_SECOND)
    x ^= x >> np.uint64(31)
    return x
