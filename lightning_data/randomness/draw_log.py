"""Remembers what loading has drawn from datasets' generators in one process, as their own states do not show it."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning_data.objects.fingerprint import fingerprint
from lightning_data.order.keys import derive_seed
from lightning_data.randomness import generators


class DrawLog:
    """Both of its tables are by a generator's id, and keep that generator alive."""

    def __init__(self, kept: Iterable[tuple[Any, Any, Any]] = ()) -> None:
        self._drawn: dict[int, tuple[Any, Any]] = {}  # with the state that a batch last put back
        # With a digest of the user's state, and the state from which kept draws go on while that holds.
        self._kept = {id(entry[0]): entry for entry in kept}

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

    @property
    def has_kept_draws(self) -> bool:
        return bool(self._kept)

    def state_for_kept_draws(self, generator: Any, users_state: Any) -> Any:
        """Returns ``users_state`` itself, unless earlier kept draws have gone on from it, or a resume has set it."""
        _, start, state = self._kept.get(id(generator), (None, None, None))
        return state if start is not None and start == fingerprint(users_state) else users_state

    def restore(self, held: Mapping[str, Any], states: Mapping[str, Any]) -> None:
        """Restores generators from a checkpoint. A new dataset must still draw its split as the saved run did."""
        before = [(each, generators.get_state(each)) for each in held.values()]
        generators.restore_all(held, states)
        for generator, state in before:
            if (digest := generators.digest(generator)) != fingerprint(state):
                self._kept[id(generator)] = generator, digest, self.state_for_kept_draws(generator, state)

    def end_kept_draw(self, generator: Any, users_state: Any) -> None:
        self._kept[id(generator)] = generator, fingerprint(users_state), generators.get_state(generator)

    def __reduce__(self) -> Any:
        return DrawLog, (list(self._kept.values()),)
