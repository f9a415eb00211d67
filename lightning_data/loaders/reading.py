"""A pass over a loader whose end shows only by reading: a stream, any iterable, or a subclass's own ``__iter__``."""

import time
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from lightning_data.loaders import first_batches
from lightning_data.loaders.feed import Feed, Position
from lightning_data.loaders.own_state import StateKeeper
from lightning_data.loaders.passes import RESUME_CURE, DealtPass, Pass
from lightning_data.loaders.rank_copy import has_own_iterator
from lightning_data.loaders.user_state import contents
from lightning_data.objects.containers import likely_rows
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.parts import datasets_in, generators_in, is_torch_loader, length_of
from lightning_data.order.keys import nth
from lightning_data.order.layout import BatchPlan, Tail
from lightning_data.randomness import generators
from lightning_data.randomness.global_rng import IsolatedRng, SeededRng
from lightning_data.ranks.base import Ranks

_COUNTING = 1.0  # seconds spent on counting what is left of a stream
_QUIET_SKIP = 2.0  # seconds of skipping before a progress bar shows


def open_pass(feed: Feed, position: Position, ranks: Ranks, cap: int | None, tail: Tail | None = None) -> Pass:
    if feed.predictable and position.entries is not None:
        return DealtPass(feed, position, ranks, cap, tail)
    return ReadPass(feed, position, ranks, cap)


class _Read(NamedTuple):
    batch: Any
    step: BatchPlan
    position: Position  # once it is consumed


class ReadPass(Pass):
    def __init__(self, feed: Feed, position: Position, ranks: Ranks, cap: int | None) -> None:
        super().__init__(feed, position, ranks, cap)
        self.reads_ahead = feed.reads_ahead
        self._own_length = feed.length()
        if self.reads_ahead:  # agreement ends the pass, and finds what is left
            self.cap = self._own_length
        self._restored, feed.restored = feed.restored, False
        self._keeper = StateKeeper(feed) if feed.keeps_own_state and feed.context.stage == "train" else None
        self._ahead: _Read | None = None
        self._read_to = position
        self._samples = 0
        self._finished = self._started = False
        self._scope: SeededRng | None = None
        self._held: list[Any] = []
        self._contents: int | None = None  # a digest of the stream before the pass
        self._digests: list[int] = []  # of the first batches
        self._made: tuple[Any, int] | None = None  # the last batch that came as we made it, and its samples
        self._echoes = False  # the loader hands out a batch more than once

    def more(self) -> bool:
        has, own, done = super().more(), self.position.own, self._read_to.batches
        if not has and self._keeper and own and 0 < own.at < done and self._ahead is None:
            # An older state would have the next pass go on with this one.
            self.position = self.position._replace(own=self._keeper.after_pass(self._finished)._replace(at=done))
        return has

    def may_have_more(self, read_ahead: bool) -> bool:
        if (read_ahead and self.reads_ahead) or self._verdict is not None:
            return self.more()
        return self._below_cap()

    def _has_batch(self) -> bool:
        if not self._started:
            self._started = True
            self._start()
        elif self._ahead is None:
            self._ahead = self._read()
            if self._ahead and self._ahead.position.entries is None:  # it may stem from the entries just consumed
                self.position = self.position._replace(entries=None)
        return self._ahead is not None

    def _take(self) -> Any:
        assert self._ahead is not None
        (batch, step, self.position), self._ahead = self._ahead, None
        self.step = step if self.position.entries else None
        self._count(step)
        if self.position.batches == 2 and self.feed.splitters:
            first_batches.compare_workers(self.feed)
        if self.cap is not None and self.position.batches == self.cap < (self._own_length or 0):
            self.feed.tally.dropped += ((self._own_length or 0) - self.cap) * step.samples
        return batch

    def _start(self) -> None:
        feed, target = self.feed, self.position
        first = self._first()
        if not feed.checked and first_batches.compare_ranks(feed, self.lap, first is not None, first and first.batch):
            self._drop_iterator()
            self._own_length = self.cap = feed.length()
            first = self._first()
        if first and first.position.batches == 1 and target.batches and self.lap is None:
            if first.position.head != target.head and feed.user_restored:
                self._tell_of_users_position()
                self._read_to = first.position._replace(batches=target.batches + 1, head=target.head)
                first = first._replace(position=self._read_to)
            elif first.position.head != target.head and target.head is not None:
                feed.context.warn(
                    "changed",
                    f"On rank {feed.context.ranks.rank}, {feed.name} does not begin with the batch that it began with"
                    f" before the checkpoint, so skipping {target.batches} batches may repeat or miss samples. Seed its"
                    f" shuffling, or use a loader with a `state_dict`. {RESUME_CURE}",
                    everywhere=True,
                )
        self._ahead = self._skip(first, target)

    def _first(self) -> _Read | None:
        """Starts the loader as near to the position as it can without reading, and reads one batch."""
        feed, target = self.feed, self.position
        feed.prepare_pass(target.cycle)
        own = target.own if self._keeper else None
        self._read_to = target._replace(batches=0, entries=None, head=None)
        self._samples, self._finished, self._digests = 0, False, []
        if feed.ordering is not None and not feed.continuous:
            if self._restored and self._keeper and own:
                self._keeper.load(own)  # before its sampler begins
                self._read_to, own = self._read_to._replace(batches=own.at), None
            if target.entries is not None and self._keeper is None:
                self._read_to = target
            self.lap = self._open_lap(self._read_to.entries or 0, self._read_to.batches, None)
            self._read_to = self._read_to._replace(head=self.lap.head, entries=self._read_to.entries or 0)
            self._scope = SeededRng(self.lap.key)
        elif not isinstance(feed.outer, Sequence):
            self._scope = IsolatedRng(feed.plan.pass_seed)
            self._hold_generators()
            self._contents = contents(feed.loader) if feed.context.stage == "train" and not self._keeper else None
        if self._restored and self._keeper and own:
            if own.at and own.finished:
                self._read_to = target
                return None
            with self._private():
                self._keeper.load(own)
            if own.at:
                self._read_to = self._read_to._replace(batches=own.at, head=target.head)
            if own.random and isinstance(self._scope, IsolatedRng):
                self._scope.continue_from(own.random)
        for again in (self._keeper is not None and self.lap is None and not self._read_to.batches, False):
            if self._at_length():
                return None
            feed.plan.delivered = deque() if feed.copy is not None else None
            with self._private():
                self._iterator = self._iterate()
                if self._restored and feed.continuous and not own:
                    self._skip_earlier_passes(target.before)
            first = self._read()
            if first or not again:  # a loader with a state may first have to finish its last pass
                return first
            self._finished = False
        return None

    def _skip_earlier_passes(self, batches: int) -> None:
        """Such a loader may hand out its one iterator an epoch at a time."""
        while batches and (skipped := sum(1 for _ in islice(self._iterator or (), batches))):
            batches -= skipped
            self._iterator = iter(self.feed.outer)
        if self.feed.plan.delivered:
            self.feed.plan.delivered.clear()

    def _hold_generators(self) -> None:
        """Those that a stream holds run on from epoch to epoch, so a checkpoint needs their states."""
        feed, stored = self.feed, self.position.generators
        held = generators_in(datasets_in(feed.dataset, feed.loader if feed.copy is None else None))
        if self._restored and stored is not None and len(stored) == len(held):
            for generator, state in zip(held, stored, strict=True):
                generators.set_state(generator, state)
        self._held = held
        self._read_to = self._read_to._replace(generators=[generators.encode(generator) for generator in held])

    def _skip(self, read: _Read | None, target: Position) -> _Read | None:
        if read is None or read.position.batches > target.batches:
            return read
        quiet = self.feed.context.ranks.rank > 0
        with tqdm(desc="Skipping to the checkpoint", total=target.batches, delay=_QUIET_SKIP, disable=quiet) as bar:
            while read is not None and read.position.batches <= target.batches:
                bar.update(read.position.batches - bar.n)
                read = self._read()
        if self._read_to.batches < target.batches:
            raise RuntimeError(
                f"Cannot resume {self.feed.plan.name}: {target.batches} batches had been consumed, and it now ends"
                f" after {self._read_to.batches}. {RESUME_CURE}"
            )
        return read

    def _private(self) -> AbstractContextManager[None]:
        if self._scope is None:
            return nullcontext()
        if self.lap is not None:  # the ticket's seed, if ours is the only seeding that this batch gets
            self._scope.seed = nth(self.lap.key + (not has_own_iterator(self.feed.loader)), self._read_to.batches)
        return self._scope

    def _at_length(self) -> bool:
        done = self._read_to.batches
        if self.cap is None or done < self.cap:
            return False
        loader = self.feed.loader
        if self.feed.ordering is not None or not is_torch_loader(loader) or loader.drop_last:
            return True
        if self._keeper and done == self.cap and self._samples % (loader.batch_size or 1):
            return False  # a short batch was its last: let it see its end, where it may reset its state
        # Each worker of a stream can end on a short batch, so its samples take more batches than `len(loader)`.
        return done + 1 >= self.cap + loader.num_workers or not 0 < self._samples < (length_of(loader.dataset) or 0)

    def _read(self) -> _Read | None:
        if self._finished or self._iterator is None or self._at_length():
            return None
        feed, position = self.feed, self._read_to
        try:
            with self._private():
                batch = feed.timed(self._iterator)
        except StopIteration:
            self._finished = True
            return None
        step, traced = self._trace(batch)
        self._samples += step.samples
        position = position._replace(
            batches=position.batches + 1,
            entries=step.end if traced and position.entries is not None and self._keeper is None else None,
        )
        if position.batches == 1 and self.lap is None and feed.context.stage == "train":
            position = position._replace(head=fingerprint(batch))
        if position.batches <= 2 and self.lap is None:
            first_batches.compare_batches(feed, self._digests, batch)
        if self._keeper is not None:
            random = self._scope.state if isinstance(self._scope, IsolatedRng) else None
            position = position._replace(own=self._keeper.after_batch(position.batches, random, position.own))
        self._read_to = position
        return _Read(batch, step, position)

    def _trace(self, batch: Any) -> tuple[BatchPlan, bool]:
        """The batch's step, and whether it is certain that the loader has made one batch of each step so far."""
        feed, made, samples = self.feed, None, None
        delivered = feed.plan.delivered
        if self._made and self._made[0] is batch and not (delivered and delivered[0][0] is batch):
            self._echoes = True
            return BatchPlan(None, self._made[1], 0, repeats=self._made[1]), False
        latest = feed.copy and feed.copy.latest and feed.copy.latest()
        traced = latest is self._iterator
        if delivered:
            made, samples = delivered.popleft()
            traced = traced or made is batch or not delivered
        if not traced:
            feed.plan.delivered = None  # it would only grow
        step = self.lap.advance() if self.lap is not None and self.lap.claimed else None
        self._made = (batch, step.samples) if step and made is batch else None
        if step is not None and step.samples:
            return step, traced
        return BatchPlan(None, samples or likely_rows(batch), 0), False

    def _count_leftovers(self) -> None:
        tally, deadline = self.feed.tally, time.monotonic() + _COUNTING
        fresh_each_pass = self._keeper is None and not self.feed.continuous  # or reading on would lose data
        # Left before its end, a loader with a state may give the rest in place of its next pass.
        must_finish = self._keeper is not None and self._own_length is not None and not self.feed.continuous
        while self._ahead is not None:
            tally.dropped += self._ahead.step.samples
            if not must_finish and (
                not fresh_each_pass
                or not isinstance(self.feed.loader, DataLoader | Sequence)
                or time.monotonic() > deadline
            ):
                tally.dropped_exact = False
                return
            self._ahead = self._read()

    def _unloaded(self) -> bool:
        """The pass never began, so what a checkpoint holds for the loader is still to be loaded."""
        return not self._started or (self._iterator is None and self._restored)

    def next_start(self) -> Position:
        position = self.position
        if self._unloaded():
            own = position.own and position.own._replace(at=0, random=None)
            return Position(before=position.before + position.batches, own=own, generators=position.generators)
        return Position(
            before=position.before + self._read_to.batches,
            own=self._keeper.after_pass(self._finished) if self._keeper else None,
            generators=[generators.encode(generator) for generator in self._held],
            drifts=self._contents is not None
            and not self.feed.continuous
            and self._contents != contents(self.feed.loader),
        )

    def _count_at_end(self) -> None:
        feed = self.feed
        feed.restored = self._restored and self._unloaded()
        dropped, feed.plan.dropped = feed.plan.dropped, 0
        if self.lap is None and is_torch_loader(feed.loader) and feed.loader.drop_last and self._samples:
            if self._at_length() and not self._restored:
                dropped = max(dropped, (length_of(feed.dataset) or 0) - self._samples)
        if self._echoes and self.lap is not None and self._at_length() and self.lap.upcoming():
            dropped += sum(step.samples - step.repeats for step in islice(iter(self.lap.advance, None), self.cap))
            feed.context.warn(
                "echoes",
                f"`{type(feed.loader).__name__}` repeats its batches and its length does not count that, so each"
                f" epoch of {feed.name} ends before its data does. Give it a `__len__` that counts every batch.",
            )
        feed.tally.dropped += dropped
