"""Holds what the loaders of a hand-written loop share: the ranks, the count of loaders, and the calls we watch."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from lightning_data.connector.checks import check_iterable, check_stage
from lightning_data.connector.prepare import Earlier, prepare_dataloader
from lightning_data.loaders.context import Context
from lightning_data.loaders.epoch_calls import EpochCalls
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.loaders.streams.sharding import splitters_of
from lightning_data.order.layout import Tail
from lightning_data.randomness import generators
from lightning_data.randomness.draw_log import DrawLog
from lightning_data.randomness.run_seeds import RunSeeds
from lightning_data.ranks.base import Ranks
from lightning_data.report.stats import LoaderStats


class LoopJob:
    """Prepares the loaders of one `DataConnector` or Fabric, and lives as long as that or any of them does."""

    def __init__(self, rank: int, connect: Callable[[], Ranks]) -> None:
        self.rank, self._connect = rank, connect
        self._ranks: Ranks | None = None
        self._loaders: Counter[str] = Counter()  # by kind, since one rank may set up some by itself
        self._epoch_calls, self._draws = EpochCalls(hand_written=True), DrawLog()
        weakref.finalize(self, self._epoch_calls.close).atexit = False

    def ranks(self) -> Ranks:
        """Returns all ranks, and connects them on the first call, which is then a collective."""
        if self._ranks is None:
            self._ranks = self._connect()
            weakref.finalize(self, self._ranks.close)
        return self._ranks

    def prepare(self, loader: Any, base: Context, process: Callable[[Any], Any], earlier: Earlier) -> PreparedLoader:
        """Describes a loader with the stage, options and rank that ``base`` gives. A collective, if it is split."""
        check_stage(base.stage)
        if base.options.gather_predictions:
            raise ValueError(
                f"{base.caller.passing('gather_predictions=True')} cannot work, since your own loop makes the"
                " predictions. Collect them in a list, and call `loader.gather_outputs(outputs)`."
            )
        if base.options.skip_steps:
            raise ValueError(
                f"{base.caller.passing('skip_steps=...')} cannot work, since only your own loop knows its optimizer"
                " steps. Pass over those batches there with `continue`, before you count them as steps."
            )
        ranks, own = self.ranks() if base.split else Ranks(), torch.initial_seed()
        kind: str = base.stage if base.split else "sharded" if splitters_of(loader) else "own"
        if not base.split and base.stage != "train":  # so that it does not change a training loader's seeds
            kind = f"{kind} {base.stage}"
        name = f"loader {self._loaders.total()}"
        context = replace(
            base,
            name=name,
            ranks=ranks,
            tail=Tail.RAGGED if base.stage != "train" and base.options.exact_evaluation else Tail.PAD,
            salt=f"{kind}/{self._loaders[kind]}",
            seeds=RunSeeds(ranks.broadcast(own) if base.split else 0, own),  # `shard` needs one that all ranks have
            stats=LoaderStats(name),
            epoch_calls=self._epoch_calls,
            draws=self._draws,
        )
        self._loaders[kind] += 1
        check_iterable(loader, context, f"passed to {base.caller.takes_loaders}")
        return _with_agreed_generators(prepare_dataloader(loader, context, process, earlier))


def _with_agreed_generators(loader: PreparedLoader) -> PreparedLoader:
    """Gives all ranks rank 0's generators now rather than in each epoch, since one rank may iterate by itself."""
    seeds = loader.seeds
    given = [] if seeds.generator is None else [seeds.generator]
    for ranks, held in ((seeds.ranks, given), (seeds.held_ranks, seeds.held)):
        for generator, state in zip(held, ranks.broadcast(list(map(generators.encode, held))), strict=False):
            generators.set_state(generator, state)
    return loader.with_seeds(replace(seeds, ranks=Ranks(), held_ranks=Ranks()))
