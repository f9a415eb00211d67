"""Describes what is known of a loader over indexable data without reading it. `IndexedLoader` adds the reading."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from lightning_data.loaders.indexed.index_passes import IndexPasses
from lightning_data.loaders.indexed.indexed_copy import IndexedCopy
from lightning_data.loaders.indexed.orders import has_torch_iter
from lightning_data.loaders.indexed.rank_order import RankOrder
from lightning_data.loaders.position import Position
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.loaders.samplers.base import SeededSampler
from lightning_data.loaders.worker_setup import may_load_ahead
from lightning_data.objects.parts import length_of, overrides_iter
from lightning_data.order.layout import Layout, Tail
from lightning_data.workers.config import LoaderPass


@dataclass(frozen=True, eq=False, kw_only=True)
class IndexedDescription(PreparedLoader):
    copy: IndexedCopy
    mixer: SeededSampler[Any] | None = None  # the sampler of ours that draws its indices from several sources

    @property
    def passes(self) -> IndexPasses:
        return self.copy.passes

    @property
    def order(self) -> RankOrder:
        return self.copy.passes.order

    @property
    def source(self) -> Any:
        return self.order.source.sampler

    def length(self) -> int | None:
        """Returns the number of steps without an opening step, which ``len`` of the rank's copy does count."""
        own = super().length()
        return 1 if own == 2 and self.passes.shows_opening else own

    def indexed_length(self) -> int | None:
        return length_of(self.dataset)

    @property
    def predictable(self) -> bool:
        if overrides_iter(self.loader) or (self.keeps_own_state and self.context.stage == "train"):
            return False
        if self.outer is self.loader:
            return True
        return not isinstance(self.outer, DataLoader) and length_of(self.outer) in (None, length_of(self.loader))

    @property
    def dealt(self) -> bool:
        return self.order.dealt

    @property
    def same_on_all_ranks(self) -> bool:
        return self.order.ignored

    @property
    def pads_avoidably(self) -> bool:
        """Whether the user can avoid padding. A `DistributedSampler` with its own ``__iter__`` cannot be left out."""
        return self.order.distributed_sampler is None or has_torch_iter(self.order.distributed_sampler)

    @property
    def leaves_out(self) -> bool:
        """Whether bad samples are left out, so that a batch may be smaller than planned, or missing."""
        return self.copy.config.leaves_out_bad_samples

    def has_opening(self) -> bool:
        return self.predictable and self.order.has_opening(self.passes.seeds, self.passes.tail)

    def step_layout(self) -> tuple[int | None, Layout] | None:
        known = self.dealt and self.predictable and not (self.cycle_to or self.leaves_out)
        return (self.passes.entries(), self.order.layout) if known else None

    def guess_after(self, position: Position, tail: Tail, most: int | None) -> Callable[[], LoaderPass] | None:
        """Returns a function that predicts the next epoch's pass, or None if workers may not load it early.

        A dataset's ``set_epoch`` may write to memory that the workers share, so it is never called early.
        """
        if self.listeners.parts or position.cycle or not may_load_ahead(self.loader, self.copy.config, self.context):
            return None
        if not self.order.is_known_ahead(position.seeds):
            return None
        order = self.order.after_pass(position, tail, most)
        return lambda: self.passes.guess(order, position.epoch + 1, self.seeds.after(position.seeds), tail)
