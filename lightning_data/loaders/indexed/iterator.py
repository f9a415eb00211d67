"""Iterates a pass in which each step of the order is one batch, so that it can begin anywhere and knows its end."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import DistributedSampler

from lightning_data.loaders.batch import Batch, BatchIterator, ReadOptions
from lightning_data.loaders.indexed.description import IndexedDescription
from lightning_data.loaders.indexed.rank_order import DealtPass
from lightning_data.loaders.position import PassEnd, Position
from lightning_data.loaders.reading import LoaderReader
from lightning_data.objects.parts import length_of
from lightning_data.order.layout import BatchPlan, Tail, is_batch
from lightning_data.order.rows import PADDING, Rows, in_a_run, in_turns
from lightning_data.order.tails import Cut, cut_again
from lightning_data.randomness.global_rng import SeededRng
from lightning_data.ranks.base import Ranks
from lightning_data.workers.config import LoaderPass, PassResults


class OrderIterator(BatchIterator):
    """Requests an order's steps and counts each batch, for `IndexedIterator` and `SubclassIterator`."""

    _keeps_deliveries = False

    def __init__(self, loader: IndexedDescription, position: Position, options: ReadOptions) -> None:
        self._loader, self._order, self._stats = loader, loader.order, loader.context.stats
        self._position, self._options, self._layout = position, options, loader.order.layout
        self._tail = options.tail or loader.context.tail
        self._evaluates = loader.context.stage != "train"
        self._next_start: Position | None = None
        self._cut_off = 0  # entries that `drop_last` has been seen to drop
        loader.passes.cut_tails(Tail.PAD if self._tail is Tail.PAD else loader.context.tail)

    def _deal(self, dealt: DealtPass) -> None:
        position, self._dealt = self._position, dealt
        if position.batches and position.head not in (None, dealt.head):
            self._loader.context.warn(
                "order",
                f"The sampler of {self._loader.name} gives another order than before the checkpoint. The epoch goes on"
                " at the same position, so it may repeat or miss samples. If the sampler's settings or weights change"
                " during training, keep them in the checkpoint; if it shuffles, seed it.",
            )
        self._position = position._replace(head=dealt.head, restored_by_user=False)
        self._request(dealt.plans)

    def _request(self, plans: Iterator[BatchPlan]) -> None:
        """Sets up the reader for these steps. It starts no worker yet."""
        loader, position = self._loader, self._position
        settings, self._queue = loader.passes.settings_and_queue(self._dealt._replace(plans=plans), position, True)
        self._results = PassResults(deque() if self._keeps_deliveries else None)
        most = None if self._keeps_deliveries else self._options.most
        guess = loader.guess_after(position, self._tail, self._options.most)
        requested = LoaderPass(settings, loader.listeners.parts, self._queue.requests, most, guess, self._results)
        self._reader = LoaderReader(loader, requested)

    def _as_loaded(self, plan: BatchPlan, number: int) -> tuple[BatchPlan, Rows | None]:
        """Returns the plan and the rows of batch ``number``, after what was done about its bad samples."""
        rows = self._rows_of(plan) if self._evaluates else None
        if (repair := self._results.repairs.pop(number, None)) is None:
            return plan, rows
        samples, own = len(repair.indices), plan.samples - plan.repeats
        if not plan.replay:
            self._stats.dropped += max(plan.samples - samples, 0)
        repeats = min(plan.repeats + sum(place < own for place in repair.refilled), samples)
        indices = repair.indices if self._order.source.slot == "batch_sampler" or samples != 1 else repair.indices[0]
        if rows is not None:
            filled = (len(rows.places) if at in repair.refilled else place for at, place in enumerate(repair.places))
            places = [rows.places[place] if place < len(rows.places) else PADDING for place in filled]
            rows = rows._replace(samples=samples, places=places, indices=rows.indices and repair.indices)
        repeats = samples if len(repair.refilled) == samples else repeats
        return plan._replace(indices=indices, samples=samples, repeats=repeats), rows

    def _rows_of(self, plan: BatchPlan) -> Rows:
        context, layout = self._loader.context, self._layout
        own = 0 if plan.replay or self._position.cycle else plan.samples - plan.repeats
        if layout.takes_turns(plan.end) or self._order.distributed_sampler is not None:
            places = in_turns(context.rank, context.replicas, own, plan.offset)
        else:
            places = in_a_run(context.rank, own, plan.offset)
        counted, indices = layout.batching or layout.divisible or is_batch(plan.indices), None
        if self._order.distributed_sampler is not None:
            indices = list(plan.indices) if counted else [plan.indices]
        return Rows(plan.end, plan.samples, places, counted, indices)

    def _batch(self, data: Any, plan: BatchPlan, rows: Rows | None, last: bool) -> Batch:
        mixer, repeats = self._loader.mixer, plan.samples if plan.replay else plan.repeats
        sources = () if mixer is None or plan.indices is None else mixer._sources_of(plan.indices)
        return Batch(data, plan.samples, self._position, last, repeats, plan, sources, rows)

    def _was_left_out(self, number: int) -> bool:
        """Returns whether the loader has left this batch out, since all its samples are bad."""
        return (repair := self._results.repairs.get(number)) is not None and not repair.indices

    def _count_end(self, plan: BatchPlan) -> None:
        """Counts what the last step drops, and what a `DistributedSampler` of the user's has added or dropped."""
        first, stats, self._cut_off = self._loader.context.rank == 0, self._stats, plan.dropped
        if self._position.cycle:
            return
        if first or not self._order.dealt:
            stats.dropped += plan.dropped
        if first and (padded := self._order.distributed_sampler) is not None:
            # A subclass may keep no dataset, or use `total_size` for something other than evening out the ranks.
            held = length_of(getattr(padded, "dataset", self._loader.dataset)) or 0
            if abs(surplus := getattr(padded, "total_size", held) - held) < getattr(padded, "num_replicas", 0):
                stats.repeated, stats.dropped = stats.repeated + max(surplus, 0), stats.dropped + max(-surplus, 0)

    def drop_rest(self, read_on: bool) -> None:
        position = self._position
        entries = None if self._layout.divisible else self._order.entries(position.seeds)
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
            run, position = self._dealt.run, self._position
            if run is not None and run.finished and not position.cycle:
                self._loader.seeds.after_sampler(position.seeds, run.held.states or ())
            asked = run.asked if run is not None and self._order.depends_on_past else None
            seeds = self._loader.passes.with_users_epoch(position.seeds)  # one that was set during this pass
            self._next_start = position._replace(seeds=seeds).after_pass(asked, self._end())
            self._reader.close()
        return self._next_start


class IndexedIterator(OrderIterator):
    def __init__(self, loader: IndexedDescription, position: Position, options: ReadOptions) -> None:
        super().__init__(loader, position, options)
        order, steps, length = loader.order, loader.passes.order_steps(), loader.length()
        # Where torch would not read ahead, a sampler may react to the last step, or prepare its dataset for the next.
        eager = options.foresee or order.dealt or order.is_computed or loader.loader.num_workers
        self._lazy = not eager and steps is not None
        self._most = length if length is not None and steps is not None and length < steps else None
        self._loads = True
        self._passed_over = False  # steps have gone by that the reader knows nothing of
        self._requested_at = position.batches
        self._deal(order.deal(position, self._tail, lazy=self._lazy))
        self.reads_ahead = loader.leaves_out  # its last batch may be left out
        self.equal_steps = (options.ranks.size == 1 or self._compare(options.ranks)) and not loader.leaves_out

    def _compare(self, ranks: Ranks) -> bool:
        """Returns whether all ranks are sure to take the same number of steps. A collective."""
        order = self._order
        head = self._position.head if order.dealt else None
        facts = order.entries(self._position.seeds), self._layout.width, self._most, head
        own = [-1 if each is None else each for each in facts]
        most = ranks.all_reduce_max([*own, *(-each for each in own), order.dealt, not order.dealt])
        alike = most[: len(own)] == [-each for each in most[len(own) : -2]] and sum(most[-2:]) == 1
        if order.dealt and not alike:
            self._loader.context.warn(
                "diverged",
                f"{self._loader.name} gave all ranks one order at first and now gives them different ones, so samples"
                " may be repeated or missed. Update its sampler and dataset with the same values on every rank.",
            )
        return alike and (order.dealt or order.is_computed or type(order.sampler) is DistributedSampler)

    def upcoming(self) -> BatchPlan | None:
        return None if self._position.batches == self._most else self._queue.upcoming()

    def _has_batch(self) -> bool:
        return (plan := self.upcoming()) is not None and plan.samples > 0

    def set_loading(self, loads: bool) -> None:
        self._loads = loads or self.reads_ahead

    def __next__(self) -> Batch:
        if not self._has_batch():
            raise StopIteration
        data = self._load() if self._loads else None
        self._passed_over = not self._loads
        plan, rows = self._advance()
        last = plan.last or self._position.batches == self._most or not (self._lazy or self._has_batch())
        return self._batch(data, plan, rows, last)

    def _load(self) -> Any:
        if self._passed_over:
            self._request_rest()
        if not self._reader.started:
            with SeededRng(
                self._reader.loader_pass.settings.seed
            ):  # for a strategy's wrapper that draws a seed of its own
                self._reader.start()
        try:
            data = self._reader.read()
        except StopIteration:
            if self._skip_left_out() and not self._has_batch():
                raise
            raise RuntimeError(
                f"`{type(self._loader.outer).__name__}` ended after {self._position.batches} batches of"
                f" {self._loader.name}, while its sampler had more. Give it a `__len__` that says how many batches it"
                " yields."
            ) from None
        if self._results.repairs:
            self._skip_left_out()
        return data

    def _request_rest(self) -> None:
        """Drops what was prefetched, and requests the steps from here on."""
        self._reader.close()
        if (most := self._options.most) is not None:
            self._options = replace(self._options, most=most - (self._position.batches - self._requested_at))
        self._requested_at = self._position.batches
        self._request(self._queue.remaining())

    def _advance(self) -> tuple[BatchPlan, Rows | None]:
        plan, before = self.skip(), self._position
        self._position = Position(before.epoch, before.cycle, before.batches + 1, plan.end, *before[4:])
        return self._as_loaded(plan, before.batches)

    def _skip_left_out(self) -> bool:
        any_left_out = self._was_left_out(self._position.batches)
        while self._was_left_out(self._position.batches):
            self._advance()
        return any_left_out

    def skip(self) -> BatchPlan:
        plan = self._queue.advance()
        assert plan is not None
        if plan.last:
            self._count_end(plan)
        return plan

    def recut(self, cut: Cut) -> None:
        self._reader.close()
        self._options = replace(self._options, most=None)  # cutting adds steps
        self._request(cut_again(self._queue.remaining(), self._layout, cut))
