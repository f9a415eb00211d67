"""A pass that follows an order: each step is one batch, so it can begin anywhere and knows where it ends."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from torch.utils.data import DistributedSampler

from lightning_data.loaders.batch import Batch, BatchIterator
from lightning_data.loaders.indexed.rank_order import DealtPass
from lightning_data.loaders.position import PassEnd, Position
from lightning_data.loaders.reading import LoaderReader
from lightning_data.objects.parts import length_of
from lightning_data.order.layout import BatchPlan, Layout, Tail
from lightning_data.order.tails import Parts, cut_again
from lightning_data.randomness.global_rng import SeededRng
from lightning_data.ranks.base import Ranks
from lightning_data.workers.config import PassResults

if TYPE_CHECKING:
    from lightning_data.loaders.indexed.loader import IndexedLoader


class OrderIterator(BatchIterator):
    """What the iterators over an order have in common."""

    _keeps_deliveries = False

    def __init__(self, loader: "IndexedLoader", position: Position, tail: Tail | None = None) -> None:
        self._loader, self._order, self._stats = loader, loader.order, loader.context.stats
        self._position, self._tail = position, tail or loader.order.tail
        self._next_start: Position | None = None
        self._cut_off = 0  # entries that `drop_last` has been seen to drop

    def _deal(self, dealt: DealtPass) -> None:
        position, self._run, self._dealt = self._position, dealt.run, dealt
        if position.batches and position.head not in (None, dealt.head):
            self._loader.context.warn(
                "order",
                f"The sampler of {self._loader.name} gives another order than before the checkpoint. The epoch goes on"
                " at the same position, so it may repeat or miss samples. If the sampler's settings or weights change"
                " during training, keep them in the checkpoint; if it shuffles, seed it.",
            )
        self._position = position._replace(head=dealt.head, restored_by_user=False)
        self._link(dealt.plans)

    def _link(self, plans: Iterator[BatchPlan]) -> None:
        position, dealt = self._position, self._dealt._replace(plans=plans)
        link, self._queue = self._loader.copy.passes.link(dealt, position.epoch, position.cycle, position.batches)
        results = PassResults(deque() if self._keeps_deliveries else None)
        link = replace(link, guess_next=self._loader.guess_after(position, self._tail), results=results)
        self._reader = LoaderReader(self._loader, link)

    def _as_loaded(self, plan: BatchPlan, number: int) -> BatchPlan:
        """The plan of batch ``number``, after what was done about its bad samples."""
        if (repair := self._reader.link.results.repairs.pop(number, None)) is None:
            return plan
        samples, own = len(repair.indices), plan.samples - plan.repeats
        self._stats.dropped += max(plan.samples - samples, 0) * (not plan.replay)
        repeats = min(plan.repeats + sum(place < own for place in repair.refilled), samples)
        indices = repair.indices if self._order.source.slot == "batch_sampler" or samples != 1 else repair.indices[0]
        return plan._replace(
            indices=indices, samples=samples, repeats=samples if len(repair.refilled) == samples else repeats
        )

    def _has_gone(self, number: int) -> bool:
        """Whether the loader has passed over this batch, since all its samples are bad."""
        return (repair := self._reader.link.results.repairs.get(number)) is not None and not repair.indices

    def _count_end(self, plan: BatchPlan) -> None:
        """What the last step drops, and what a `DistributedSampler` of the user's has added or dropped."""
        first, stats, self._cut_off = self._loader.context.rank == 0, self._stats, plan.dropped
        if self._position.cycle:
            return
        stats.dropped += plan.dropped * (first or not self._order.dealt)
        if first and (padded := self._order.distributed_sampler) is not None:
            # A subclass may keep no dataset, or use `total_size` for something other than evening out the ranks.
            held = length_of(getattr(padded, "dataset", self._loader.dataset)) or 0
            if abs(surplus := getattr(padded, "total_size", held) - held) < getattr(padded, "num_replicas", 0):
                stats.repeated, stats.dropped = stats.repeated + max(surplus, 0), stats.dropped + max(-surplus, 0)

    def drop_rest(self, read_on: bool) -> None:
        position = self._position
        entries = None if self._order.layout.divisible else self._order.entries()
        if position.cycle:
            return
        if entries is None or position.entries is None:
            self._stats.dropped_exact &= position.batches == self._loader.length()
        elif self._loader.context.rank == 0 or not self._order.dealt:
            self._stats.dropped += max(entries - position.entries - self._cut_off, 0)

    def _end(self) -> PassEnd | None:
        return None

    def close(self) -> Position:
        if self._next_start is None:
            run, position = self._run, self._position
            if run is not None and run.finished and not position.cycle:
                self._loader.seeds.after_sampler(position.seeds, run.held.states or ())
            asked = run.asked if run is not None and self._loader.depends_on_past else None
            self._next_start = position.after_pass(asked, self._end())
            self._reader.close()
        return self._next_start


class IndexedIterator(OrderIterator):
    def __init__(
        self, loader: "IndexedLoader", position: Position, ranks: Ranks, foresee: bool, tail: Tail | None = None
    ) -> None:
        super().__init__(loader, position, tail)
        order, steps, length = loader.order, loader.order.steps(), loader.length()  # the first seeds our samplers
        # Where torch would not read ahead, a sampler may react to the last step, or prepare its dataset for the next.
        self._lazy = not (foresee or order.dealt or order.is_computed or loader.loader.num_workers or steps is None)
        self._most = length if length is not None and steps is not None and length < steps else None
        self._deal(order.deal(position, self._tail, lazy=self._lazy))
        self.reads_ahead = loader.leaves_out  # its last batch may go
        self.equal_steps = (ranks.size == 1 or self._compare(ranks)) and not loader.leaves_out

    def _compare(self, ranks: Ranks) -> bool:
        order = self._order
        head = self._position.head if order.dealt else None
        own = [-1 if each is None else each for each in (order.entries(), order.layout.width, self._most, head)]
        most = ranks.all_reduce_max([*own, *(-each for each in own), order.dealt, not order.dealt])
        alike = most[: len(own)] == [-each for each in most[len(own) : -2]] and sum(most[-2:]) == 1
        if order.dealt and not alike:
            self._loader.context.warn(
                "diverged",
                f"{self._loader.name} gave all ranks one order at first and now gives them different ones, so samples"
                " may be repeated or missed. Update its sampler and dataset with the same values on every rank.",
            )
        return alike and (order.dealt or order.is_computed or type(order.sampler) is DistributedSampler)

    def limit(self, batches: int) -> None:
        self._reader.link = replace(self._reader.link, most=max(batches, 0))

    def upcoming(self) -> BatchPlan | None:
        """Also a step in which only other ranks have a batch."""
        return None if self._position.batches == self._most else self._queue.upcoming()

    def _has_batch(self) -> bool:
        return (plan := self.upcoming()) is not None and plan.samples > 0

    def __next__(self) -> Batch:
        if not self._has_batch():
            raise StopIteration
        if not self._reader.started:
            with SeededRng(self._reader.link.settings.seed):  # for a strategy's wrapper that draws a seed of its own
                self._reader.start()
        try:
            data = self._reader.read()
        except StopIteration:
            if self._pass_over_gone() and not self._has_batch():
                raise
            raise RuntimeError(
                f"`{type(self._loader.outer).__name__}` ended after {self._position.batches} batches of"
                f" {self._loader.name}, while its sampler had more. Give it a `__len__` that says how many batches it"
                " yields."
            ) from None
        if self._reader.link.results.repairs:
            self._pass_over_gone()
        plan, position = self._advance(), self._position
        last = plan.last or position.batches == self._most or not (self._lazy or self._has_batch())
        return Batch(data, plan.samples, position, last, plan.samples if plan.replay else plan.repeats, plan)

    def _advance(self) -> BatchPlan:
        plan, before = self.skip(), self._position
        self._position = Position(before.epoch, before.cycle, before.batches + 1, plan.end, *before[4:])
        return self._as_loaded(plan, before.batches)

    def _pass_over_gone(self) -> bool:
        any_gone = self._has_gone(self._position.batches)
        while self._has_gone(self._position.batches):
            self._advance()
        return any_gone

    def skip(self) -> BatchPlan:
        """Passes over the upcoming step, in which this rank has nothing of its own."""
        plan = self._queue.advance()
        assert plan is not None
        if plan.last:
            self._count_end(plan)
        return plan

    def recut(self, cut: Callable[[Parts, Layout, int], list[BatchPlan]]) -> None:
        """Cuts the remaining uneven steps again. What was prefetched is fetched anew."""
        self._reader.close()
        self._link(cut_again(self._queue.remaining(), self._order.layout, cut))
