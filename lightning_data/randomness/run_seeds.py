"""Derives the seeds of one call of ``fit``, ``validate``, ``test`` or ``predict``.

They follow the state of torch's generator at the call. That state is only read there, so that what ``setup`` draws is
as on stock Lightning, and it is moved on when the call ends.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from lightning_data.objects.overrides import override_method
from lightning_data.randomness.generators import digest, next_seed

VERSION = 2


class RunSeeds(NamedTuple):
    shared: int = 0  # rank 0's
    own: int = 0
    version: int = VERSION  # of the way in which loaders' seeds are derived; a resumed run keeps its checkpoint's


class CallState:
    """The state of torch's generator when the user called the Trainer, before any rank was launched."""

    def __init__(self) -> None:
        self.seed, self._state = next_seed(torch.default_generator), torch.get_rng_state().numpy().tobytes()

    def restore(self) -> None:
        torch.set_rng_state(torch.frombuffer(bytearray(self._state), dtype=torch.uint8))


def move_on() -> None:
    """Advances torch's generator, so that the next call gets other seeds."""
    next_seed(torch.default_generator, move=True)


class UsersSeed:
    """Tracks the number with which the user last seeded torch, unless they have since restored an earlier state."""

    def __init__(self) -> None:
        self._initial = torch.initial_seed()
        self.number: int | None = None
        self._saved: dict[int, int | None] = {}  # by the digest of a state that `fork_rng` or the like may put back

    def latest(self) -> int | None:
        if torch.initial_seed() != self._initial:
            self._initial = self.number = torch.initial_seed()
        return self.number

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Observes torch's seeding functions in the block, as only the call shows that a seed was given again."""
        with ExitStack() as stack:
            for module in (torch, torch.random):
                stack.enter_context(override_method(module, "manual_seed", self._seed))
                stack.enter_context(override_method(module, "get_rng_state", self._save))
                stack.enter_context(override_method(module, "set_rng_state", self._put_back))
            yield

    def _seed(self, manual_seed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        generator = manual_seed(*args, **kwargs)
        self._initial = self.number = torch.initial_seed()
        return generator

    def _save(self, get_state: Callable[[], torch.Tensor]) -> torch.Tensor:
        self._saved[digest(torch.default_generator)] = self.latest()
        return get_state()

    def _put_back(self, set_state: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        set_state(*args, **kwargs)
        if (state := digest(torch.default_generator)) in self._saved:
            self._initial, self.number = torch.initial_seed(), self._saved[state]
