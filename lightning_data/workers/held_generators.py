"""Seeds the generators that an indexable dataset and its collate function hold, for one batch at a time.

Between batches they have the user's states. What a dataset draws once and keeps, such as a split, comes from those.
"""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Integral
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import ConcatDataset

from lightning_data.objects.parts import GLOBAL_GENERATORS, generators_in
from lightning_data.objects.snapshot import Snapshot
from lightning_data.order.keys import nth
from lightning_data.randomness import generators
from lightning_data.randomness.draw_log import DrawLog
from lightning_data.workers.gather import is_torch_subset

# A part's loads are watched until each of its generators has moved, but for at most this many objects in all.
_WATCHED = 512
# Before a part's first load in a pass, its lists and arrays are copied, up to this many members, to undo a shuffle.
_COPIED = 2**21


def part_at(dataset: Any, index: Any) -> Any:
    """Returns the dataset to which torch's ``Subset`` and ``ConcatDataset`` pass an index on."""
    with suppress(IndexError):  # the load will raise it
        while isinstance(index, Integral) or (torch.is_tensor(index) and not index.ndim):
            if is_torch_subset(dataset):
                dataset, index = dataset.dataset, dataset.indices[index]
            elif getattr(type(dataset), "__getitem__", None) is ConcatDataset.__getitem__:
                ends = dataset.cumulative_sizes
                index = int(index) + ends[-1] if index < 0 else int(index)
                place = bisect_right(ends, index)
                dataset, index = dataset.datasets[place], index - ends[place - 1] if place else index
            else:
                break
    return dataset


class _Part:
    """A dataset or collate function, with the generators that it can reach and the objects that it is made of."""

    def __init__(self, root: Any, keys: Mapping[int, Any], threaded: bool) -> None:
        self.root, self.lock = root, threading.Lock()
        self.objects: list[Any] = []
        self.generators = [each for each in generators_in(root, skip=self._note).values() if id(each) in keys]
        self.unmoved = set(map(id, self.generators))
        self.loads_to_watch = 1 if threaded else max(_WATCHED // max(len(self.generators) + len(self.objects), 1), 1)
        self.room = _COPIED
        self.seeded_in = -1  # the count of batches when its generators were last seeded

    def _note(self, value: object) -> bool:
        if not isinstance(value, type | ModuleType):
            self.objects.append(value)
        return False

    @property
    def watched(self) -> bool:
        return bool(self.unmoved) and self.loads_to_watch > 0


class _LoadStart:
    """How a part's attributes and the generators were before a load."""

    def __init__(self, part: _Part, with_globals: bool) -> None:
        self.attributes, self._root = Snapshot(part.objects, part.room), part.root
        self.moved: set[int] = set()  # the ids of the part's generators from which that load has drawn
        self._held = [(each, generators.encode(each)) for each in part.generators]
        # `RngState` would forget NumPy's spare normal draw, which the batch's next sample takes.
        self._globals = [(each, generators.get_state(each)) for each in GLOBAL_GENERATORS if with_globals]

    def has_kept_a_draw(self) -> bool:
        self.moved = {id(each) for each, state in self._held if generators.encode(each) != state}
        if not self.moved:
            return False
        has_kept = self.attributes.has_new_attribute() or self.attributes.has_new_order(self._root)
        return has_kept and self.attributes.can_undo()

    def rewind_generators(self) -> None:
        for generator, state in (*self._held, *self._globals):
            generators.set_state(generator, state)


def _is_diverted(generator: Any, log: DrawLog) -> bool:
    """Returns whether what is drawn from the generator and kept must come from another state than its own."""
    return log.state_for_kept_draws(generator, own := generators.get_state(generator)) is not own


class HeldGenerators:
    """Serves one pass. A generator is seeded when a batch first reads a part that holds it.

    One without a key is not seeded. It is only watched, if evaluation shares it with training and may draw a split.
    """

    def __init__(self, dataset: Any, collate_fn: Any, keys: Mapping[str, int], log: DrawLog, threaded: bool) -> None:
        found = generators_in((dataset, collate_fn))
        self._keys: dict[int, tuple[Any, int | None]] = {
            id(each): (each, keys.get(path)) for path, each in found.items() if path in keys or _is_diverted(each, log)
        }
        self._dataset, self._collate_fn, self._log, self._threaded = dataset, collate_fn, log, threaded
        self._parts: dict[int, _Part] = {}
        self._number = self._batches = 0
        self._users_states: dict[int, Any] = {}  # of the generators that are seeded now
        self._seeded_states: dict[int, Any] = {}  # of those among them from which no batch has drawn yet
        self._lock = threading.RLock()

    @contextmanager
    def batch(self, number: int, runs_on: bool = False) -> Iterator[None]:
        """Puts the generators back after the block, unless loading ``runs_on`` on threads."""
        self._number = number
        self._seeded_part(self._collate_fn)
        try:
            yield
        finally:
            if not runs_on:
                self.put_back()

    def put_back(self) -> None:
        with self._lock:
            for key, state in self._users_states.items():
                generator = self._keys[key][0]
                if key not in self._seeded_states or generators.encode(generator) != self._seeded_states[key]:
                    self._log.note_draw(generator, state)
                generators.set_state(generator, state)
                generators.seeded_now.pop(key, None)
            self._users_states, self._seeded_states, self._batches = {}, {}, self._batches + 1

    def load(self, load: Callable[[Any], Any], index: Any) -> Any:
        """Returns ``load(index)``, where ``index`` is one of the dataset's, or a list of them."""
        if not self._keys:
            return load(index)
        part = self._seeded_part(part_at(self._dataset, index))
        if part.watched:
            with part.lock:
                if part.watched:
                    return self._load_watched(part, lambda: load(index))
        return load(index)

    def _seeded_part(self, root: Any) -> _Part:
        with self._lock:
            if (part := self._parts.get(id(root))) is None:
                part = self._parts[id(root)] = _Part(root, self._keys, self._threaded)
            if part.seeded_in != self._batches:
                part.seeded_in = self._batches
                for generator in part.generators:
                    self._seed(generator)
            return part

    def _seed(self, generator: Any) -> None:
        if (key := id(generator)) not in self._users_states and (seed := self._keys[key][1]) is not None:
            self._users_states[key] = generators.get_state(generator)
            generators.seeded_now[key] = generator, self._users_states[key]
            generators.reseed(generator, nth(seed, self._number) >> 1)
            if not self._log.has_drawn(generator):
                self._seeded_states[key] = generators.encode(generator)

    def _load_watched(self, part: _Part, load: Callable[[], Any]) -> Any:
        """Loads a sample. If that both draws and keeps something, it loads it again as on stock."""
        start = _LoadStart(part, with_globals=not self._threaded)
        try:
            try:
                sample = load()
            except Exception:  # a bad sample may have drawn the split before it failed
                if not start.has_kept_a_draw():
                    raise
            else:
                if not start.has_kept_a_draw():
                    return sample
                del sample  # it may keep a file or a database open
            return self._load_again(part, load, start)
        finally:  # only now, as other threads must wait until here
            part.unmoved -= start.moved
            part.loads_to_watch -= 1
            part.room = 0

    def _load_again(self, part: _Part, load: Callable[[], Any], start: _LoadStart) -> Any:
        """Lets the part draw what it keeps from the user's states, and then loads the sample on the batch's."""
        start.attributes.undo(start.attributes.changes())
        start.attributes.undo_shuffles()
        start.rewind_generators()
        self._on_users_states(part, load)
        kept = Snapshot(part.objects)
        start.rewind_generators()
        sample = load()
        if not (counters := kept.changes().keys()):
            return sample
        # What each load changes, such as a position, has now moved twice.
        start.attributes.undo(counters)
        start.rewind_generators()
        first = load()
        drawn_anew = kept.changes().keys() - counters  # if the counter is what tells it to draw
        kept.undo(drawn_anew)
        return sample if drawn_anew else first

    def _on_users_states(self, part: _Part, load: Callable[[], Any]) -> None:
        users = [(each, self._users_states.get(id(each), generators.get_state(each))) for each in part.generators]
        for generator, state in users:
            generators.set_state(generator, self._log.state_for_kept_draws(generator, state))
        with suppress(Exception):  # the next load raises it, if the sample is bad
            load()
        for generator, state in users:
            self._log.end_kept_draw(generator, state)
