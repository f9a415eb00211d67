"""Holds the data side of one call of ``fit``, ``validate``, ``test`` or ``predict``, on one rank."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from lightning_data.connector.runner import StageRunner
from lightning_data.loaders.context import Context, Stage
from lightning_data.loaders.epoch_calls import EpochCalls
from lightning_data.loaders.samplers.mix_progress import MixProgress
from lightning_data.options import DataOptions
from lightning_data.order.layout import Tail
from lightning_data.randomness.draw_log import DrawLog
from lightning_data.randomness.run_seeds import CallState
from lightning_data.ranks.base import Ranks
from lightning_data.ranks.node import Node, on_node
from lightning_data.ranks.skipped_steps import SkippedSteps
from lightning_data.report.long_waits import Watched, warning_of_long_waits
from lightning_data.report.stats import LoaderStats
from lightning_data.report.table import summarise
from lightning_data.trainer.seed_source import SeedSource
from lightning_data.workers.config import Tuning
from lightning_data.workers.transport.cuda import CudaFeed


@dataclass(frozen=True)
class Placement:
    """Says where this rank stands among the data-parallel replicas."""

    rank: int = 0
    replicas: int = 1
    split: bool = True
    distributed: bool = False  # the strategy is a distributed one, even if it has one rank


@dataclass
class Run:
    options: DataOptions
    seeds: SeedSource = field(default_factory=lambda: SeedSource(CallState()))
    ranks: Ranks = field(default_factory=Ranks)
    local_ranks: int = 1
    feed: CudaFeed | None = None
    runners: dict[Stage, StageRunner] = field(default_factory=dict)
    evaluated: StageRunner | None = None  # the runner that began the latest evaluation pass
    uneven: Context | None = None  # the loader of that pass that left ranks with different numbers of outputs
    stats: dict[tuple[Stage, int], LoaderStats] = field(default_factory=dict)
    epoch_calls: EpochCalls = field(default_factory=EpochCalls)
    sampler_progress: dict[str, MixProgress] = field(default_factory=dict)
    tuning: dict[str, Tuning] = field(default_factory=dict)
    draws: DrawLog = field(default_factory=DrawLog)
    warned: set[tuple[str, str]] = field(default_factory=set)
    communicating: set[Stage] = field(default_factory=set)
    skipped_steps: SkippedSteps = field(default_factory=SkippedSteps)
    watchers: list[Callable[[], None]] = field(default_factory=list)  # called by the thread that watches the store
    scope: ExitStack = field(default_factory=ExitStack)  # ends with the run

    def open(self, ranks: Ranks, nodes: int, node_rank: int, timeout: float | None) -> None:
        """Starts what watches the ranks, once they exist. A collective."""
        self.ranks, self.local_ranks = ranks, max(ranks.size // max(nodes, 1), 1)
        self.scope.callback(self._close)
        self.scope.enter_context(ranks.watching())
        if ranks.exchange is not None:
            self.skipped_steps = SkippedSteps(ranks.exchange)
            self.watchers.append(self.skipped_steps.answer_others)
            self.scope.enter_context(ranks.exchange.watching(self._answer_others))
        self.seeds.connect(ranks)
        node = Node(f"{ranks.broadcast(secrets.token_hex(8))}/{node_rank}", self.local_ranks, ranks.rank)
        self.scope.enter_context(on_node(node))
        self.scope.enter_context(warning_of_long_waits(self._watched, ranks.rank, timeout))

    def _answer_others(self) -> None:
        for answer in self.watchers:
            answer()

    def _close(self) -> None:
        for runner in self.runners.values():
            runner.release()
        self.epoch_calls.close()
        self.seeds.close()
        self.ranks.close()

    def _watched(self) -> list[Watched]:
        return [each for runner in [*self.runners.values()] for each in runner.watched()]

    def context(self, stage: Stage, name: str, index: int, place: Placement, pad: bool, **details: Any) -> Context:
        """Returns the context of a stage's loader. Without ``pad``, each sample comes once."""
        uneven_tail = Tail.RAGGED if stage == "predict" else Tail.EQUAL_STEPS
        return Context(
            stage,
            name,
            self.ranks,
            place.rank,
            place.replicas,
            place.split,
            tail=Tail.PAD if pad else uneven_tail,
            salt=f"{stage}/{index}",
            epoch_calls=self.epoch_calls,
            sampler_progress=self.sampler_progress,
            tuning=self.tuning,
            draws=self.draws,
            warned=self.warned,
            communicating=self.communicating,
            distributed=place.distributed,
            feed=self.feed,
            **{"options": self.options, **details},
        )

    def expect_format_2(self, index: int) -> None:
        """Lets a training loader's mix count as checkpoint format 2 did, before its position is loaded."""
        self.sampler_progress.setdefault(f"train/{index}", MixProgress()).format_2 = True

    def stats_of(self, stage: Stage) -> list[LoaderStats]:
        return [stats for (kind, _), stats in self.stats.items() if kind == stage]

    def add_training_time(self, seconds: float) -> None:
        for stats in self.stats_of("train"):
            stats.elapsed += seconds

    def report(self, ranks: Ranks, replica: int) -> list[dict[str, Any]]:
        """Returns the report's rows. A collective among ``ranks``."""
        gathered = ranks.gather((self.ranks.rank, replica, self.stats))
        rows = []
        for key in self.stats:
            having = [each for each in gathered if key in each[2]]
            by_rank = [(replica, own[key]) for _, replica, own in having]
            rows.append(summarise(*key, [each[0] for each in having], by_rank, self.options, self.local_ranks))
        return rows

    def __reduce__(self) -> Any:
        """Pickles as an empty run, since a copy of a Trainer takes no part in this one."""
        return Run, (self.options,)
