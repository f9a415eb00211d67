"""The seeds of one call of ``fit``, ``validate``, ``test`` or ``predict``.

They follow the state of torch's generator at the call. That state is only read there, so that what ``setup`` draws is
as on stock Lightning, and it is moved on when the call ends.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from lightning_data.objects.overrides import override_method
from lightning_data.randomness.generators import next_seed

VERSION = 2


class RunSeeds(NamedTuple):
    shared: int = 0  # rank 0's
    own: int = 0
    version: int = VERSION  # of the way in which loaders' seeds are derived; a resumed run keeps its checkpoint's


class CallState:
    """torch's generator as it was when the user made the call, before any rank was launched."""

    def __init__(self) -> None:
        self.seed, self._state = next_seed(torch.default_generator), torch.get_rng_state().numpy().tobytes()

    def restore(self) -> None:
        torch.set_rng_state(torch.frombuffer(bytearray(self._state), dtype=torch.uint8))


def move_on() -> None:
    next_seed(torch.default_generator, move=True)


@contextmanager
def noting_seeds(note: Callable[[int], None]) -> Iterator[None]:
    """Tells of each seed that the block gives torch. Seeding with the same number again shows only in the call."""

    def seed(manual_seed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        generator = manual_seed(*args, **kwargs)
        note(torch.initial_seed())
        return generator

    with override_method(torch, "manual_seed", seed):
        yield
