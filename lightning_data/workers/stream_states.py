"""Takes a stream's own ``state_dict`` as its batches are read, since a checkpoint needs that of an earlier batch."""

import pickle
import weakref
from collections import deque
from typing import Any, NamedTuple

import cloudpickle

from lightning_data.objects.parts import Stateful, generators_in, multi_source_stage, stages_in
from lightning_data.randomness import generators
from lightning_data.randomness.global_rng import RngState

_CHEAP = 2**18  # bytes; a state of n times this size is taken after every n-th batch


class SavedState(NamedTuple):
    """Holds a stream's own state, and the random states under which it was being read."""

    state: Any
    random: RngState | None = None
    generators: dict[str, Any] = {}
    ended: bool = False  # the stream had given its last item, and may have rewound itself

    def dumps(self) -> bytes:
        return cloudpickle.dumps(self)

    @staticmethod
    def loads(data: bytes) -> "SavedState":
        return pickle.loads(data)


def without_counts(stream: object, state: Any) -> Any:
    """Returns a stream's state without what its stages have added. A user's wrapper may pass a stage's state on."""
    for stage in stages_in(stream):
        if stage._is_own_state(state):
            return stage._without_counts(state)
    return state


def with_counts_reset(stream: object, state: Any) -> Any:
    """Returns a stream's state with the counts that its stages have at the start of a pass."""
    for stage in stages_in(stream):
        if stage._is_own_state(state):
            return stage._with_counts_reset(state)
    return state


def forget_loads(stream: object) -> None:
    """Makes the stages in a stream begin a new pass with its next iteration, although they were given a state."""
    for stage in stages_in(stream):
        stage._forget_loaded_counts()
        if (dealt := stage._dealt_stream()) is not None:
            forget_loads(dealt)


def held_generators(stream: object) -> dict[str, Any]:
    """Returns the random generators in a stream by path, also those behind `shard`'s wrapper."""
    dealt = generators_in([stage._dealt_stream() for stage in stages_in(stream)])
    return generators_in(stream) | {f"dealt{path}": each for path, each in dealt.items()}


class DrawnSources:
    """Collects the source of each item that a stage in the dataset draws, for as long as this object lives."""

    def __init__(self, dataset: object) -> None:
        self._drawn: deque[int] = deque()
        if (stage := multi_source_stage(dataset)) is not None:
            stage._record_sources(weakref.ref(self._drawn))

    def take(self) -> list[int]:
        return [self._drawn.popleft() for _ in range(len(self._drawn))]


class StateKeeper:
    """Saves and loads a stream's state. It must be called where the stream runs, under its random state."""

    def __init__(self, holder: Stateful, dataset: object = None) -> None:
        self._holder, self._generators = holder, held_generators(dataset)
        self._wait = 0

    def after_batch(self, ended: bool = False) -> bytes | None:
        """Returns the state, or None if a large state is not yet due again."""
        if self._wait and not ended:
            self._wait -= 1
            return None
        held = generators.encode_all(self._generators)
        data = SavedState(self._holder.state_dict(), RngState.take(), held, ended).dumps()
        self._wait = len(data) // _CHEAP
        return data

    def load(self, data: bytes) -> bool:
        """Restores the stream and its random states, and returns whether it had ended."""
        saved = SavedState.loads(data)
        self._holder.load_state_dict(saved.state)
        generators.restore_all(self._generators, saved.generators)
        if saved.random is not None:
            saved.random.restore()
        return saved.ended
