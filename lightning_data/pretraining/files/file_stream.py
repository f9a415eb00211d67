"""`FileStream`: a stream over files that splits and shuffles itself, and resumes on any number of ranks.

A plain DataLoader over it is read by `reading/`, which never iterates the stream. What follows serves all other code.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from numbers import Integral
from os import PathLike
from reprlib import repr as brief
from typing import Any, TypeVar

from torch.utils.data import IterableDataset

from lightning_data.loaders.streams.sharding import shard
from lightning_data.objects.parts import generators_in
from lightning_data.objects.stream_stage import StreamStage
from lightning_data.objects.text import from_text, to_text
from lightning_data.order.keys import derive_seed
from lightning_data.pretraining.files.events import ReaderEvents
from lightning_data.pretraining.files.plan import Plan
from lightning_data.pretraining.files.reader import FileReader, first_state
from lightning_data.pretraining.files.source import FileList, FileSource
from lightning_data.randomness import generators
from lightning_data.randomness.global_rng import seed_globals

T = TypeVar("T")


class FileStream(IterableDataset[T], StreamStage):
    """A stream of the items of some files, which splits itself over ranks and workers.

    No item comes twice in a pass. A resume reads only the files that were open, and may have other numbers of ranks and
    workers and another batch size, also under `mix` and `pack`.

    Args:
        files: Names, numbers or tuples such as ``(path, row_group)``, in the same order on every rank.
        read: Takes one of ``files`` and yields its items, the same ones each time.
        transform: Runs once on each item, after splitting and shuffling. What it draws is seeded.
        shuffle: Orders the files anew in each pass, and mixes the items of several.
        buffer_size: How many items each worker holds to mix them.
        repeat: Begins another pass after each, without end.

    Example:
        >>> def read(path):
        ...     with open(path) as file:
        ...         yield from map(json.loads, file)
        >>> stream = FileStream(sorted(glob("data/*.jsonl")), read, transform=tokenize, shuffle=True)
        >>> loader = DataLoader(pack(stream, 2048), batch_size=8, num_workers=4)
    """

    _source: FileSource

    def __init__(
        self,
        files: Iterable[Any],
        read: Callable[[Any], Iterable[Any]],
        *,
        transform: Callable[[Any], T] | None = None,
        shuffle: bool = False,
        buffer_size: int = 10_000,
        repeat: bool = False,
    ) -> None:
        for name, function in (("read", read), ("transform", print if transform is None else transform)):
            if not callable(function):
                raise TypeError(f"`FileStream` takes a function of one argument as `{name}`, not {brief(function)}.")
        if not isinstance(buffer_size, Integral) or buffer_size < 1:
            raise ValueError(f"`FileStream(buffer_size={buffer_size!r})` must be a positive integer.")
        self._source = FileSource(_listed(files), read, transform, bool(shuffle), int(buffer_size), bool(repeat))
        self._parts: Any = shard(_Part(self._source))

    def __iter__(self) -> Iterator[T]:
        return iter(self._parts)

    def set_epoch(self, epoch: int) -> None:
        self._parts.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._parts.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._parts.load_state_dict(state)

    def _source_streams(self) -> Sequence[Any]:
        return [self._parts]

    def _split_with(self, shard: Callable[[Any], Any]) -> "FileStream[T]":
        return self


def _listed(files: Any) -> FileList:
    if isinstance(files, str | bytes | PathLike | Set | Mapping) or not isinstance(files, Iterable):
        raise TypeError(
            f"`FileStream` takes a list of files, not {brief(files)}. Write `[path]` for one file, `sorted(glob(...))`"
            " for a pattern or a folder, and `sorted(files)` for a set."
        )
    if not len(listed := FileList(files if isinstance(files, range) else list(files))):
        raise ValueError("`FileStream` got no files. Check the path or pattern from which they come.")
    return listed


class _Part(IterableDataset[Any]):
    """One reader's part of the files. `shard` makes it, and reads it under a seed that is common to all readers."""

    _reader: FileReader | None = None
    _loaded: dict[str, bytes] | None = None

    def __init__(self, source: FileSource, place: tuple[int, int] = (0, 1)) -> None:
        self._source, self._place = source, place

    def shard(self, num_shards: int, index: int) -> "_Part":
        return _Part(self._source, (index, num_shards))

    def __iter__(self) -> Iterator[Any]:
        state, self._loaded = self._loaded, None
        if state is None:
            plan = Plan(random.getrandbits(63), *self._place)
            state = first_state(plan)
            if plan.readers > 1:  # or all would augment alike
                seed_globals(derive_seed(plan.seed, plan.reader))
                for held in generators_in(self._source.transform).values():
                    generators.reseed(held, derive_seed(generators.digest(held), plan.reader))
        self._reader = FileReader(self._source, state, ReaderEvents())
        return self._reader.items()

    def state_dict(self) -> dict[str, Any]:
        state = self._loaded or (self._reader and self._reader.state()) or {}
        return {"files": self._source.files.digest, "reader": {key: to_text(value) for key, value in state.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["reader"] and state["files"] != self._source.files.digest:
            raise RuntimeError("A `FileStream` got the state of one with another list of files. Give it the same list.")
        self._loaded = {key: from_text(value) for key, value in state["reader"].items()} or None
