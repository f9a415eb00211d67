"""Remembers what loading has drawn from datasets' generators in one process, as their own states do not show it."""

from typing import Any

from lightning_data.objects.fingerprint import fingerprint
from lightning_data.order.keys import derive_seed
from lightning_data.randomness import generators


class DrawLog:
    """Both of its tables are by a generator's id, and keep that generator alive."""

    def __init__(self) -> None:
        self._drawn: dict[int, tuple[Any, Any]] = {}  # with the state that a batch last put back
        self._kept: dict[int, tuple[Any, Any, Any]] = {}  # with the user's state, and where kept draws from it ended

    def has_drawn(self, generator: Any) -> bool:
        return id(generator) in self._drawn

    def note_draw(self, generator: Any, users_state: Any) -> None:
        self._drawn[id(generator)] = generator, users_state

    def move_on(self) -> None:
        """Moves each generator that batches have drawn from, unless the user's code has moved or seeded it since."""
        for generator, state in self._drawn.values():
            if (digest := generators.digest(generator)) == fingerprint(state):
                generators.reseed(generator, derive_seed(digest, "next fit"))
        self._drawn.clear()

    def start_kept_draw(self, generator: Any, users_state: Any) -> None:
        """Sets a generator to the user's state, or to where earlier draws that a dataset keeps have taken that."""
        _, start, end = self._kept.get(id(generator), (None, None, None))
        generators.set_state(generator, end if start == fingerprint(users_state) else users_state)

    def end_kept_draw(self, generator: Any, users_state: Any) -> None:
        self._kept[id(generator)] = generator, fingerprint(users_state), generators.get_state(generator)

    def __reduce__(self) -> Any:
        return DrawLog, ()
