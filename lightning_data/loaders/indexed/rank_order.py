"""The global order of one indexable loader, and this rank's share of it."""

import copy
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, tee
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from lightning_data.loaders.context import Context
from lightning_data.loaders.epoch_calls import EpochListeners
from lightning_data.loaders.indexed.index_source import IndexSource
from lightning_data.loaders.indexed.orders import ComputedSampler, computed_order, is_torchs, order_key
from lightning_data.loaders.indexed.sampler_run import SamplerRun
from lightning_data.loaders.position import Position
from lightning_data.loaders.samplers.base import SeededSampler, is_stateless
from lightning_data.loaders.seeds import EpochSeeds
from lightning_data.objects.copies import trial_copy
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.parts import follows_epochs, samplers_in
from lightning_data.order.dealing import count_steps, deal
from lightning_data.order.keys import derive_seed
from lightning_data.order.layout import BatchPlan, Layout, Tail, is_batch
from lightning_data.order.tails import opening_size
from lightning_data.workers.errors import plain_index

_PREFIX_INDICES, _PREFIX_BATCHES = 1024, 16  # what ranks compare
_HEAD = 8  # entries by which a resumed pass is recognised
_CYCLE_EPOCHS = 1_000_003
_COMPARABLE = 10**6


class DealtPass(NamedTuple):
    plans: Iterator[BatchPlan]
    head: int | None = None  # a digest of the order's first entries, if a sampler draws them
    run: SamplerRun | None = None
    spares: Sequence[Any] = ()  # the order's first entries, to take the place of bad samples


class RankOrder:
    """Owns the epoch that the order follows, which the user may set through the loader's sampler."""

    def __init__(self, source: IndexSource, dataset: object, decoy: object, context: Context) -> None:
        self.source, self._dataset, self._decoy, self._context = source, dataset, decoy, context
        self.sampler, self.batcher = source.sampler, source.batcher
        if context.overfit and isinstance(self.sampler, RandomSampler):
            self.sampler = SequentialSampler(self.sampler.data_source)
        self.tail = Tail.PAD if context.pad else Tail.RAGGED if context.stage == "predict" else Tail.LEVEL
        self.is_computed = computed_order(self.sampler) is not None
        self.seeded = [part for part in samplers_in(self.sampler) if isinstance(part, SeededSampler)]
        self.layout = self._whole_layout()
        self.ignored = False
        self.spares = 0  # entries that each pass keeps as such
        self.epoch, self.seeds = context.epoch, EpochSeeds(0)
        self._first_run: SamplerRun | None = None  # of the epoch; it has seen `set_epoch`
        self._reshuffles: bool | None = None
        self.listeners = EpochListeners(context.epoch_calls)
        self.listeners.watch(samplers_in(decoy, source.whole))

    def _whole_layout(self) -> Layout:
        batcher, context = self.batcher, self._context
        if batcher is None:
            return Layout(batching=False, divisible=self.source.slot == "batch_sampler")
        # Predictions can be put in order only if ranks take the batches of one device. `drop_last` promises full ones.
        gathers = context.stage == "predict" and context.options.gather_predictions
        in_groups = isinstance(self.sampler, ComputedSampler) and self.sampler.in_groups
        blocks = not context.pad and (gathers or batcher.drop_last or in_groups)
        laid_out = self.sampler.in_runs if isinstance(self.sampler, ComputedSampler) else not is_torchs(self.sampler)
        grouped = in_groups or (context.stage == "train" and laid_out)
        return Layout(width=batcher.batch_size, drop_last=batcher.drop_last, blocks=blocks, grouped=grouped)

    def deal_to(self, rank: int, replicas: int) -> None:
        self.layout = replace(self.layout, rank=rank, replicas=replicas)

    def leave_whole(self) -> None:
        """The loader has been seen not to use its sampler."""
        self.deal_to(0, 1)
        self.ignored = True

    @property
    def dealt(self) -> bool:
        """Ranks take their shares of one order."""
        return self.layout.replicas > 1

    @property
    def split_on_stock(self) -> bool:
        """Whether stock Lightning would put a `DistributedSampler` in, as it does under DDP on one device."""
        context = self._context
        return context.distributed and context.split and context.replicas == 1 and self.distributed_sampler is None

    @property
    def distributed_sampler(self) -> Any:
        return next((part for part in samplers_in(self.source.whole) if isinstance(part, DistributedSampler)), None)

    def entries(self) -> int | None:
        order = computed_order(self.sampler)
        return self._new_run(self.sampler, 0).length() if order is None else order.length

    def steps(self, start: int = 0) -> int | None:
        entries = self.entries()
        return None if entries is None else count_steps(max(entries - start, 0), self.layout, self.tail)

    @property
    def has_opening(self) -> bool:
        """Whether a pass takes one step more than `steps` says."""
        entries = self.entries() if self.tail is Tail.LEVEL else None
        return entries is not None and bool(opening_size(entries, self.layout, self.tail))

    def use_seeds(self, seeds: EpochSeeds) -> None:
        """Also follows a batch size that the user has set on the batch sampler."""
        if seeds != self.seeds:
            self._first_run = None
        self.seeds = seeds
        self._seed_ours(self.sampler, 0)
        self.layout = replace(self._whole_layout(), rank=self.layout.rank, replicas=self.layout.replicas)

    def start_epoch(self, epoch: int) -> None:
        self.listeners.watch(samplers_in(self._decoy, self.source.whole))
        self._context.epoch_calls.epoch_starts([self, *self.listeners.parts])
        if self._context.epoch_calls.of_user(self) is None:
            self._set_epoch(epoch)

    def set_users_epoch(self, epoch: int) -> None:
        """Through a stand-in for the sampler."""
        self._context.epoch_calls.forget(self.listeners.parts)
        self._context.epoch_calls.note(self, epoch)
        self._set_epoch(epoch)

    def _set_epoch(self, epoch: int) -> None:
        self.epoch, self._reshuffles = epoch, None
        self._first_run = self._new_run(self.sampler, 0)
        self._tell(self._first_run, self.listeners.parts, 0 if self._fixed else epoch)

    @property
    def _fixed(self) -> bool:
        return self._context.overfit

    def _tell(self, run: SamplerRun, samplers: list[Any], epoch: int) -> None:
        if listeners := list(filter(follows_epochs, samplers)):
            with run.isolated():
                ours = [each for each in listeners if isinstance(each, SeededSampler) and self._evaluates]
                self._context.epoch_calls.call_set_epoch(ours, 0)
                self._context.epoch_calls.call_set_epoch(
                    [each for each in listeners if all(each is not o for o in ours)], epoch
                )

    @property
    def _evaluates(self) -> bool:
        """Our samplers then give the same samples each time, so that validations compare like with like."""
        return self._context.stage != "train"

    def _new_run(self, sampler: Any, cycle: int, epoch: int | None = None) -> SamplerRun:
        when = (0, 0) if self._fixed else (self.epoch if epoch is None else epoch, cycle)
        self._seed_ours(sampler, when[1])
        return SamplerRun(sampler, order_key(self.seeds.seed, *when), self.seeds.for_sampler(*when))

    def _seed_ours(self, sampler: Any, cycle: int) -> None:
        for number, part in enumerate(samplers_in(sampler) if self.seeded else ()):
            if isinstance(part, SeededSampler):
                part._follow(derive_seed(self.seeds.lasting, number, cycle), derive_seed(str(self.seeds.states), cycle))

    def prefix(self) -> int:
        """A digest of how the order begins, taken from a copy of the sampler."""
        if isinstance(self.sampler, Iterator) and not hasattr(self.sampler, "__dict__"):
            self.sampler, twin = tee(self.sampler)
            return self._prefix_of(self._new_run(twin, 0))
        with suppress(ValueError, UserWarning), warnings.catch_warnings():  # it writes to its arrays, or torch might
            warnings.simplefilter("error", UserWarning)
            return self._prefix_of(self._trial_run(self.epoch, lean=True))
        return self._prefix_of(self._trial_run(self.epoch))

    def _prefix_of(self, run: SamplerRun) -> int:
        count = _PREFIX_BATCHES if self.layout.divisible else _PREFIX_INDICES
        return fingerprint([run.length(), *islice(run.entries(count), count)])

    def _trial_run(self, epoch: int, lean: bool = False) -> SamplerRun:
        twin = trial_copy(self.sampler, self._dataset, self.seeds.held, lean)
        run = self._new_run(twin, 0)
        self._tell(run, samplers_in(twin), epoch)
        return run

    def next_run(self, cycle: int) -> SamplerRun:
        run, self._first_run = self._first_run, None
        if run is None or cycle:
            run = self._new_run(self.sampler, cycle)
        else:
            self._seed_ours(self.sampler, 0)  # another loader may have the same
        by_user = any(map(self._context.epoch_calls.of_user, (self, *self.listeners.parts)))
        if cycle and not by_user and self._reshuffles_by_epoch():
            self._tell(run, samplers_in(self.source.whole), self.epoch + cycle * _CYCLE_EPOCHS)
        return run

    def deal(self, position: Position, tail: Tail, lazy: bool = False, eager: bool = False) -> DealtPass:
        """The steps from a position on.

        A ``lazy`` pass asks its sampler only when a batch is due, and an ``eager`` one draws all of it at once.
        """
        start = position.entries or 0
        if self.is_computed:
            return self._deal_computed(self.epoch, position.cycle, tail, start)
        run = self.next_run(position.cycle)
        length = run.length() if lazy else None
        spares, entries = self._with_spares(run)
        known = position.head if position.batches else None
        head, digest = _head(entries, _HEAD if length is None else min(_HEAD, self.layout.span), known)
        order = chain(head, list(entries) if eager and run.length() is not None else entries)
        if position.restored_by_user and known not in (None, digest):  # it begins where the checkpoint was taken
            plans = (plan._replace(end=plan.end + start) for plan in deal(order, self.layout, tail, 0, length))
            return DealtPass(plans, known, run, spares)
        return DealtPass(deal(order, self.layout, tail, start, length), digest, run, spares)

    def _with_spares(self, run: SamplerRun) -> tuple[list[Any], Iterator[Any]]:
        entries = run.entries(self.layout.span)
        first = list(islice(entries, min(self.spares, _PREFIX_BATCHES) if self.layout.divisible else self.spares))
        if first and (self.layout.divisible or is_batch(first[0])):
            return [plain_index(list(batch)) for batch in first[:_PREFIX_BATCHES]], chain(first, entries)
        return plain_index(first), chain(first, entries)

    def _deal_whole(self, run: SamplerRun, tail: Tail) -> DealtPass:
        spares, entries = self._with_spares(run)
        return DealtPass(deal(entries, self.layout, tail), spares=spares)

    def deal_spare(self, epoch: int, cycle: int, tail: Tail) -> DealtPass:
        """For code that iterates the loader by itself, beside the epoch's own pass."""
        if self.is_computed:
            return self._deal_computed(epoch, cycle, tail, 0)
        return self._deal_whole(self._new_run(self.sampler, cycle, epoch), tail)

    @property
    def is_known_ahead(self) -> bool:
        """Whether a later epoch's order can be made without running code of the user's."""
        return self.is_computed or (not self.seeds.held and all(map(is_stateless, samplers_in(self.sampler))))

    def deal_ahead(self, epoch: int, seeds: EpochSeeds, tail: Tail) -> DealtPass:
        """A later epoch's steps, as they will be unless the user changes something."""
        later = copy.copy(self)
        later.epoch, later.seeds = epoch, seeds
        if self.is_computed:
            return later._deal_computed(epoch, 0, tail, 0)
        return self._deal_whole(later._trial_run(0 if self._fixed else epoch), tail)

    def _deal_computed(self, epoch: int, cycle: int, tail: Tail, start: int) -> DealtPass:
        seed, when = self.seeds.seed, (0 if self.seeds.drawn else epoch, cycle)
        if isinstance(self.sampler, SeededSampler):
            by_user = self._context.epoch_calls.of_user(self.sampler) is not None
            seed, when = self.seeds.lasting, (self.sampler.epoch if by_user else 0 if self._evaluates else epoch, cycle)
        order = computed_order(self.sampler, seed, *((0, 0) if self._fixed else when))
        assert order is not None
        spares = order.at(np.arange(min(self.spares, order.length), dtype=np.int64)).tolist() if self.spares else []
        return DealtPass(deal(order, self.layout, tail, start), spares=spares)

    def _reshuffles_by_epoch(self) -> bool:
        """Whether a made-up epoch gives a cycled loader a new order and changes nothing else, as for a curriculum."""
        if self._reshuffles is None:
            others = (part for part in samplers_in(self.source.whole) if not isinstance(part, SeededSampler))
            listens = any(map(follows_epochs, others)) and not self._fixed  # ours get a new seed
            self._reshuffles = listens and (self.distributed_sampler is not None or self._only_reorders())
        return self._reshuffles

    def _only_reorders(self) -> bool:
        def contents(epoch: int) -> Counter[Any]:
            entries = islice(self._trial_run(epoch).entries(_PREFIX_INDICES), _COMPARABLE)
            return Counter(map(str, chain.from_iterable(entries) if self.layout.divisible else entries))

        try:
            return contents(self.epoch) == contents(self.epoch + _CYCLE_EPOCHS)
        except (LookupError, ValueError, OverflowError, OSError):  # the sampler knows no such epoch
            return False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_first_run": None}


def _head(entries: Iterator[Any], size: int, known: int | None) -> tuple[list[Any], int]:
    """The first entries and their digest, or ``known`` if that is the digest of any few of them."""
    head = list(islice(entries, size))
    for count in range(1, _HEAD + 1) if known is not None else ():
        head += islice(entries, max(count - len(head), 0))
        if (digest := fingerprint(head[:count])) == known:
            return head, digest
    return head, fingerprint(head)
