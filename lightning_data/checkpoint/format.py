"""The stored format, as `docs/checkpoint-format.md` describes it. All of it is plain data, but for ``own_state``."""

from enum import Enum
from typing import Any, TypedDict

from typing_extensions import NotRequired


class ResumePhase(Enum):
    """What a run does first when it goes on. The values are stored."""

    EPOCH = "epoch"  # start the epoch
    BATCH = "batch"  # fetch a batch
    VALIDATION = "validation"  # validate, then finish the step
    STEP_END = "step end"  # step plateau schedulers, and count the step for loggers
    EPOCH_END = "epoch end"  # step the last epoch's plateau schedulers, then start the epoch

    @property
    def inside_epoch(self) -> bool:
        return self not in (ResumePhase.EPOCH, ResumePhase.EPOCH_END)


class SeedsRecord(TypedDict):
    version: int
    seed: int
    shared: int | None
    stream_seed: int | None
    states: list[Any]
    members: list["SeedsRecord"]
    spare: NotRequired[list[int]]


class PositionRecord(TypedDict):
    cycle: int
    batches: int
    entries: int | None
    head: int | None
    past: list[list[int]]
    previous: dict[str, Any] | None
    stream: dict[str, Any]
    weights: NotRequired[dict[str, Any]]


class DrawsRecord(TypedDict):
    """What one rank's indexable loader draws from in the checkpoint's epoch, besides what a resume needs."""

    length: int | None
    seed: int
    dataset_digests: dict[str, int]
    sampler_digest: int
    sampler_epochs: list[int | None]
    sampler_numbers: int
    dataset_numbers: int
    own_epochs: int


class RankStepsRecord(TypedDict):
    replica: int
    loaders: list[DrawsRecord | None]


class StepsRecord(TypedDict):
    """How optimizer steps map to the data of the epoch in which the run resumes."""

    step: int
    skips: list[list[int]]
    planned_skips: list[list[int]]
    origin: list[Any] | None
    accumulation: int | None
    limit: int | None
    mode: str
    split: bool
    overfit: bool
    options: dict[str, Any]
    unseen: list[str]


class LoaderRecord(TypedDict):
    data: dict[str, Any]
    shape: dict[str, int | None]
    is_global: bool
    seeds: SeedsRecord
    position: PositionRecord
    items: int | None
    integers: int
    dataset_integers: int | None
    user_epochs: list[list[int]]
    mix: NotRequired[dict[str, Any]]
    readers: NotRequired[dict[str, Any]]


class RankRecord(TypedDict):
    seeds: dict[str, int]
    random: dict[str, Any] | None
    epoch_random: dict[str, Any] | None
    build_random: dict[str, Any] | None
    generators: dict[str, dict[str, Any]]
    epoch_generators: dict[str, dict[str, Any]]
    metrics: dict[str, float]
    sums: list[dict[str, Any]]
    metric_states: dict[str, Any]
    outputs: list[str]
    loaders: list[LoaderRecord]
    steps: NotRequired[RankStepsRecord]


class RunRecord(TypedDict):
    next: str
    epoch: int
    batch: int
    finished: bool
    total_batches: int
    logged_steps: int
    accumulation: int | None
    unapplied_batches: NotRequired[int]
    built_in_epoch: dict[str, int]
    before_build: dict[str, Any]
    interrupted_by: str | None
    seeds: dict[str, int]
    seeds_version: int
    buffers: dict[str, str]
    ranks: list[RankRecord | None]
    steps: NotRequired[StepsRecord]


class FabricRecord(TypedDict):
    epoch: int
    batch: int
    finished: bool
    loaders: list[LoaderRecord | None]
    generators: list[dict[str, Any] | None]
    epoch_generators: list[dict[str, Any] | None]
    chosen_epoch: NotRequired[int]
    read_ahead: NotRequired[bool]
