"""One of the user's loaders, ready for this rank: the handle through which epochs read it."""

from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from time import perf_counter
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_data.loaders.context import Context, Split
from lightning_data.loaders.ordering import Ordering
from lightning_data.loaders.rank_copy import RankCopy
from lightning_data.loaders.splitter import Splitter
from lightning_data.objects.parts import (
    Stateful,
    datasets_in,
    follows_epochs,
    has_own_iter,
    is_torch_loader,
    length_of,
    samplers_in,
)
from lightning_data.order.keys import mix
from lightning_data.randomness.global_rng import RngState
from lightning_data.workers.plan import Plan
from lightning_data.workers.pool import stop_workers


class OwnState(NamedTuple):
    """What a loader's ``state_dict`` gave."""

    state: Any
    at: int  # batches into the pass; 0 if it was taken at the end of the pass before
    finished: bool = False  # that pass ran to its end
    random: RngState | None = None


class Position(NamedTuple):
    """How far a loader has been consumed in an epoch. What has only been prefetched does not count."""

    cycle: int = 0
    batches: int = 0  # of this rank, in this cycle
    entries: int | None = 0  # of the global order; None if batches cannot be traced to it
    head: int | None = None  # a digest of how the pass began
    before: int = 0  # batches in earlier passes, for a loader that never starts over
    own: OwnState | None = None
    generators: list[Any] | None = None  # states of those that a stream holds, at the start of the pass
    drifts: bool = False  # the pass before left the stream changed


class Feed:
    def __init__(self, original: Any, context: Context) -> None:
        self.original, self.context, self.tally = original, context, context.tally
        self.loader: Any = original  # this rank's copy, if it has one
        self.outer: Any = original  # what the strategy made of that
        self.ordering: Ordering | None = None
        self.copy: RankCopy | None = None
        self.splitters: list[Splitter] = []
        self.members: list[Feed] = []  # of a combined loader that iterates them itself
        self.plan = Plan(f"{context.name} on rank {context.ranks.rank}", context.options, 0)
        self.seed = 0
        self.shard_seeds = [0, 0]
        self.generator_salt = ""  # set if it shares a generator with an earlier loader
        self.identity: dict[str, Any] = {}  # what must not change between a checkpoint and its resume
        self.epoch = context.epoch
        self.cycle_to: float | None = None  # steps for which it is cycled, if the user asked
        self.continuous = isinstance(original, Iterator) and not isinstance(original, DataLoader | IterableDataset)
        self.start = Position()  # of the next pass
        self.restored = False  # `start` comes from a checkpoint
        self.counters = 0  # a digest of its sampler's or stream's, as built
        self.dataset_counters: int | None = None  # the same of an indexable dataset
        self.user_loads = False  # the user's own code has seen the checkpoint
        self.user_restored = False  # the user's own code has set `counters` from the checkpoint
        self.checked = False  # ranks have compared their first batches
        self.diverged = False  # ranks hold different orders or kinds of loader, so their passes may differ
        self.communicates: bool | None = None  # whether the evaluation step does, once one has run
        self.waiting_since: float | None = None

    @property
    def name(self) -> str:
        return self.context.name

    @property
    def dataset(self) -> Any:
        return getattr(self.loader, "dataset", None)

    @property
    def shown(self) -> Any:
        """What the Trainer's properties give: the user's own loader, where the copy would look no different."""
        return (
            self.original
            if self.copy is not None and self.outer is self.loader and self.copy.looks_alike
            else self.outer
        )

    def reseed(self, seed: int) -> None:
        self.seed = self.plan.seed = seed
        for number, member in enumerate(self.members):
            member.reseed(mix(seed, number))
        if self.ordering is not None:
            self.ordering.seed = seed
            self.ordering.fetch_seed = self.plan.seed = mix(seed, "fetch", self.context.rank)

    @property
    def dealt(self) -> bool:
        """Ranks take their shares of one order."""
        return self.tally.split in (Split.SAMPLES, Split.BATCHES)

    @property
    def predictable(self) -> bool:
        """Each step of the ordering comes out as one batch, so the end is known without reading ahead."""
        if (
            self.ordering is None
            or has_own_iter(self.loader)
            or (self.keeps_own_state and self.context.stage == "train")
        ):
            return False
        if self.outer is self.loader:
            return True
        return not isinstance(self.outer, DataLoader) and length_of(self.outer) in (None, length_of(self.loader))

    @property
    def level(self) -> bool:
        """Ranks cannot run out at different steps, given their lengths."""
        if not self.predictable or self.ordering is None:
            return isinstance(self.outer, Sequence) and not self.diverged
        exact = self.ordering.is_computed or type(self.ordering.sampler) is DistributedSampler
        return (exact or self.dealt) and not self.diverged

    @cached_property
    def keeps_own_state(self) -> bool:
        """Not a loader such as torchdata's on indexable data, whose state is a position that we can seek."""
        return isinstance(self.loader, Stateful) and not self.plan.own_iterator

    @property
    def reads_ahead(self) -> bool:
        """Sized iterables that do not collate may refill one buffer, and Lightning never reads ahead in them."""
        collates = is_torch_loader(self.loader) and (self.loader.batch_size or self.loader.num_workers)
        return bool(collates) or self.ordering is not None or self.length() is None

    def length(self) -> int | None:
        """In steps of the order. The loader's own length also counts an opening step."""
        own = length_of(self.outer)
        own = length_of(self.loader) if own is None and self.outer is not self.loader else own
        return 1 if own == 2 and self.ordering is not None and self.ordering.shows_opening else own

    def set_epoch(self, epoch: int, datasets: bool = True, spared: Container[int] = ()) -> None:
        """Outside ``fit`` no epoch passes, so ``datasets`` keep the user's. So do the parts with ``spared`` ids."""
        self.epoch = self.plan.epoch = epoch
        if self.copy is not None:
            self.copy.follow_original()
        parts = datasets_in(self.dataset) if datasets else []
        self.plan.listeners = [part for part in parts if follows_epochs(part) and id(part) not in spared]
        listeners = list(self.plan.listeners)
        for member in self.members:
            member.set_epoch(epoch, datasets)
        if self.ordering is not None:
            self.ordering.set_epoch(epoch, spared)
        elif not is_torch_loader(self.loader):
            samplers = samplers_in(getattr(self.loader, "sampler", None), getattr(self.loader, "batch_sampler", None))
            listeners += filter(follows_epochs, samplers + (datasets_in(self.loader) if datasets else []))
        for listener in {id(listener): listener for listener in listeners if id(listener) not in spared}.values():
            listener.set_epoch(epoch)

    def prepare_pass(self, cycle: int) -> None:
        if self.ordering is not None:  # the user may have called `set_epoch` on the loader's sampler
            self.plan.pass_seed = mix(self.ordering.fetch_seed, self.ordering.epoch, cycle, "workers")
        else:  # never by rank: a stream that shuffles and then takes every n-th item needs the same draws everywhere
            self.plan.pass_seed = mix(self.seed, self.epoch, cycle)
        self.plan.error = None
        seed, held_seed = self.shard_seeds
        for number, splitter in enumerate(self.splitters):
            splitter.begin_pass(mix(seed, number, self.epoch, cycle), mix(held_seed, self.epoch, cycle))
        for member in self.members:
            member.prepare_pass(cycle)
        if self.copy is not None:
            self.copy.begin_pass(rewind=not self.continuous)

    def timed(self, iterator: Iterator[Any]) -> Any:
        self.waiting_since = started = perf_counter()
        try:
            return next(iterator)
        except StopIteration:
            if self.plan.error is not None and self.outer is not self.loader:
                raise self.plan.error from self.plan.error.__cause__  # XLA's wrapper swallows it and just ends
            raise
        finally:
            self.waiting_since = None
            self.tally.waited += perf_counter() - started

    def waiting_for(self) -> str:
        latest = self.copy and self.copy.latest and self.copy.latest()
        return latest.waiting_for() if hasattr(type(latest), "waiting_for") else "a batch"  # type: ignore[union-attr]

    def stop_workers(self) -> None:
        if self.copy is not None:
            self.copy.stop_workers()
        if self.copy is None or self.outer is not self.loader:
            for loader in (self.loader, self.outer):
                # Where a loader keeps persistent workers. Lightning resets it in the same way.
                if getattr(loader, "_iterator", None) is not None:
                    stop_workers(loader._iterator)
                    loader._iterator = None

    def release(self) -> None:
        self.stop_workers()
        for member in self.members:
            member.release()
        if self.copy is not None:
            self.copy.release()
