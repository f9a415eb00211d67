"""The data side of one call of ``fit``, ``validate``, ``test`` or ``predict``, on one rank."""

import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_data.iteration.group import LoaderGroup
from lightning_data.loaders.context import Context, Stage
from lightning_data.loaders.epoch_calls import EpochCalls
from lightning_data.options import DataOptions
from lightning_data.order.keys import derive_seed
from lightning_data.order.mixed import Mix
from lightning_data.randomness.generators import next_seed
from lightning_data.randomness.run_seeds import CallState, RunSeeds, UsersSeed
from lightning_data.ranks.base import Ranks
from lightning_data.ranks.node import Node, on_node
from lightning_data.ranks.skipped_steps import SkippedSteps
from lightning_data.report.long_waits import Watched, warning_of_long_waits
from lightning_data.report.stats import LoaderStats
from lightning_data.report.table import summarise
from lightning_data.workers.transport.cuda import CudaFeed


@dataclass(frozen=True)
class Placement:
    """Where this rank stands among the data-parallel replicas."""

    rank: int = 0
    replicas: int = 1
    split: bool = True
    distributed: bool = False  # the strategy is, even if it has one rank


class SeedSource:
    """Owns each stage's seeds, which are settled when its loaders are first built."""

    def __init__(self, call: CallState) -> None:
        self._call, self._at_call = call, RunSeeds(call.seed, call.seed)
        self._by_user = UsersSeed()
        self._undone: CallState | None = None  # rank 0's state at the call, if the strategy has reset the generator
        self.settled: dict[Stage, RunSeeds] = {}

    def connect(self, ranks: Ranks) -> None:
        """A collective, once the strategy has started the ranks. Those whose generators now agree keep agreeing."""
        calls, states = zip(*ranks.gather((self._call.seed, next_seed(torch.default_generator))), strict=True)
        self._at_call = RunSeeds(calls[0], calls[0] if len(set(states)) == 1 else self._call.seed)
        self._undone = ranks.broadcast(self._call) if calls != states else None
        self._by_user = UsersSeed()

    def noting(self) -> AbstractContextManager[None]:
        return self._by_user.noting()

    def latest(self) -> RunSeeds:
        """As far as this rank knows."""
        number = self._by_user.latest()
        return self._at_call if number is None else RunSeeds(derive_seed(number), derive_seed(number))

    def of(self, stage: Stage, ranks: Ranks) -> RunSeeds:
        """A collective. The order is rank 0's."""
        if stage in self.settled:
            return self.settled[stage]
        latest = self.latest()
        return latest._replace(shared=ranks.broadcast(latest.shared))

    def close(self) -> None:
        """Gives the call back its effect, which the next reset would undo again."""
        if self._undone is not None and self._by_user.number is None:
            self._undone.restore()


@dataclass
class Run:
    options: DataOptions
    seeds: SeedSource = field(default_factory=lambda: SeedSource(CallState()))
    ranks: Ranks = field(default_factory=Ranks)
    local_ranks: int = 1
    feed: CudaFeed | None = None
    groups: dict[Stage, LoaderGroup] = field(default_factory=dict)
    stats: dict[tuple[Stage, int], LoaderStats] = field(default_factory=dict)
    epoch_calls: EpochCalls = field(default_factory=EpochCalls)
    mixes: dict[str, Mix] = field(default_factory=dict)
    warned: set[tuple[str, str]] = field(default_factory=set)
    skipped_steps: SkippedSteps = field(default_factory=SkippedSteps)
    watchers: list[Callable[[], None]] = field(default_factory=list)  # for the thread that watches the ranks' board
    scope: ExitStack = field(default_factory=ExitStack)  # ends with the run

    def open(self, ranks: Ranks, nodes: int, node_rank: int, timeout: float | None) -> None:
        """A collective, once the ranks exist."""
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
        for group in self.groups.values():
            group.release()
        self.epoch_calls.release_early()
        self.seeds.close()
        self.ranks.close()

    def _watched(self) -> list[Watched]:
        return [(each.context.stats, each.waiting_for) for group in [*self.groups.values()] for each in group.loaders]

    def context(self, stage: Stage, name: str, index: int, place: Placement, **details: Any) -> Context:
        return Context(
            stage,
            name,
            self.ranks,
            place.rank,
            place.replicas,
            place.split,
            salt=f"{stage}/{index}",
            epoch_calls=self.epoch_calls,
            mixes=self.mixes,
            warned=self.warned,
            distributed=place.distributed,
            feed=self.feed,
            **{"options": self.options, **details},
        )

    def add_time(self, stage: Stage, seconds: float) -> None:
        for (kind, _), stats in self.stats.items():
            stats.elapsed += seconds * (kind == stage)

    def report(self, ranks: Ranks, replica: int) -> list[dict[str, Any]]:
        """A collective among ``ranks``."""
        gathered = ranks.gather((self.ranks.rank, replica, self.stats))
        rows = []
        for key in self.stats:
            having = [each for each in gathered if key in each[2]]
            by_rank = [(replica, own[key]) for _, replica, own in having]
            rows.append(summarise(*key, [each[0] for each in having], by_rank, self.options, self.local_ranks))
        return rows

    def __reduce__(self) -> Any:
        """A copy of a Trainer takes no part in its run."""
        return Run, (self.options,)
