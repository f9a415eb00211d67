"""What preparing and reading a loader need to know about the run, and what they write down."""

import warnings
from dataclasses import dataclass, field
from enum import Enum
from itertools import takewhile
from typing import Any, Literal

from lightning_data.options import DataOptions
from lightning_data.ranks.base import Ranks

Stage = Literal["train", "val", "test", "predict"]


class Split(Enum):
    """How a loader is divided among ranks, and why. Programs rely on the first in the report; the second is prose."""

    ALONE = "none", "one device"
    SAMPLES = "samples", "by samples"
    BATCHES = "batches", "by batches"
    MEMBERS = "members", "each member by itself"
    SHARD = "shard", "by shard()"
    OWN = "own", "splits itself"
    DISAGREES = "none", "whole: its sampler differs by rank"
    OFF = "none", "whole: splitting is off"
    SAME = "none", "whole: same data on all ranks"
    UNKNOWN = "none", "whole: data differs by rank"


@dataclass
class Tally:
    """One rank's count for one loader, over a run."""

    name: str = ""
    split: Split = Split.ALONE
    workers: int = 0
    stream: bool = False
    sharded: bool = False
    workers_repeat: bool = False  # each of them reads the whole stream
    batches: int = 0
    samples: int = 0
    repeated: int = 0
    dropped: int = 0
    dropped_exact: bool = True
    replaced: int = 0
    waited: float = 0.0
    elapsed: float = 0.0
    said: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Context:
    stage: Stage
    name: str = "the loader"
    ranks: Ranks = field(default_factory=Ranks)
    rank: int = 0  # among the data-parallel replicas: ranks that share a model have the same
    replicas: int = 1
    split: bool = True
    options: DataOptions = field(default_factory=DataOptions)
    pad: bool = True
    overfit: bool = False
    epoch: int = 0
    salt: str = ""  # tells this loader's seeds from another's
    repeat: int = 0  # differs between calls of `test` or `predict`, which so get new augmentation
    shared_seed: int = 0
    own_seed: int = 0
    tally: Tally = field(default_factory=Tally)
    generators: dict[tuple[Stage, str], list[Any]] = field(default_factory=dict)  # held by each loader of the run
    origins: dict[Any, list[int]] = field(default_factory=dict)  # digests of those in each sharded stream, as first met

    def salt_for(self, generators: list[Any]) -> str:
        """Loaders with equally seeded generators draw alike, as in torch. Loaders that share one must not.

        Only a stage's own loaders count, since the order in which stages are built varies.
        """
        own = self.stage, self.salt
        self.generators[own] = generators
        earlier = [key for key in takewhile(own.__ne__, self.generators) if key[0] == self.stage]
        taken = {id(generator) for key in earlier for generator in self.generators[key]}
        return "" if taken.isdisjoint(map(id, generators)) else self.salt

    def warn(self, kind: str, message: str, everywhere: bool = False) -> None:
        """Once for this loader, and on rank 0 only, unless it is news that only this rank has."""
        if kind not in self.tally.said:
            self.tally.said.add(kind)
            if everywhere or self.ranks.rank == 0:
                warnings.warn(message, stacklevel=2)
