"""What preparing and reading a loader need to know about the run."""

import warnings
from dataclasses import dataclass, field
from typing import Literal

from lightning_data.loaders.epoch_calls import EpochCalls
from lightning_data.loaders.samplers.mix_progress import MixProgress
from lightning_data.options import TRAINER, Caller, DataOptions
from lightning_data.order.layout import Tail
from lightning_data.randomness.draw_log import DrawLog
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
    sampler_progress: dict[str, MixProgress] = field(default_factory=dict)  # of the run's training loaders, by salt
    tuning: dict[str, Tuning] = field(default_factory=dict)  # by salt, so that a reloaded loader keeps its workers
    draws: DrawLog = field(default_factory=DrawLog)
    communicating: set[Stage] = field(default_factory=set)  # the stages whose step this run has seen communicate
    feed: CudaFeed | None = None
    warned: set[tuple[str, str]] = field(default_factory=set)

    @property
    def pad(self) -> bool:
        return self.tail is Tail.PAD

    @property
    def seeds_datasets(self) -> bool:
        """Whether the generators that an indexable dataset holds are seeded for each batch."""
        return self.stage == "train" and self.options.seed_dataset_generators

    @property
    def mix_progress(self) -> MixProgress | None:
        """How far training has come in this loader's `MixSampler`, if it has or had one."""
        return self.sampler_progress.get(self.salt)

    @property
    def mixes_as_format_2(self) -> bool:
        """Whether its run began under checkpoint format 2 with a mix. Evaluation follows the training loaders."""
        own = [self.mix_progress] if self.stage == "train" else self.sampler_progress.values()
        return any(each is not None and each.format_2 for each in own)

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
