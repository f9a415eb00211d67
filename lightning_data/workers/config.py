"""What a loader's iterators are told, and what they tell."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_data.options import TRAINER, Caller, DataOptions
from lightning_data.report.stats import LoaderStats
from lightning_data.workers.bad_samples.ledger import BadSampleLog
from lightning_data.workers.bad_samples.mending import Repair
from lightning_data.workers.processes.handover import Handover
from lightning_data.workers.transport.cuda import CudaFeed

EpochCall = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments of a call of `set_epoch`


@dataclass(frozen=True)
class WorkerConfig:
    """What holds for all passes over one loader."""

    name: str  # the loader and its rank, for messages
    options: DataOptions
    stats: LoaderStats
    keep_workers: bool = False
    endless: bool = False  # a new pass follows each one
    own_threads: bool = False  # the loader may fetch from threads of its own
    wrap_init: Callable[[Any], Any] | None = None
    static: bool = False  # workers that we keep would load what new ones do
    feed: CudaFeed | None = None
    ledger: BadSampleLog | None = None  # if samples may be bad
    caller: Caller = TRAINER
    handover: Handover = field(default_factory=Handover)


class WorkerState(NamedTuple):
    """Where one reader of a stream is."""

    saved: bytes | None = None  # see `stream_states`; None for the start of the pass
    behind: int = 0  # batches that it has read since


class StreamState(NamedTuple):
    workers: tuple[WorkerState, ...]
    turn: int = 0  # the worker whose batch comes next


class PassSettings(NamedTuple):
    """What a worker must know of a pass. One that outlives passes gets it with its first request of each."""

    seed: int = 0
    lasting_seed: int = 0  # of workers that outlive the pass
    epoch_seed: int = 0  # under which `set_epoch` runs
    epoch_calls: Sequence[EpochCall | None] = ()  # the latest for each listener
    epochs_told: int = 0  # how often the Trainer has called them
    generator_keys: Mapping[str, int] = {}  # by path, for those that are seeded for each batch
    keeps_states: bool = False  # a stream's state comes with its batches
    start: StreamState | None = None
    spares: Sequence[Any] = ()  # the first entries of the order, to take the place of bad samples


class FetchRequest(NamedTuple):
    indices: Any
    seed: int
    number: int  # in its pass
    settings: PassSettings | None = None
    following: Any = None  # the indices of the same worker's next batch, for threads to start on


class Delivery(NamedTuple):
    """A batch as it left our iterator, before a subclass's ``__iter__`` or a strategy's wrapper has had it."""

    batch: Any
    samples: int | None = None
    state: StreamState | None = None
    sources: Sequence[int] = ()  # of the items that a mix gave for it


@dataclass(eq=False)
class PassResults:
    """What the iterator that serves a pass reports to the pass's reader, beside the batches."""

    deliveries: deque[Delivery] | None = None  # those that the reader has yet to look at; None if it wants none
    dropped: int = 0  # samples of a stream that ``drop_last`` has cut off
    repairs: dict[int, Repair] = field(default_factory=dict)  # by their number, of batches that had bad samples
    error: Exception | None = None  # some wrappers swallow it

    def add(self, delivery: Delivery) -> None:
        if self.deliveries is not None:
            self.deliveries.append(delivery)

    def stop_keeping_deliveries(self) -> None:
        self.deliveries = None


@dataclass(frozen=True, eq=False)
class LoaderPass:
    """One pass over a loader, as its reader asks for it.

    Code of the user's may lie between the reader and the iterator that serves the pass, so this is all that they share.
    """

    settings: PassSettings = field(default_factory=PassSettings)
    listeners: Sequence[Any] = ()  # the parts of the dataset that have `set_epoch`
    requests: Callable[[bool], Iterator[FetchRequest]] | None = None  # the flag allows arrays of indices
    most: int | None = None  # batches that the reader will take
    guess_next: "Callable[[], LoaderPass] | None" = None  # if the order can be known ahead
    results: PassResults = field(default_factory=PassResults)
