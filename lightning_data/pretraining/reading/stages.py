"""Takes a dataset apart into its stages. Each can start, read and redeal its own part of a reader's state."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_data.loaders.streams.mixing import MixedStream
from lightning_data.order.keys import derive_seed
from lightning_data.order.turns import Shares, take_turns
from lightning_data.pretraining.files.events import ReaderEvents
from lightning_data.pretraining.files.file_stream import FileStream
from lightning_data.pretraining.files.plan import Plan
from lightning_data.pretraining.files.reader import FileReader, first_state, position_in
from lightning_data.pretraining.files.redealing import redeal
from lightning_data.pretraining.files.source import FileSource
from lightning_data.pretraining.packed_stream import PackedStream, RowSettings
from lightning_data.pretraining.packer import packer_state, waiting_in
from lightning_data.workers.config import ReaderState, StageState

_OVER: Any = object()

Names = tuple[str | int, ...]  # of the source that a stage is in, in each mix above it


class Readers(NamedTuple):
    """Numbers a rank's readers among all. Ranks come first, so that few files are spread over all of them."""

    own: Sequence[int]  # for each worker
    total: int

    @classmethod
    def of(cls, rank: int, replicas: int, workers: int) -> "Readers":
        count = replicas * max(workers, 1)
        return cls(range(rank, count, replicas), count)


@dataclass
class Reading:
    """What the stages of one reader share while they run."""

    start: ReaderState
    events: Callable[[Names], ReaderEvents]  # for a stage
    states: dict[str, Callable[[], StageState]] = field(default_factory=dict)  # by key; each stage adds its own
    drawn: list[int] = field(default_factory=list)  # the source of each item of the mix that the report lists
    counted: "Stage | None" = None  # that mix


@dataclass(frozen=True, eq=False)
class Stage(ABC):
    names: Names

    @property
    def path(self) -> str:
        return "".join(f"[{name!r}]" for name in self.names)

    @property
    @abstractmethod
    def key(self) -> str:
        """The name under which a reader's state holds this stage's."""

    @property
    @abstractmethod
    def is_endless(self) -> bool: ...

    def all_stages(self) -> Iterator["Stage"]:
        """Yields this stage and those below it."""
        yield self

    @abstractmethod
    def first_states(self, seed: int, readers: Readers) -> list[StageState]: ...

    @abstractmethod
    def redealt(self, states: Sequence[StageState], readers: Readers) -> list[StageState]:
        """Returns the states of this rank's readers, given those of all readers of another shape."""

    @abstractmethod
    def open(self, reading: Reading) -> Generator[Any, None, None]: ...


@dataclass(frozen=True, eq=False)
class FilesStage(Stage):
    source: FileSource

    @property
    def key(self) -> str:
        return f"FileStream{self.path}"

    @property
    def is_endless(self) -> bool:
        return self.source.repeat

    def first_states(self, seed: int, readers: Readers) -> list[StageState]:
        return [first_state(Plan(derive_seed(seed, self.path), reader, readers.total)) for reader in readers.own]

    def redealt(self, states: Sequence[StageState], readers: Readers) -> list[StageState]:
        plans = redeal(list(map(position_in, states)), len(self.source.files), readers.own, readers.total)
        return list(map(first_state, plans))

    def open(self, reading: Reading) -> Generator[Any, None, None]:
        reader = FileReader(self.source, reading.start[self.key], reading.events(self.names))
        reading.states[self.key] = reader.state
        return reader.items()


@dataclass(frozen=True, eq=False)
class PackStage(Stage):
    settings: RowSettings
    inner: Stage

    @property
    def key(self) -> str:
        return f"pack{self.path}"

    @property
    def is_endless(self) -> bool:
        return self.inner.is_endless

    def all_stages(self) -> Iterator[Stage]:
        yield self
        yield from self.inner.all_stages()

    def first_states(self, seed: int, readers: Readers) -> list[StageState]:
        return [packer_state() for _ in readers.own]

    def redealt(self, states: Sequence[StageState], readers: Readers) -> list[StageState]:
        waiting = [document for state in states for document in waiting_in(state)]
        return [packer_state(waiting[reader :: readers.total]) for reader in readers.own]

    def open(self, reading: Reading) -> Generator[Any, None, None]:
        packer = self.settings.packer(reading.start[self.key], reading.events(self.names).warn)
        reading.states[self.key] = packer.state
        return packer.rows(self.inner.open(reading))


@dataclass(frozen=True, eq=False)
class MixStage(Stage):
    shares: Shares
    sizes: Mapping[Any, int | None]  # by the sources' names
    inner: Sequence[Stage]

    @property
    def key(self) -> str:
        return f"mix{self.path}"

    @property
    def is_endless(self) -> bool:
        return all(stage.is_endless for stage, share in zip(self.inner, self.shares, strict=True) if share)

    def all_stages(self) -> Iterator[Stage]:
        yield self
        for stage in self.inner:
            yield from stage.all_stages()

    def _state(self, taken: Sequence[int]) -> StageState:
        return {"turns": json.dumps([self.shares, taken]).encode()}

    def first_states(self, seed: int, readers: Readers) -> list[StageState]:
        return [self._state([0] * len(self.shares)) for _ in readers.own]

    def redealt(self, states: Sequence[StageState], readers: Readers) -> list[StageState]:
        return self.first_states(0, readers)

    def open(self, reading: Reading) -> Generator[Any, None, None]:
        shares, taken = json.loads(reading.start[self.key]["turns"])
        taken = taken if tuple(shares) == self.shares else [0] * len(self.shares)  # new shares owe nothing to the past
        reading.states[self.key] = lambda: self._state(taken)
        sources = {at: stage.open(reading) for at, stage in enumerate(self.inner) if self.shares[at]}
        return self._items(sources, taken, reading.drawn if reading.counted is self else None)

    def _items(
        self, sources: Mapping[int, Iterator[Any]], taken: list[int], drawn: list[int] | None
    ) -> Generator[Any, None, None]:
        used = list(sources)
        for turn, _ in take_turns(tuple(self.shares[at] for at in used), [taken[at] for at in used]):
            if (item := next(sources[used[turn]], _OVER)) is _OVER:
                return
            taken[used[turn]] += 1
            if drawn is not None:
                drawn.append(used[turn])
            yield item


def stages_of(stream: Any, names: Names = ()) -> Stage | None:
    """Returns the outermost stage of a dataset, or None if anything else has a part in it."""
    if isinstance(stream, FileStream):
        is_plain = all(getattr(type(stream), name) is getattr(FileStream, name) for name in ("__iter__", "set_epoch"))
        return FilesStage(names, stream._source) if is_plain else None
    if isinstance(stream, PackedStream):
        inner = stages_of(stream.documents, names)
        return None if inner is None or isinstance(inner, PackStage) else PackStage(names, stream.settings, inner)
    if not isinstance(stream, MixedStream):
        return None
    sources = enumerate(zip(stream.sizes, stream.streams, strict=True))
    found = [stages_of(each, (*names, str(name) if isinstance(name, str) else at)) for at, (name, each) in sources]
    return None if None in found else MixStage(names, stream.shares, stream.sizes, list(filter(None, found)))


def file_stages(root: Stage) -> list[FilesStage]:
    return [stage for stage in root.all_stages() if isinstance(stage, FilesStage)]


def counted_mix(root: Stage) -> MixStage | None:
    """Returns the outermost mix, whose sources the report lists."""
    return next((stage for stage in root.all_stages() if isinstance(stage, MixStage)), None)


def transforms_in(root: Stage) -> list[Any]:
    return [stage.source.transform for stage in file_stages(root)]
