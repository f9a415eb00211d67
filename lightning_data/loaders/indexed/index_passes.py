"""Turns an order into the passes that a rank's copy of a loader serves."""

from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from lightning_data.loaders.epoch_calls import EpochListeners
from lightning_data.loaders.indexed.index_queue import IndexQueue
from lightning_data.loaders.indexed.rank_order import DealtPass, RankOrder
from lightning_data.loaders.passes import Passes
from lightning_data.loaders.position import Position
from lightning_data.loaders.rank_copy import overrides_get_iterator
from lightning_data.loaders.samplers.base import SeededSampler
from lightning_data.loaders.seeds import EpochSeeds, LoaderSeeds, SamplerStart
from lightning_data.objects.parts import overrides_iter, samplers_in
from lightning_data.order.layout import Tail
from lightning_data.order.tails import cut_again, fill
from lightning_data.workers.config import LoaderPass, PassSettings


class IndexPasses(Passes):
    """Makes an indexable loader's passes, and holds its changing state: the epoch and seeds of its samplers.

    The user's code sees that epoch through the rank's copy, in ``len`` and in its stand-in for the sampler, and may set
    another there. A position takes it along from `take_seeds`, and from then on depends on nothing here.
    """

    def __init__(self, loader: DataLoader[Any], order: RankOrder, listeners: EpochListeners, seeds: EpochSeeds) -> None:
        super().__init__(listeners)
        self.order, self.seeds, self.tail = order, seeds, order.context.tail
        self.hides_states = overrides_get_iterator(loader)  # such a loader saves its samplers, whose position is ours
        self._context, self._loader_sampler = order.context, loader.sampler
        self._samplers = EpochListeners(order.context.epoch_calls)
        self._samplers.watch(samplers_in(self._loader_sampler, order.source.whole))
        self._evaluates = order.context.stage in ("val", "test") and not overrides_iter(loader)
        self._extra_passes = 0  # calls of `extra_pass` since the epoch began
        self._runs_on = False
        order.seed_our_samplers(order.sampler, seeds, 0)

    def run_on(self) -> None:
        """Lets passes follow one another without regard to epochs, for a loader whose epochs are windows on them."""
        self._runs_on = True

    def leave_whole(self) -> None:
        """Stops dealing the order out, as the loader has been seen not to use its sampler."""
        self.order = replace(self.order, rank=0, replicas=1, ignored=True)

    def cut_tails(self, tail: Tail) -> None:
        """Makes the loader's length that of passes whose last step is cut in this way."""
        self.tail = tail

    # The samplers' epoch.

    def read_seeds(self, seeds: LoaderSeeds) -> None:
        self.use_seeds(seeds.read())

    def use_seeds(self, new: EpochSeeds) -> None:
        start = self.seeds.sampler
        self.seeds = replace(new, sampler=start if new == self.seeds else SamplerStart(start.epoch))
        self.order.seed_our_samplers(self.order.sampler, new, 0)

    def start_epoch(self, epoch: int) -> None:
        calls = self._context.epoch_calls
        if not self._runs_on:
            self._extra_passes = 0
        self._samplers.watch(samplers_in(self._loader_sampler, self.order.source.whole))
        calls.epoch_starts([self, *self._samplers.parts])
        if calls.of_user(self) is None:
            self._call_set_epoch(epoch, by_user=False)

    def set_users_epoch(self, epoch: int) -> None:
        """Serves ``loader.sampler.set_epoch`` on the rank's copy."""
        self._context.epoch_calls.forget(self._samplers.parts)
        self._context.epoch_calls.note(self, epoch)
        self._call_set_epoch(epoch, by_user=True)

    def _call_set_epoch(self, epoch: int, by_user: bool) -> None:
        start = self.order.call_set_epoch(self._samplers.parts, self.seeds, epoch, by_user)
        self.seeds = replace(self.seeds, sampler=start)

    def with_users_epoch(self, seeds: EpochSeeds) -> EpochSeeds:
        """Returns the seeds with the epoch that the user's code has set on a sampler, if it has set one."""
        of_user, sampler = self._context.epoch_calls.of_user, self.order.sampler
        if not any(map(of_user, (self, *self._samplers.parts))):
            return seeds
        told_directly = self.order.is_computed and isinstance(sampler, SeededSampler) and of_user(sampler)
        epoch = sampler.epoch if told_directly else self.seeds.sampler.epoch
        return replace(seeds, sampler=seeds.sampler._replace(epoch=epoch, by_user=True))

    def take_seeds(self) -> EpochSeeds:
        """Returns the seeds for the epoch's position, and forgets the random states that ``set_epoch`` has left."""
        seeds = self.with_users_epoch(self.seeds)
        self.seeds = replace(self.seeds, sampler=SamplerStart(self.seeds.sampler.epoch))
        return seeds

    # The length that the rank's copy shows.

    def entries(self) -> int | None:
        return self.order.entries(self.seeds)

    def order_steps(self, start: int = 0) -> int | None:
        return self.order.steps(self.seeds, self.tail, start)

    @property
    def shows_opening(self) -> bool:
        """Whether the loader's length counts an opening step. It must, since users divide their sums by it."""
        return self._evaluates and self.order.has_opening(self.seeds, self.tail)

    def steps(self) -> int | None:
        steps = self.order_steps()
        return steps + 1 if steps and self.shows_opening else steps

    # The passes.

    def settings_and_queue(self, dealt: DealtPass, at: Position, followed: bool) -> tuple[PassSettings, IndexQueue]:
        """Returns what workers must know of a pass, and its requests from ``at`` on, each with its seed."""
        context, seeds = self._context, at.seeds
        # Validations compare like with like, so they have the same augmentation in every epoch.
        epoch = at.epoch if context.stage == "train" else 0
        settings = PassSettings(
            seed=seeds.for_workers(context.rank, at.epoch if context.seeds.version == 1 else epoch, at.cycle),
            lasting_seed=seeds.for_lasting_workers(context.rank),
            epoch_seed=self.listeners.seed,
            epoch_calls=self.listeners.calls(),
            epoch_call_count=self.listeners.call_count,
            generator_keys=seeds.for_dataset_generators(context.rank, at.epoch, at.cycle),
            spares=dealt.spares,
        )
        key = seeds.for_batches(context.rank, epoch, at.cycle)
        return settings, IndexQueue(dealt.plans, key, at.batches, self.order.is_computed, followed)

    def _untracked_pass(self, dealt: DealtPass, at: Position) -> LoaderPass:
        settings, queue = self.settings_and_queue(dealt, at, followed=False)
        return LoaderPass(settings, self.listeners.parts, queue.requests)

    def guess(self, order: RankOrder, epoch: int, seeds: EpochSeeds, tail: Tail) -> LoaderPass:
        """Returns a later epoch's pass, as it will be unless the user changes something."""
        seeds = replace(seeds, sampler=SamplerStart(epoch))
        return self._untracked_pass(order.deal_whole(seeds, 0, tail, on_a_copy=True), Position(epoch, seeds=seeds))

    def take(self) -> LoaderPass:
        return self.extra_pass() if self._runs_on else super().take()

    def extra_pass(self) -> LoaderPass:
        """Returns a pass for the user's own iteration. That of a Trainer's evaluation loader is padded, as on stock."""
        opens, pads = self.shows_opening, self._evaluates and not self._context.own_loop
        seeds = replace(self.seeds, sampler=SamplerStart(0)) if self._runs_on else self.with_users_epoch(self.seeds)
        at = Position(seeds.sampler.epoch, -self._extra_passes, seeds=seeds)
        self._extra_passes += 1
        dealt = self.order.deal_whole(seeds, at.cycle, Tail.PAD if pads and not opens else self.tail)
        if pads and opens:
            dealt = dealt._replace(plans=cut_again(dealt.plans, self.order.layout, fill))
        return self._untracked_pass(dealt, at)
