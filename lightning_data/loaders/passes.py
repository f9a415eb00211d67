"""One pass over one loader. `DealtPass` follows an ordering; `ReadPass` finds out by reading."""

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from lightning_data.loaders.feed import Feed, Position
from lightning_data.loaders.lap import Lap
from lightning_data.objects.parts import length_of
from lightning_data.order.layout import BatchPlan, Layout, Tail
from lightning_data.order.tails import Parts, cut_again
from lightning_data.randomness.global_rng import SeededRng
from lightning_data.ranks.base import Ranks
from lightning_data.workers.pool import stop_workers
from lightning_data.workers.shipping import LoaderIterator

RESUME_CURE = (
    "Resume with the data and devices that the checkpoint was saved with, or skip the rest of its epoch with"
    " `Trainer(data=DataOptions(resume_from_next_epoch=True))`."
)


class EmptyLoaderError(RuntimeError):
    """A training loader has no batch."""


class Pass:
    """``ranks`` are those with which the pass must end together. ``cap`` is the most batches that it may give."""

    def __init__(self, feed: Feed, position: Position, ranks: Ranks, cap: int | None) -> None:
        self.feed, self.position, self.cap = feed, position, cap
        self.step: BatchPlan | None = None  # of the batch taken last, if known
        self.lap: Lap | None = None
        self.foresees = False  # the last batch must be known as such, even if a sampler is shorter than it says
        self._ranks = ranks
        self._agrees = ranks.size > 1 and not feed.level
        self._verdict: bool | None = None
        self._iterator: Iterator[Any] | None = None
        self._closed = False

    def _has_batch(self) -> bool:
        raise NotImplementedError

    def _take(self) -> Any:
        raise NotImplementedError

    def _count_leftovers(self) -> None:
        raise NotImplementedError

    def _below_cap(self) -> bool:
        return self.cap is None or self.position.batches < self.cap

    def more(self) -> bool:
        """Whether there is another batch, on every rank."""
        if self._verdict is None:
            self._verdict = has = self._has_batch()
            if self._agrees:
                lacking, having = self._ranks.all_reduce_max([-1 if has else self._ranks.rank, has])
                self._verdict = lacking < 0
                if having and lacking >= 0 and not self.position.batches:
                    raise EmptyLoaderError(
                        f"Rank {lacking} has no data at all in {self.feed.name}, while other ranks have. Give every"
                        " rank at least one batch: use more shards or fewer devices, or split the whole stream with"
                        " `shard(...)`."
                    )
            if has and not self._verdict:
                self._count_leftovers()
        return self._verdict

    def may_have_more(self, read_ahead: bool) -> bool:
        """As `more`, but without reading ahead where that is unsafe or unwanted."""
        return self.more()

    def take(self) -> Any:
        """Only after `more`."""
        self._verdict = None
        return self._take()

    def _open_lap(self, start: int, number: int, tail: Tail | None) -> Lap:
        assert self.feed.ordering is not None
        head = self.position.head if self.position.batches else None
        lap = self.feed.ordering.lap(self.position.cycle, start, number, tail, head, self.feed.user_restored)
        if head not in (None, lap.head) and self.feed.user_restored:
            self._tell_of_users_position()
        elif head not in (None, lap.head):
            raise RuntimeError(
                f"Cannot resume {self.feed.name} inside its epoch: the sampler's order began with digest"
                f" {self.position.head} and now begins with {lap.head}. Its batch size or other settings have changed,"
                " or it draws from a source of randomness other than the global generators and those it holds."
                f" {RESUME_CURE}"
            )
        return lap

    def _tell_of_users_position(self) -> None:
        self.feed.context.warn(
            "restored",
            f"Your own code seems to have restored the position of {self.feed.name} from the checkpoint, so it goes on"
            " from there and no batches are skipped. If that position is not exact, remove the code: the Trainer"
            " resumes the loader by itself.",
        )

    def _iterate(self) -> Iterator[Any]:
        if self.feed.ordering is not None:
            self.feed.ordering.arm(self.lap)
        started = perf_counter()
        iterator = iter(self.feed.outer)
        self.feed.tally.waited += perf_counter() - started
        return iterator

    def _count(self, step: BatchPlan) -> None:
        tally = self.feed.tally
        tally.batches += 1
        tally.samples += step.samples
        if self.position.cycle:
            tally.repeated += step.samples
            return
        if not (step.last or step.repeats or step.replay):
            return
        tally.repeated += step.samples if step.replay else step.repeats
        if step.dropped and (self.feed.context.rank == 0 or not self.feed.dealt):
            tally.dropped += step.dropped
        if step.last and self.feed.context.rank == 0 and self.feed.ordering is not None:
            padded = self.feed.ordering.distributed_sampler
            # A subclass may keep no dataset, or use `total_size` for something other than evening out the ranks.
            held = length_of(getattr(padded, "dataset", self.feed.dataset)) or 0
            surplus = getattr(padded, "total_size", held) - held
            if abs(surplus) < getattr(padded, "num_replicas", 0):
                tally.repeated, tally.dropped = tally.repeated + max(surplus, 0), tally.dropped + max(-surplus, 0)

    def _drop_iterator(self) -> None:
        iterator, self._iterator = self._iterator, None
        if self.feed.outer is not self.feed.loader:
            # XLA's iterator has threads that read on, into our next pass, and no public way to end them.
            if close := getattr(getattr(iterator, "_loader", None), "close", None):
                close()
        if self.feed.ordering is not None:
            self.feed.ordering.arm(None)
        persistent = getattr(self.feed.outer, "persistent_workers", False) or self.feed.plan.keep_workers
        if isinstance(iterator, LoaderIterator) and not persistent and not self.feed.continuous:
            stop_workers(iterator)

    def count_unread(self) -> None:
        """The epoch has ended with another loader."""
        feed, position = self.feed, self.position
        entries = feed.ordering.entries() if feed.ordering and not feed.ordering.layout.divisible else None
        if position.cycle or self._verdict is False:
            return
        if entries is None or position.entries is None:
            feed.tally.dropped_exact &= position.batches == feed.length()
        elif feed.context.rank == 0 or not feed.dealt:
            feed.tally.dropped += entries - position.entries - (self.step.dropped if self.step else 0)

    def next_start(self) -> Position:
        """Where the next pass would start if this one ended now."""
        return Position()

    def _count_at_end(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.feed.start = self.next_start()
            self._count_at_end()
            self._drop_iterator()
            plan = self.feed.plan
            self.feed.tally.replaced += plan.replaced
            plan.replaced, plan.delivered = 0, None


class DealtPass(Pass):
    lap: Lap

    def __init__(self, feed: Feed, position: Position, ranks: Ranks, cap: int | None, tail: Tail | None) -> None:
        assert feed.ordering is not None and position.entries is not None
        super().__init__(feed, position, ranks, cap)
        feed.prepare_pass(position.cycle)
        feed.restored = False
        self.lap = self._open_lap(position.entries, position.batches, tail)
        steps = feed.ordering.steps()
        if cap is not None and steps is not None and cap >= steps:
            self.cap = None  # the ordering knows better where it ends
        if not feed.ordering.is_computed and feed.dealt and ranks.size > 1:
            self._compare_orders()

    def _compare_orders(self) -> None:
        self.feed.diverged = self._agrees = (
            len(set(self._ranks.gather((self.lap.head, length_of(self.feed.loader))))) > 1
        )
        if self.feed.diverged:
            self.feed.context.warn(
                "diverged",
                f"The sampler of {self.feed.name} gave all ranks one order at first and now gives them different ones,"
                " so samples may be repeated or missed. Update it with the same values on every rank.",
            )

    def may_have_more(self, read_ahead: bool) -> bool:
        if self.lap.lazy and not (self.foresees or self._agrees) and self._verdict is None and self.step:
            if not self.step.last:
                return self._below_cap()
        return self.more()

    def _has_batch(self) -> bool:
        step = self.lap.upcoming()
        return step is not None and step.samples > 0 and self._below_cap()

    def _take(self) -> Any:
        feed = self.feed
        if self._iterator is None:
            with SeededRng(feed.plan.pass_seed):  # for a strategy's wrapper that draws a seed of its own
                self._iterator = self._iterate()
        try:
            batch = feed.timed(self._iterator)
        except StopIteration:
            raise RuntimeError(
                f"`{type(feed.outer).__name__}` ended after {self.position.batches} batches of {feed.name}, while its"
                " sampler had more. Give it a `__len__` that says how many batches it yields."
            ) from None
        step = self.step = self.lap.advance()
        assert step is not None
        self._count(step)
        self.position = Position(self.position.cycle, self.position.batches + 1, step.end, self.lap.head)
        return batch

    @property
    def whole_batches(self) -> bool:
        return self.feed.ordering is not None and self.feed.ordering.layout.divisible

    def skip(self) -> None:
        """Passes over the upcoming step, in which this rank has nothing of its own."""
        self._verdict = None
        if (step := self.lap.advance()) is not None:
            self._count(step._replace(samples=0, repeats=0))

    def recut(self, cut: Callable[[Parts, Layout, int], list[BatchPlan]]) -> None:
        """Cuts the remaining uneven steps again. What was prefetched is fetched anew."""
        assert self.feed.ordering is not None
        old, self._verdict = self.lap, None
        self._drop_iterator()
        steps = cut_again(old.remaining(), self.feed.ordering.layout, cut)
        self.lap = Lap(steps, old.epoch, old.key, self.position.batches, self.feed.ordering.is_computed)
        self.lap.followed = True

    def _count_at_end(self) -> None:
        if self.position.batches == self.cap and not self.feed.dealt and self._ranks.size > 1:
            self._count_leftovers()  # another rank's share was shorter

    def _count_leftovers(self) -> None:
        for _ in range(10**6):
            if (step := self.lap.advance()) is None:
                return
            self.feed.tally.dropped += step.samples
        self.feed.tally.dropped_exact = False
