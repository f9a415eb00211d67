"""Describes the global order of one indexable loader, and deals this rank's share of it.

A `RankOrder` never changes. The epoch and its seeds come with each call, so one position always gives the same steps.
Only a `MixSampler`'s pass also depends on where training left the pass before it.
"""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice, tee
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from lightning_data.loaders.context import Context
from lightning_data.loaders.indexed.index_source import IndexSource, index_source
from lightning_data.loaders.indexed.orders import ComputedSampler, computed_order, has_torch_iter, order_key
from lightning_data.loaders.indexed.sampler_run import SamplerRun
from lightning_data.loaders.position import Position
from lightning_data.loaders.rank_copy import overrides_get_iterator
from lightning_data.loaders.samplers.base import SeededSampler, is_stateless
from lightning_data.loaders.samplers.length_batch_sampler import LengthBatchSampler
from lightning_data.loaders.samplers.mix_progress import WHOLE, MixProgress
from lightning_data.loaders.samplers.mix_sampler import MixSampler
from lightning_data.loaders.seeds import EpochSeeds, SamplerStart
from lightning_data.objects.copies import shallow_copy, trial_copy
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.parts import follows_epochs, overrides_iter, samplers_in
from lightning_data.order.dealing import count_steps, deal
from lightning_data.order.keys import derive_seed
from lightning_data.order.layout import BatchPlan, Layout, Tail, is_batch
from lightning_data.order.tails import opening_size
from lightning_data.workers.errors import plain_index

_PREFIX_INDICES, _PREFIX_BATCHES = 1024, 16  # how much of an order's beginning the ranks compare
_HEAD = 8  # entries by which a resumed pass is recognised
_CYCLE_EPOCHS = 1_000_003  # added to the sampler's epoch for each further pass of a cycled loader
_COMPARABLE = 10**6  # the most entries that `_only_reorders` compares


class DealtPass(NamedTuple):
    """Holds this rank's steps of one pass."""

    plans: Iterator[BatchPlan]
    head: int | None = None  # a digest of the order's first entries, if a sampler draws them
    run: SamplerRun | None = None
    spares: Sequence[Any] = ()  # the order's first entries, to take the place of bad samples


@dataclass(frozen=True, eq=False)
class RankOrder:
    source: IndexSource
    dataset: Any
    context: Context
    sampler: Any  # that yields the entries
    batcher: Any  # that says how many of them make a batch, or None if each is one
    rank: int = 0  # 0 of 1 where the order is left whole
    replicas: int = 1
    spares: int = 0  # entries that each pass keeps, to take the place of bad samples
    ignored: bool = False  # the loader has been seen not to use its sampler
    progress: MixProgress | None = None  # if its `MixSampler` goes on from what was trained on
    _reshuffles: dict[int, bool] = field(default_factory=dict)  # the latest answer of `_reshuffles_by_epoch`

    @classmethod
    def of(cls, loader: DataLoader[Any], context: Context) -> "RankOrder":
        """Returns the whole order, which is not yet dealt to ranks."""
        source = index_source(loader)
        order = cls(source, loader.dataset, context, source.sampler, source.batcher)
        if context.overfit and isinstance(source.sampler, RandomSampler):
            order = replace(order, sampler=SequentialSampler(source.sampler.data_source))
        plain = not overrides_iter(loader) and not overrides_get_iterator(loader)
        if plain and order.split_on_stock and source.batcher is not None:  # it will get a stand-in for its sampler
            order = replace(order, batcher=shallow_copy(source.batcher))
        return order

    def copyable(self) -> "RankOrder":
        """Returns the order with a sampler that `prefix` can copy, which a generator is not."""
        bare = isinstance(self.sampler, Iterator) and not hasattr(self.sampler, "__dict__")
        return replace(self, sampler=tee(self.sampler, 1)[0]) if bare else self

    # What it is.

    @cached_property
    def is_computed(self) -> bool:
        return computed_order(self.sampler) is not None

    @cached_property
    def our_samplers(self) -> list[SeededSampler[Any]]:
        """Our own samplers in it, inner ones first."""
        return [part for part in samplers_in(self.sampler) if isinstance(part, SeededSampler)]

    @cached_property
    def distributed_sampler(self) -> Any:
        """The user's own `DistributedSampler` in it, or None."""
        return next((part for part in samplers_in(self.source.whole) if isinstance(part, DistributedSampler)), None)

    @property
    def dealt(self) -> bool:
        """Whether the ranks take their shares of one order."""
        return self.replicas > 1

    @property
    def split_on_stock(self) -> bool:
        """Whether stock Lightning would put a `DistributedSampler` in, as it does under DDP on one device."""
        context = self.context
        return context.distributed and context.split and context.replicas == 1 and self.distributed_sampler is None

    @property
    def layout(self) -> Layout:
        """How entries become batches. It follows a batch size that the user sets on the batch sampler."""
        batcher, context, sampler = self.batcher, self.context, self.sampler
        if batcher is None:
            return Layout(self.rank, self.replicas, batching=False, divisible=self.source.slot == "batch_sampler")
        # Predictions can be put in order only if ranks take the batches of one device. `drop_last` promises full ones.
        gathers = context.stage == "predict" and context.options.gather_predictions
        in_groups = isinstance(sampler, ComputedSampler) and sampler.in_groups
        laid_out = sampler.in_runs if isinstance(sampler, ComputedSampler) else not has_torch_iter(sampler)
        return Layout(
            self.rank,
            self.replicas,
            batcher.batch_size,
            drop_last=batcher.drop_last,
            blocks=not context.pad and (gathers or batcher.drop_last or in_groups),
            grouped=in_groups or (context.stage == "train" and laid_out),
        )

    @property
    def depends_on_past(self) -> bool:
        """Whether the sampler may change as it runs, say by shuffling a list in place."""
        plain = (Sequence, np.ndarray, torch.Tensor)
        parts = () if self.is_computed else samplers_in(self.sampler)
        return any(isinstance(part, Iterator) or not (is_stateless(part) or isinstance(part, plain)) for part in parts)

    def is_known_ahead(self, seeds: EpochSeeds) -> bool:
        """Returns whether a later epoch's order can be made without running code of the user's."""
        return self.is_computed or (not seeds.held and all(map(is_stateless, samplers_in(self.sampler))))

    # How long it is.

    def entries(self, seeds: EpochSeeds) -> int | None:
        order = computed_order(self.sampler)
        return self._new_run(self.sampler, seeds, 0).length() if order is None else order.length

    def steps(self, seeds: EpochSeeds, tail: Tail, start: int = 0) -> int | None:
        entries = self.entries(seeds)
        return None if entries is None else count_steps(max(entries - start, 0), self.layout, tail)

    def has_opening(self, seeds: EpochSeeds, tail: Tail) -> bool:
        """Returns whether a pass has an opening step, which `steps` does not count."""
        entries = self.entries(seeds) if tail is Tail.EQUAL_STEPS else None
        return entries is not None and bool(opening_size(entries, self.layout, tail))

    # Running its sampler.

    def call_set_epoch(self, samplers: list[Any], seeds: EpochSeeds, epoch: int, by_user: bool) -> SamplerStart:
        """Calls ``set_epoch`` under the first pass's random states, and returns those that the pass starts with."""
        run = self._new_run(self.sampler, replace(seeds, sampler=SamplerStart(epoch)), 0)
        self._call_set_epoch(run, samplers, 0 if self.context.overfit and not by_user else epoch)
        return run.as_start(epoch)

    def _call_set_epoch(self, run: SamplerRun, samplers: list[Any], epoch: int) -> None:
        """Calls ``set_epoch`` on the samplers. In evaluation ours stay in epoch 0, so that validations are alike."""
        listeners, calls = list(filter(follows_epochs, samplers)), self.context.epoch_calls
        fixed = [each for each in listeners if isinstance(each, SeededSampler) and self.context.stage != "train"]
        if listeners:
            with run.isolated():
                calls.call_set_epoch(fixed, 0)
                others = [each for each in listeners if all(each is not ours for ours in fixed)]
                calls.call_set_epoch(others, epoch)

    def seed_our_samplers(self, sampler: Any, seeds: EpochSeeds, cycle: int) -> None:
        for number, part in enumerate(samplers_in(sampler) if self.our_samplers else ()):
            if isinstance(part, SeededSampler):
                seed, own_cycle = self._place(part, seeds, part.epoch, cycle)
                part._follow(derive_seed(seed, number, own_cycle), derive_seed(str(seeds.states), cycle))

    def _place(self, part: Any, seeds: EpochSeeds, epoch: int, cycle: int, entry: int = 0) -> tuple[int, int]:
        """Tells a `MixSampler` where a pass begins. Returns the seed and the cycle that the part's order follows."""
        progress = self.progress
        if isinstance(part, MixSampler):
            mix = None if progress is None else progress.mix_at(part._mix, epoch, cycle, entry)
            part._place(mix, self.context.mixes_as_format_2)
            if progress is not None:
                return progress.seed_and_cycle(seeds.lasting, cycle)
        return seeds.lasting, cycle

    def begin_mix(self, position: Position, counted: bool) -> None:
        """Enters a pass in the progress. If it is ``counted`` batch by batch, only what is taken of it counts."""
        if self.progress is None:
            return
        mixer, seeds = next(part for part in self.our_samplers if isinstance(part, MixSampler)), position.seeds
        epoch, entry = (seeds.sampler.epoch, position.entries or 0) if self.is_computed else (mixer.epoch, 0)
        self.progress.begin((position.epoch, position.cycle), mixer._mix, epoch, entry, seeds.lasting)
        if counted:
            self.seed_our_samplers(self.sampler, seeds, position.cycle)
            self.progress.count_by(_entry_starts(self.sampler, mixer))
            self.progress.reach((position.epoch, position.cycle), position.entries)

    def after_pass(self, position: Position, tail: Tail, most: int | None) -> "RankOrder":
        """Returns the order as it will be if the pass goes from a position to its end, or for ``most`` steps."""
        if self.progress is None:
            return self
        start, layout = position.entries or 0, self.layout
        left = layout.usable(max((self.entries(position.seeds) or 0) - start, 0), tail)
        end = start + (left if most is None else min(left, most * layout.span))
        return replace(self, progress=self.progress.expecting((position.epoch, position.cycle), end))

    def _new_run(self, sampler: Any, seeds: EpochSeeds, cycle: int) -> SamplerRun:
        epoch, cycle = (0, 0) if self.context.overfit else (seeds.sampler.epoch, cycle)
        self.seed_our_samplers(sampler, seeds, cycle)
        return SamplerRun(sampler, order_key(seeds.seed, epoch, cycle), seeds.for_sampler(epoch, cycle))

    def run_of(self, seeds: EpochSeeds, cycle: int) -> SamplerRun:
        """Returns a run of the user's sampler for one of an epoch's passes."""
        run = self._new_run(self.sampler, seeds, cycle)
        if not cycle:
            run.go_on_from(seeds.sampler)
        elif not seeds.sampler.by_user and self._reshuffles_by_epoch(seeds):
            self._call_set_epoch(run, samplers_in(self.source.whole), seeds.sampler.epoch + cycle * _CYCLE_EPOCHS)
        return run

    def _trial_run(self, seeds: EpochSeeds, epoch: int, lean: bool = False) -> SamplerRun:
        """Returns a run of a copy of the sampler, which has been told ``epoch``."""
        twin = trial_copy(self.sampler, self.dataset, seeds.held, lean)
        run = self._new_run(twin, seeds, 0)
        self._call_set_epoch(run, samplers_in(twin), 0 if self.context.overfit else epoch)
        self.seed_our_samplers(twin, seeds, 0)
        return run

    def prefix(self, seeds: EpochSeeds) -> int:
        """Returns a digest of how the order begins, taken from a copy of the sampler."""

        def digest(lean: bool) -> int:
            run = self._trial_run(seeds, seeds.sampler.epoch, lean)
            count = _PREFIX_BATCHES if self.layout.divisible else _PREFIX_INDICES
            return fingerprint([run.length(), *islice(run.entries(count), count)])

        with suppress(ValueError, UserWarning), warnings.catch_warnings():  # it writes to its arrays, or torch might
            warnings.simplefilter("error", UserWarning)
            return digest(lean=True)
        return digest(lean=False)

    def _reshuffles_by_epoch(self, seeds: EpochSeeds) -> bool:
        """Returns whether a cycled loader may get a made-up epoch: it must only reorder, unlike a curriculum."""
        if (epoch := seeds.sampler.epoch) not in self._reshuffles:
            others = (part for part in samplers_in(self.source.whole) if not isinstance(part, SeededSampler))
            listens = any(map(follows_epochs, others)) and not self.context.overfit  # ours get a new seed
            self._reshuffles.clear()
            self._reshuffles[epoch] = listens and (self.distributed_sampler is not None or self._only_reorders(seeds))
        return self._reshuffles[epoch]

    def _only_reorders(self, seeds: EpochSeeds) -> bool:
        def contents(epoch: int) -> Counter[Any]:
            entries = islice(self._trial_run(seeds, epoch).entries(_PREFIX_INDICES), _COMPARABLE)
            return Counter(map(str, chain.from_iterable(entries) if self.layout.divisible else entries))

        try:
            return contents(seeds.sampler.epoch) == contents(seeds.sampler.epoch + _CYCLE_EPOCHS)
        except (LookupError, ValueError, OverflowError, OSError):  # the sampler knows no such epoch
            return False

    # Dealing it.

    def deal(self, position: Position, tail: Tail, lazy: bool = False, eager: bool = False) -> DealtPass:
        """Returns this rank's steps from a position on.

        A ``lazy`` pass asks its sampler only when a batch is due, and an ``eager`` one draws all of it at once.
        """
        start, layout = position.entries or 0, self.layout
        if self.is_computed:
            return self._deal_computed(position.seeds, position.cycle, tail, start)
        run = self.run_of(position.seeds, position.cycle)
        length = run.length() if lazy else None
        spares, entries = self._with_spares(run)
        known = position.head if position.batches else None
        head, digest = _head(entries, _HEAD if length is None else min(_HEAD, layout.span), known)
        order = chain(head, list(entries) if eager and run.length() is not None else entries)
        if position.restored_by_user and known not in (None, digest):  # it begins where the checkpoint was taken
            plans = (plan._replace(end=plan.end + start) for plan in deal(order, layout, tail, 0, length))
            return DealtPass(plans, known, run, spares)
        return DealtPass(deal(order, layout, tail, start, length), digest, run, spares)

    def deal_whole(self, seeds: EpochSeeds, cycle: int, tail: Tail, on_a_copy: bool = False) -> DealtPass:
        """Returns all steps of a pass that has no position: an extra pass, or a guess that is made ``on_a_copy``."""
        if self.is_computed:
            return self._deal_computed(seeds, cycle, tail, 0)
        run = self._trial_run(seeds, seeds.sampler.epoch) if on_a_copy else self._new_run(self.sampler, seeds, cycle)
        spares, entries = self._with_spares(run)
        return DealtPass(deal(entries, self.layout, tail), spares=spares)

    def _with_spares(self, run: SamplerRun) -> tuple[list[Any], Iterator[Any]]:
        layout = self.layout
        entries = run.entries(layout.span)
        first = list(islice(entries, min(self.spares, _PREFIX_BATCHES) if layout.divisible else self.spares))
        if first and (layout.divisible or is_batch(first[0])):
            return [plain_index(list(batch)) for batch in first[:_PREFIX_BATCHES]], chain(first, entries)
        return plain_index(first), chain(first, entries)

    def _deal_computed(self, seeds: EpochSeeds, cycle: int, tail: Tail, start: int) -> DealtPass:
        seed, epoch = seeds.seed, seeds.sampler.epoch
        if isinstance(self.sampler, SeededSampler):
            epoch = epoch if self.context.stage == "train" or seeds.sampler.by_user else 0
            seed, cycle = self._place(self.sampler, seeds, epoch, cycle, start)
        elif seeds.drawn:
            epoch = 0
        order = computed_order(self.sampler, seed, *((0, 0) if self.context.overfit else (epoch, cycle)))
        assert order is not None
        spares = order.at(np.arange(min(self.spares, order.length), dtype=np.int64)).tolist() if self.spares else []
        return DealtPass(deal(order, self.layout, tail, start), spares=spares)


def _entry_starts(sampler: Any, mixer: MixSampler) -> Any:
    """Returns the samples of a mix that come before each of the sampler's entries, if those keep its order."""
    if sampler is mixer:
        return range(2**62)
    if type(sampler) is BatchSampler and sampler.sampler is mixer:
        return range(0, len(mixer), sampler.batch_size)
    if isinstance(sampler, LengthBatchSampler) and (order := sampler._kept_order()) is not None:
        return sampler._starts(order)
    return WHOLE


def _head(entries: Iterator[Any], size: int, known: int | None) -> tuple[list[Any], int]:
    """Returns the first entries and their digest, or ``known`` if that is the digest of any few of them."""
    head = list(islice(entries, size))
    for count in range(1, _HEAD + 1) if known is not None else ():
        head += islice(entries, max(count - len(head), 0))
        if known is not None and known in (fingerprint(head[:count]), fingerprint(head[:count], version=2)):
            return head, known
    return head, fingerprint(head)
