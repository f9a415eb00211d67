"""What preparing and reading a loader need to know about the run."""

import warnings
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_data.loaders.epoch_calls import EpochCalls
from lightning_data.options import TRAINER, Caller, DataOptions
from lightning_data.order.layout import Tail
from lightning_data.randomness.run_seeds import RunSeeds
from lightning_data.ranks.base import Ranks
from lightning_data.report.stats import LoaderStats
from lightning_data.workers.config import Tuning
from lightning_data.workers.transport.cuda import CudaFeed

Stage = Literal["train", "val", "test", "predict"]
FIT_STAGES: tuple[Stage, ...] = ("train", "val")


@dataclass(frozen=True)
class Context:
    """One loader's place in its run."""

    stage: Stage
    name: str = "the loader"
    ranks: Ranks = field(default_factory=Ranks)
    rank: int = 0  # among the data-parallel replicas: ranks that share a model have the same
    replicas: int = 1
    split: bool = True
    options: DataOptions = field(default_factory=DataOptions)
    caller: Caller = TRAINER
    distributed: bool = False  # the strategy is, even if it has one rank
    tail: Tail = Tail.PAD
    overfit: bool = False
    own_loop: bool = False  # the user iterates the rank's copy, with nothing of ours around it
    salt: str = ""  # tells this loader's seeds from another's
    seeds: RunSeeds = field(default_factory=RunSeeds)
    stats: LoaderStats = field(default_factory=LoaderStats)
    epoch_calls: EpochCalls = field(default_factory=EpochCalls)
    sampler_progress: dict[str, Any] = field(default_factory=dict)  # by salt; see `SeededSampler._go_on_from`
    tuning: dict[str, Tuning] = field(default_factory=dict)  # by salt, so that a reloaded loader keeps its workers
    feed: CudaFeed | None = None
    warned: set[tuple[str, str]] = field(default_factory=set)

    @property
    def pad(self) -> bool:
        return self.tail is Tail.PAD

    @property
    def resume_cure(self) -> str:
        return (
            "Resume with the data and devices that the checkpoint was saved with, or skip the rest of its epoch with"
            f" {self.caller.passing('resume_from_next_epoch=True')}."
        )

    def warn(self, kind: str, message: str, everywhere: bool = False) -> None:
        """Warns once for this loader: on rank 0, or ``everywhere`` if it is news that only this rank has."""
        if (self.name, kind) not in self.warned:
            self.warned.add((self.name, kind))
            if everywhere or self.ranks.rank == 0:
                warnings.warn(message, stacklevel=2)
