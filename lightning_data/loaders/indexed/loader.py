"""The description of a loader over indexable data."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_data.loaders.batch import Batch, BatchIterator
from lightning_data.loaders.indexed.digests import digests_of
from lightning_data.loaders.indexed.indexed_copy import IndexedCopy
from lightning_data.loaders.indexed.iterator import IndexedIterator
from lightning_data.loaders.indexed.rank_order import RankOrder
from lightning_data.loaders.indexed.subclass_iterator import SubclassIterator
from lightning_data.loaders.position import Position
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.loaders.reading import progress_bar
from lightning_data.loaders.samplers.base import is_stateless
from lightning_data.loaders.samplers.mix_sampler import MixSampler
from lightning_data.loaders.seeds import LoaderSeeds
from lightning_data.loaders.worker_setup import may_load_ahead
from lightning_data.objects.parts import epoch_listeners_in, generators_in, length_of, overrides_iter, samplers_in
from lightning_data.order.keys import derive_seed
from lightning_data.order.layout import Tail
from lightning_data.order.mixed import Mix
from lightning_data.randomness import generators
from lightning_data.ranks.base import Ranks
from lightning_data.workers.config import LoaderPass

_CHUNK = 2**16  # entries drawn at a time, where an earlier pass is repeated


@dataclass(frozen=True, eq=False, kw_only=True)
class IndexedLoader(PreparedLoader):
    copy: IndexedCopy
    subsets: int | None = None  # a digest of the indices of every `Subset` in it
    dataset_integers: int = 0
    earlier: Sequence[PreparedLoader] = ()  # the stage's loaders before this one
    mix_sampler: MixSampler | None = None  # that its indices come from

    @property
    def order(self) -> RankOrder:
        return self.copy.passes.order

    @property
    def source(self) -> Any:
        return self.order.source.sampler

    @property
    def predictable(self) -> bool:
        """Each step of the order comes out as one batch, so the end is known without reading ahead."""
        if overrides_iter(self.loader) or (self.keeps_own_state and self.context.stage == "train"):
            return False
        if self.outer is self.loader:
            return True
        return not isinstance(self.outer, DataLoader) and length_of(self.outer) in (None, length_of(self.loader))

    @property
    def leaves_out(self) -> bool:
        """Whether batches may come smaller than the order has them, or not at all, for their bad samples."""
        return self.copy.config.leaves_out_bad_samples

    @property
    def depends_on_past(self) -> bool:
        """Whether the sampler may change as it runs, say by shuffling a list in place."""
        plain = (Sequence, np.ndarray, torch.Tensor)
        parts = () if self.order.is_computed else samplers_in(self.order.sampler)
        return any(isinstance(part, Iterator) or not (is_stateless(part) or isinstance(part, plain)) for part in parts)

    def with_seeds(self, seeds: LoaderSeeds) -> PreparedLoader:
        return replace(
            self, seeds=seeds, **({} if type(seeds) is type(self.seeds) else digests_of(self.dataset, seeds))
        )

    def length(self) -> int | None:
        """In steps of the order. The loader's own length also counts an opening step."""
        own = super().length()
        return 1 if own == 2 and self.copy.passes.shows_opening else own

    def set_epoch(self, epoch: int, datasets: bool = True) -> None:
        self.copy.follow_original()
        self.copy.passes.begin_epoch()
        self._set_order_epoch(epoch)
        if datasets:
            self.listeners.watch(epoch_listeners_in(self.dataset))
            self.listeners.call_set_epoch(epoch, derive_seed(self.seeds.seed, "set_epoch", epoch))

    def _set_order_epoch(self, epoch: int) -> None:
        self.order.use_seeds(self.seeds.read())
        self.order.start_epoch(epoch)

    def seed_epoch(self, position: Position) -> Position:
        self.copy.follow_original()
        seeds = replace(self.seeds.read(), dataset_digests=self._dataset_digests())
        self.seeds.move_on()
        self.order.use_seeds(seeds)
        for sampler in self.order.seeded:
            sampler._look_again()
        return position._replace(seeds=seeds)

    def open(self, position: Position, ranks: Ranks, foresee: bool = False) -> BatchIterator:
        if position.batches and self.depends_on_past:  # a resume
            self._repeat_passes(position.cycle)
        self.copy.rewind()
        if self.predictable and position.entries is not None:
            return IndexedIterator(self, position, ranks, foresee)
        return SubclassIterator(self, position, ranks)

    def mix_from(self, earlier: Mix | None, epoch: int) -> None:
        """Lets each source go on where an earlier loader's mix has left it, whatever the weights are now."""
        if self.mix_sampler is not None and self.context.stage == "train":
            self.context.mixes[self.context.salt] = self.mix_sampler._go_on_from(earlier, epoch)

    def sources_of(self, batch: Batch) -> Any:
        return (
            () if self.mix_sampler is None or batch.plan is None else self.mix_sampler._sources_of(batch.plan.indices)
        )

    def guess_after(self, position: Position, tail: Tail) -> Callable[[], LoaderPass] | None:
        """What makes the next epoch's pass, if workers may load that early.

        A dataset's ``set_epoch`` may write to memory that the workers share, so it is never called early.
        """
        if not self.order.is_known_ahead or self.listeners.parts or position.cycle:
            return None
        if not may_load_ahead(self.loader, self.copy.config, self.context):
            return None
        return lambda: self.copy.passes.guess(position.epoch + 1, self.seeds.after(position.seeds), tail)

    def catch_up(self, position: Position) -> None:
        earlier = [run for run in position.past if run.first < position.epoch] if self.depends_on_past else []
        for generator, state in zip(self.seeds.held, self.seeds.states if earlier else (), strict=False):
            generators.set_state(generator, state)
        with progress_bar(self.context, sum(run.epochs for run in earlier), "epoch") as bar:
            for run in earlier:
                for epoch in range(run.first, run.first + run.epochs):
                    self._set_order_epoch(epoch)
                    self.seeds.move_on()
                    self._repeat_passes(run.passes, run.asked)
                    bar.update()
        if position.previous is not None and position.previous.state is not None and self.keeps_own_state:
            self.load_state(self.loader, position.previous)

    def _repeat_passes(self, passes: int, last_asked: int | None = None) -> None:
        for cycle in range(passes):
            run = self.order.next_run(cycle)
            deque(run.entries(_CHUNK, last_asked if cycle == passes - 1 else None), maxlen=0)
            if run.finished and not cycle:
                self.seeds.after_sampler(self.order.seeds, run.held.states or ())

    def _dataset_generators(self) -> dict[str, Any]:
        return generators_in((self.dataset, self.loader.collate_fn)) if self.context.stage == "train" else {}

    def _dataset_digests(self) -> dict[str, int]:
        """Generators in one state draw alike, but one that two loaders share does not, as in torch."""
        own = self._dataset_generators()
        others = [other for other in self.earlier if own and isinstance(other, IndexedLoader)]
        taken = {id(each) for other in others for each in other._dataset_generators().values()}
        digests = {path: generators.digest(each) for path, each in own.items()}
        return {
            path: derive_seed(each, self.context.salt) if id(own[path]) in taken else each
            for path, each in digests.items()
        }

    def generators(self) -> dict[str, Any]:
        given = generators_in([self.seeds.current_generator, *self.seeds.held])
        return {**given, **_under("data", self._dataset_generators())}


def _under(name: str, found: dict[str, Any]) -> dict[str, Any]:
    return {f"{name}{path}": each for path, each in found.items()}
