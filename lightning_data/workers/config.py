"""What a loader's iterators are told about the loader and each pass, and what they report back."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_data.options import TRAINER, Caller, DataOptions
from lightning_data.randomness.draw_log import DrawLog
from lightning_data.report.stats import LoaderStats
from lightning_data.workers.auto.tuner import Tuner
from lightning_data.workers.bad_samples.log import BadSampleLog
from lightning_data.workers.bad_samples.replacing import Refill, Repair
from lightning_data.workers.mix_passes import MixCounts, MixPlan
from lightning_data.workers.processes.stopped_pools import StoppedPools
from lightning_data.workers.transport.cuda import CudaFeed

EpochCall = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments of a call of `set_epoch`


class Tuning(NamedTuple):
    """What ``auto_workers`` knows of one loader."""

    tuner: Tuner
    local_ranks: int
    order_is_computed: bool = False  # so no sampler runs, and it does not matter how far the order is read


@dataclass(frozen=True)
class WorkerConfig:
    """The settings that hold for all passes over one loader."""

    name: str  # the loader and its rank, for messages
    options: DataOptions
    stats: LoaderStats
    reuses_one_iterator: bool = False  # a subclass reads all its epochs from one iterator
    endless: bool = False  # its sampler repeats, so a new pass follows each one
    own_threads: bool = False  # the loader may fetch from threads of its own
    wrap_init: Callable[[Any], Any] | None = None  # wraps the `worker_init_fn` of a stream under `shard`
    static: bool = False  # workers that we keep would load what new ones do
    feed: CudaFeed | None = None
    bad_samples: BadSampleLog | None = None  # None unless `max_bad_samples` covers the loader
    tuning: Tuning | None = None  # None unless `auto_workers` covers the loader
    caller: Caller = TRAINER
    draws: DrawLog = field(default_factory=DrawLog)
    stopped_pools: StoppedPools = field(default_factory=StoppedPools)

    @property
    def spares(self) -> int:
        """How many of an order's first entries each pass needs, to take the place of bad samples."""
        return 0 if self.bad_samples is None else self.bad_samples.spares

    @property
    def leaves_out_bad_samples(self) -> bool:
        return self.bad_samples is not None and self.bad_samples.refill is Refill.NEVER

    @property
    def bad_samples_advice(self) -> str:
        """The sentence that names ``max_bad_samples`` in an error, or nothing if that option is in use."""
        if self.bad_samples is not None:
            return ""
        return f"To go on past samples that cannot be read, pass {self.caller.passing('max_bad_samples=...')}."


class WorkerState(NamedTuple):
    """The position of one worker in its stream."""

    saved: bytes | None = None  # see `stream_states`; None for the start of the pass
    behind: int = 0  # batches that it has read since


class StreamState(NamedTuple):
    workers: tuple[WorkerState, ...]
    turn: int = 0  # the worker whose batch comes next


StageState = Mapping[str, bytes]  # in parts, each of which is sent again only when it changes
ReaderState = Mapping[str, StageState]  # by stage


class ReaderStates(NamedTuple):
    """Says where each of a rank's workers is in a `FileStream` and in the stages around it."""

    workers: tuple[ReaderState, ...]
    turn: int = 0  # the worker whose batch comes next


class PassSettings(NamedTuple):
    """What a worker must know of a pass. It gets them with its first request of that pass."""

    seed: int = 0
    lasting_seed: int = 0  # the seed of persistent workers
    epoch_seed: int = 0  # the seed under which `set_epoch` runs
    epoch_calls: Sequence[EpochCall | None] = ()  # the latest for each listener
    epoch_call_count: int = 0  # how often the Trainer has called them
    generator_keys: Mapping[str, int] = {}  # by path, for the generators that are seeded for each batch
    keeps_states: bool = False  # a stream's state comes with its batches
    start: StreamState | None = None
    mixes: Sequence[MixPlan] = ()  # for each mix in a stream
    spares: Sequence[Any] = ()  # the first entries of the order, to take the place of bad samples
    readers: ReaderStates | None = None  # from which a loader of files goes on


class FetchRequest(NamedTuple):
    indices: Any
    seed: int
    number: int  # of the batch in its pass
    settings: PassSettings | None = None  # only on the first request of a pass
    following: Any = None  # the indices of the same worker's next batch, for threads to start on


class Delivery(NamedTuple):
    """A batch as it left our iterator, before a subclass's ``__iter__`` or a strategy's wrapper has had it."""

    batch: Any
    samples: int | None = None
    state: StreamState | None = None
    sources: Sequence[int] = ()  # for each item, the stream of a mix that it came from
    mixes: Sequence[MixCounts | None] = ()  # for each worker, once it has answered; empty if that is not known
    readers: ReaderStates | None = None  # after it, in a loader of files


@dataclass(eq=False)
class PassResults:
    """What the iterator that serves a pass reports to the pass's reader, beside the batches."""

    deliveries: deque[Delivery] | None = None  # those that the reader has yet to look at; None if it wants none
    dropped: int = 0  # samples of a stream that ``drop_last`` has cut off
    repairs: dict[int, Repair] = field(default_factory=dict)  # by their number, of batches that had bad samples
    first_items: dict[str, int] = field(default_factory=dict)  # by name, digests for the files that readers share
    error: Exception | None = None  # what the iterator raised, since some wrappers swallow it
    for_step: bool = False  # the batches go to a step of the loop's, and not to code that iterates by itself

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
    guess_next: "Callable[[], LoaderPass] | None" = None  # makes the next pass, if that is known ahead
    results: PassResults = field(default_factory=PassResults)
