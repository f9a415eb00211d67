"""The data side of one call of ``fit``, ``validate``, ``test`` or ``predict``, on one rank."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from lightning_data.connector.report import summarise
from lightning_data.connector.sources import HookMemory
from lightning_data.loaders.context import Context, Stage, Tally
from lightning_data.loaders.feed import Feed
from lightning_data.options import DataOptions
from lightning_data.ranks.base import Ranks


@dataclass
class Run:
    options: DataOptions
    ranks: Ranks = field(default_factory=Ranks)
    rank: int = 0
    replicas: int = 1
    local_ranks: int = 1
    split: bool = True
    repeat: int = 0
    passes_frozen: bool = False
    seeds: tuple[int, int] | None = None  # rank 0's and this rank's
    hooks: dict[str, HookMemory] = field(default_factory=dict)
    feeds: dict[Stage, list[Feed]] = field(default_factory=dict)
    tallies: dict[tuple[Stage, int], Tally] = field(default_factory=dict)
    generators: dict[tuple[Stage, str], list[Any]] = field(default_factory=dict)
    origins: dict[Any, list[int]] = field(default_factory=dict)
    rows: list[dict[str, Any]] | None = None  # the report on all ranks, once the loops are done
    scope: ExitStack = field(default_factory=ExitStack)  # ends with the run

    def context(self, stage: Stage, name: str, index: int, **details: Any) -> Context:
        assert self.seeds is not None
        return Context(
            stage,
            name,
            self.ranks,
            self.rank,
            self.replicas,
            self.split,
            self.options,
            salt=f"{stage}/{index}",
            repeat=self.repeat,
            shared_seed=self.seeds[0],
            own_seed=self.seeds[1],
            generators=self.generators,
            origins=self.origins,
            **details,
        )

    def all_feeds(self) -> Iterator[Feed]:
        return (feed for feeds in list(self.feeds.values()) for feed in feeds)

    def release(self, stage: Stage | None = None) -> None:
        for feed in self.all_feeds() if stage is None else self.feeds.get(stage, ()):
            feed.release()

    def add_time(self, stage: Stage, seconds: float, loader: int | None = None) -> None:
        for (kind, index), tally in self.tallies.items():
            if kind == stage and loader in (None, index):
                tally.elapsed += seconds

    def report(self, ranks: Ranks) -> list[dict[str, Any]]:
        """A collective among ``ranks``."""
        gathered = ranks.gather((self.ranks.rank, self.rank, self.tallies))
        rows = []
        for key in self.tallies:
            having = [each for each in gathered if key in each[2]]
            tallies = [(replica, own[key]) for _, replica, own in having]
            rows.append(summarise(*key, [each[0] for each in having], tallies, self.options.threads, self.local_ranks))
        return rows

    def __reduce__(self) -> Any:
        """A copy of a Trainer takes no part in its run."""
        return Run, (self.options,)
