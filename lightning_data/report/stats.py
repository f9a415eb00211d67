"""One rank's counters for one loader. Iterators write them, the report reads them, and nothing is decided by them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from lightning_data.report.caches import CacheFigures

COMPUTES = 0.75  # the share of loading from which samples count as computing
SLOW_BATCH = 0.001  # seconds; a worker cannot deliver much faster


class Split(Enum):
    """How a loader is divided among ranks. Each value holds the report's stable ``split`` and its ``reason``."""

    ALONE = "none", "one device"
    SAMPLES = "samples", "by samples"
    BATCHES = "batches", "by batches"
    MEMBERS = "members", "each member by itself"
    SHARD = "shard", "by shard()"
    FILES = "files", "by files"
    OWN = "own", "splits itself"
    DISAGREES = "none", "whole: its sampler differs by rank"
    OFF = "none", "whole: splitting is off"
    SAME = "none", "whole: same data on all ranks"
    UNKNOWN = "none", "whole: data differs by rank"
    UNCHECKED = "none", "whole: data not compared"


class Limit(Enum):
    """Why ``auto_workers`` has given a loader fewer workers than its wait asks for, as the report says it."""

    CORES = "the rank has no cores for more"
    MEMORY = "the rank has no memory for more"
    COUNT = "it starts no more"
    STARTS = "more would take longer to start than they save in a pass"
    STORAGE = "more did not load faster"
    CONNECTION = "loading in the rank has left a connection or a writable file open, which workers must not share"


class Load(NamedTuple):
    """What the loading of one batch took."""

    seconds: float
    computing: float  # the part of them spent on a core, or waiting for one
    on_core: float = 0.0  # seconds that its worker has had a core since it last timed a batch
    size: int = 0  # bytes, if they were asked for
    first: bool = False  # of its worker, which may have imported or connected as well


class SourceCounts:
    """Counts the samples from each source of a mix. ``sizes`` maps each source's name to its length, or to None."""

    def __init__(self, sizes: Mapping[Any, int | None]) -> None:
        self.sizes, self.samples = sizes, np.zeros(len(sizes), np.int64)

    def add(self, sources: Any) -> None:
        np.add.at(self.samples, np.asarray(sources, np.int64), 1)


@dataclass
class LoaderStats:
    name: str = ""
    split: Split = Split.ALONE
    workers: int = 0
    stream: bool = False
    sharded: bool = False
    workers_repeat: bool = False  # each worker reads the whole stream
    repeats_work: bool = False  # each rank or worker reads the whole stream, or a further one would
    idle_workers: int = 0  # that had no part of the stream
    passes: int = 0
    batches: int = 0
    samples: int = 0
    repeated: int = 0
    dropped: int = 0
    dropped_exact: bool = True
    replaced: int = 0
    waited: float = 0.0
    starting: float = 0.0  # the part of `waited` in which workers started and loaded their first batches
    waiting_since: float | None = None
    elapsed: float = 0.0
    loading: float = 0.0  # seconds, of the batches that were timed
    computing: float = 0.0  # see `Load`
    on_core: float = 0.0
    tunable: bool = False  # `auto_workers` applies to it, if it is set
    threadable: bool = False  # likewise `threads`
    cacheable: bool = False  # `cache` could save it work
    limit: Limit | None = None
    sources: SourceCounts | None = None
    caches: dict[str, Callable[[], CacheFigures]] = field(default_factory=dict)  # by their place in the loader
    bad_samples: list[Any] = field(default_factory=list)  # their indices
    notes: dict[str, str] = field(default_factory=dict)  # by topic, a sentence on what else the user should know

    @property
    def computes(self) -> bool:
        return self.computing > COMPUTES * self.loading

    def add_load(self, load: Load) -> None:
        self.loading += load.seconds
        self.computing += load.computing
        self.on_core += load.on_core

    def mixes(self, sizes: Mapping[Any, int | None]) -> None:
        """Starts counting the samples of these sources. The counts go on if a reload gives the same sources."""
        if self.sources is None or self.sources.sizes != sizes:
            self.sources = SourceCounts(sizes)

    def forget_samples(self) -> None:
        self.samples = self.repeated = self.dropped = 0
        self.sources = self.sources and SourceCounts(self.sources.sizes)
