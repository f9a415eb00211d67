"""Turns an order into the passes that a rank's copy of a loader serves."""

from typing import Any

from torch.utils.data import DataLoader

from lightning_data.loaders.context import Context
from lightning_data.loaders.epoch_calls import EpochListeners
from lightning_data.loaders.indexed.index_queue import IndexQueue
from lightning_data.loaders.indexed.rank_order import DealtPass, RankOrder
from lightning_data.loaders.passes import Passes
from lightning_data.loaders.rank_copy import overrides_get_iterator
from lightning_data.loaders.seeds import EpochSeeds
from lightning_data.objects.parts import overrides_iter
from lightning_data.order.keys import derive_seed
from lightning_data.order.layout import Tail
from lightning_data.order.tails import cut_again, fill
from lightning_data.workers.config import LoaderPass, PassSettings


class IndexPasses(Passes):
    """Gives the passes of an order their seeds."""

    def __init__(self, loader: DataLoader[Any], order: RankOrder, listeners: EpochListeners, context: Context) -> None:
        super().__init__(listeners)
        self.order, self._context = order, context
        self.hides_states = overrides_get_iterator(loader)  # such a one saves its samplers, whose position is ours
        self._evaluates = context.stage in ("val", "test") and not overrides_iter(loader)
        self._spares = 0
        self._spare_epoch: int | None = None  # set once passes follow one another without regard to epochs

    def release(self) -> None:
        self.order.listeners.release()

    def run_on(self) -> None:
        self._spare_epoch = 0

    def begin_epoch(self) -> None:
        self._spares *= self._spare_epoch is not None

    @property
    def shows_opening(self) -> bool:
        """The loader's length counts an opening step, since users divide their sums by that."""
        return self._evaluates and self.order.has_opening

    def steps(self) -> int | None:
        steps = self.order.steps()
        return steps and steps + self.shows_opening

    def link(
        self, dealt: DealtPass, epoch: int, cycle: int, number: int = 0, followed: bool = True
    ) -> tuple[LoaderPass, IndexQueue]:
        return self._link(dealt, self.order.seeds, epoch, cycle, number, followed)

    def guess(self, epoch: int, seeds: EpochSeeds, tail: Tail) -> LoaderPass:
        return self._link(self.order.deal_ahead(epoch, seeds, tail), seeds, epoch, 0, 0, followed=False)[0]

    def _link(
        self, dealt: DealtPass, seeds: EpochSeeds, epoch: int, cycle: int, number: int, followed: bool
    ) -> tuple[LoaderPass, IndexQueue]:
        context = self._context
        seed = derive_seed(seeds.seed, "fetch", context.rank)
        # Validations compare like with like, so they have the same augmentation in every epoch.
        key = derive_seed(seed, epoch if context.stage == "train" else 0, cycle)
        settings = PassSettings(
            seed=derive_seed(
                seed, epoch if context.stage == "train" or context.seeds.version == 1 else 0, cycle, "workers"
            ),
            lasting_seed=seed,
            epoch_seed=self.listeners.seed,
            epoch_calls=self.listeners.calls(),
            epochs_told=self.listeners.times_told,
            generator_keys={
                path: derive_seed(each, epoch, cycle, context.rank) for path, each in seeds.dataset_digests.items()
            },
            spares=dealt.spares,
        )
        queue = IndexQueue(dealt.plans, key, number, self.order.is_computed, followed)
        return LoaderPass(settings, self.listeners.parts, queue.requests), queue

    def take(self) -> LoaderPass:
        return super().take() if self._spare_epoch is None else self.spare()

    def spare(self) -> LoaderPass:
        """Beside the Trainer's evaluation it has equal batches on all ranks, as on stock Lightning."""
        order, opens, pads = self.order, self.shows_opening, self._evaluates and not self._context.own_loop
        epoch, cycle = order.epoch if self._spare_epoch is None else self._spare_epoch, -self._spares
        self._spares += 1
        dealt = order.deal_spare(epoch, cycle, Tail.PAD if pads and not opens else order.tail)
        if pads and opens:
            dealt = dealt._replace(plans=cut_again(dealt.plans, order.layout, fill))
        return self.link(dealt, epoch, cycle, followed=False)[0]
