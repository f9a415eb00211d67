"""Reads an order through code that may make more or fewer batches than steps, such as a subclass's ``__iter__``."""

import math
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

from lightning_data.loaders.batch import Batch, ReadOptions
from lightning_data.loaders.indexed.description import IndexedDescription
from lightning_data.loaders.indexed.iterator import OrderIterator
from lightning_data.loaders.position import PassEnd, Position
from lightning_data.loaders.rank_copy import overrides_get_iterator
from lightning_data.loaders.reading import ended_early, progress_bar
from lightning_data.objects.containers import elements, likely_rows
from lightning_data.objects.parts import overrides_iter
from lightning_data.order.keys import nth
from lightning_data.order.layout import BatchPlan
from lightning_data.order.rows import Rows, in_turns
from lightning_data.randomness.global_rng import SeededRng
from lightning_data.report.stats import Split
from lightning_data.workers.stream_states import SavedState


class SubclassIterator(OrderIterator):
    """Reads one pass. A resume seeks if each step so far has given one batch, and otherwise reads and skips.

    Whether a batch is only the first piece of its step shows with the next, which is not read ahead. So a resume after
    the first batch reads that again, and so does one after a batch that has lost rows. A loader whose length promises
    more batches than steps is never sought.
    """

    reads_ahead = _keeps_deliveries = True

    def __init__(self, loader: IndexedDescription, position: Position, options: ReadOptions) -> None:
        super().__init__(loader, position, options)
        progress = self._order.progress
        can_read_again = not position.restored_by_user and not (progress is not None and progress.changed_inside_pass)
        if (position.batches, position.entries) == (1, self._layout.span) and can_read_again:
            position = position._replace(entries=None)
        self._target, self._ranks, self._scope = position, options.ranks, SeededRng()
        self._keeps_state = loader.keeps_own_state and loader.context.stage == "train"
        self._made: tuple[Any, int] | None = None  # the last batch that came as we made it, and its samples
        self._repeats_batches = False  # the loader hands out a batch more than once
        self._begin()

    def _begin(self) -> None:
        target, order = self._target, self._order
        self._length, self._finished = self._loader.length(), False
        steps = None if self._evaluates or self._loader.copy.config.endless else self._loader.passes.order_steps()
        self._splits_steps = steps is not None and (self._length or math.inf) > steps
        start = target._replace(entries=0, restored_by_user=False) if target.entries is None else target
        dealt = order.deal(start, self._tail, eager=overrides_iter(self._loader.loader))  # it may read from a thread
        self._position = start
        self._deal(dealt)
        if target.entries is None:
            self._position = self._position._replace(batches=0)
            self._request(self._queue.remaining())
        self._fetched = self._position.batches

    def __next__(self) -> Batch:
        batch = self._read() if self._reader.started else self._first()
        if batch is None:
            raise StopIteration
        return batch

    def _first(self) -> Batch | None:
        batch = self._start()
        if self._order.dealt and self._ranks.all_reduce_max([batch is not None and not self._queue.claimed])[0]:
            self._leave_whole()
            batch = self._start()
        wanted = self._target.batches
        if batch is not None and batch.position.batches <= wanted:
            with progress_bar(self._loader.context, wanted) as bar:
                while batch is not None and batch.position.batches <= wanted:
                    bar.update()
                    batch = self._read()
        if self._position.batches < wanted:
            raise ended_early(self._loader.context, wanted, self._position.batches)
        return batch

    def _start(self) -> Batch | None:
        with self._seeded():
            self._reader.start()
        return self._read()

    def _leave_whole(self) -> None:
        self._reader.close()
        self._loader.passes.leave_whole()
        self._order, self._layout = self._loader.order, self._loader.order.layout
        self._stats.split = Split.SAME
        self._loader.context.warn(
            "unsplit",
            f"Cannot split {self._loader.name}: `{type(self._loader.outer).__name__}.__iter__` does not use the"
            " loader's sampler, so each rank gets all of it. Iterate over `super().__iter__()` or `self.batch_sampler`"
            " there, or make it an `IterableDataset` and wrap that in `lightning_data.shard(...)`. If the class is a"
            " library's, look for its setting that splits the data, or use one device.",
        )
        self._begin()

    def _seeded(self) -> AbstractContextManager[None]:
        """Returns a scope for the loader's own code. It has the request's seed if nothing else seeds the batch."""
        key = self._queue.key if overrides_get_iterator(self._loader.loader) else self._queue.key + 1
        self._scope.seed = nth(key, self._position.batches)
        return self._scope

    def _read(self) -> Batch | None:
        before = self._position
        if self._finished or (self._length is not None and before.batches >= self._length):
            return None
        try:
            with self._seeded():
                data = self._reader.read()
        except StopIteration:
            self._finished = True
            return None
        made = self._results.deliveries[0].batch if self._results.deliveries else data
        is_piece = made is not data and likely_rows(data) < likely_rows(made) and elements(data) < elements(made)
        plan, rows, traced = self._trace(data)
        traced &= before.entries is not None and not (self._keeps_state or self._splits_steps)
        self._position = before._replace(batches=before.batches + 1, entries=plan.end if traced else None)
        if plan.last:
            self._count_end(plan)
        last = self._position.batches == self._length
        if self._evaluates and rows is None:
            own = in_turns(self._loader.context.rank, self._loader.context.replicas, plan.samples - plan.repeats)
            rows = Rows(self._position.batches, plan.samples, own, counted=False)
        batch = self._batch(data, plan, rows, last)
        if is_piece and not last:
            batch = batch._replace(position=batch.position._replace(entries=None))
        return batch if traced else batch._replace(plan=None)

    def _trace(self, data: Any) -> tuple[BatchPlan, Rows | None, bool]:
        """Returns the batch's step and rows, and whether the loader has surely made one batch of each step so far."""
        results, made = self._results, None
        if self._made and self._made[0] is data and not (results.deliveries and results.deliveries[0].batch is data):
            self._repeats_batches = True
            return BatchPlan(None, self._made[1], 0, repeats=self._made[1]), None, False
        traced = self._reader.direct
        if results.deliveries:
            made = results.deliveries.popleft().batch
            traced = traced or made is data or not results.deliveries
        if not traced:
            results.stop_keeping_deliveries()  # it would only grow
        plan, rows = self._next_plan() if self._queue.claimed else (None, None)
        self._made = (data, plan.samples) if plan and made is data else None
        if plan is None or not plan.samples:
            return BatchPlan(None, likely_rows(data), 0), None, False
        return plan, rows, traced

    def _next_plan(self) -> tuple[BatchPlan | None, Rows | None]:
        while (plan := self._queue.advance()) is not None:
            left_out, self._fetched = self._was_left_out(self._fetched), self._fetched + 1
            loaded = self._as_loaded(plan, self._fetched - 1)
            if not left_out:
                return loaded
        return None, None

    def _end(self) -> PassEnd | None:
        loader = self._loader
        if self._repeats_batches and self._position.batches == self._length and self._queue.upcoming():
            rest = islice(iter(self._queue.advance, None), self._length)
            self._stats.dropped += sum(plan.samples - plan.repeats for plan in rest)
            loader.context.warn(
                "echoes",
                f"`{type(loader.loader).__name__}` repeats its batches and its length does not count that, so each"
                f" epoch of {loader.name} ends before its data does. Give it a `__len__` that counts every batch.",
            )
        return PassEnd(SavedState(loader.loader.state_dict()).dumps(), self._finished) if self._keeps_state else None
