"""Reads a stream once, and notes with each batch what a resume would need."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lightning_data.loaders.batch import Batch
from lightning_data.loaders.position import Bookmark, Position, Turns
from lightning_data.loaders.reading import LoaderReader
from lightning_data.loaders.streams.batch_digests import batch_digest, first_item_digest
from lightning_data.loaders.streams.description import StreamDescription
from lightning_data.loaders.streams.mix_bookmarks import MixBookmarks
from lightning_data.loaders.streams.wasted_work import IdleWorkers, note_repeated_work
from lightning_data.objects.containers import likely_rows
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.parts import is_torch_loader, length_of
from lightning_data.order.rows import Rows, in_turns
from lightning_data.randomness.global_rng import IsolatedRng
from lightning_data.workers.config import Delivery, StreamState, WorkerState
from lightning_data.workers.mix_passes import MixPasses
from lightning_data.workers.stream_states import DrawnSources, StateKeeper


def has_begun(position: Position) -> bool:
    """Returns whether any of the pass was consumed. After a change of batch size, that may be less than a batch."""
    return bool(position.batches or position.stream.skipped[0])


class StreamReader:
    """Reads batches from the start of the pass, or from a ``bookmark``.

    A batch's bookmark lies one batch of each worker behind it, so that a resume can check each against a digest.
    """

    def __init__(
        self, loader: StreamDescription, position: Position, bookmark: Bookmark | None = None, checked: bool = False
    ) -> None:
        self._loader, self._trains = loader, loader.context.stage == "train"
        batches = position.stream.skipped[1] if bookmark is None else bookmark.batches
        stream = position.stream._replace(bookmark=None, turns=position.stream.turns if bookmark else ())
        self.position = position._replace(batches=batches, entries=None, stream=stream, restored_by_user=False)
        self.finished, self.asked, self.samples = False, 0, 0
        self.digest: int | None = None  # the digest of the latest batch, if the stream has a state
        self.state = StreamState(())  # the stream's state after that batch
        self.first_state: StreamState | None = None  # after each worker's first batch of the pass
        self.compares_workers = bookmark is None  # after a bookmark, workers begin at different items
        self.after_pass: Callable[[], None] | None = None
        self._from_start = not has_begun(self.position)  # this reader sees all samples of the pass
        self._idle = IdleWorkers(loader, self._from_start)
        self._length = loader.length()
        self._states: deque[Bookmark] = deque([bookmark] if bookmark else [], maxlen=max(loader.workers, 1) + 1)
        self._digests: deque[int] = deque(maxlen=max(loader.workers, 1))
        self._mix_bookmarks = MixBookmarks(max(loader.workers, 1), bookmark)
        self._start(bookmark, checked)

    def _start(self, bookmark: Bookmark | None, checked: bool) -> None:
        loader = self._loader
        own_state = loader.keeps_own_state and self._trains
        loader_pass = loader.begin_pass(self.position, bookmark.state if bookmark and not own_state else None, checked)
        self._reader = LoaderReader(loader, loader_pass)
        self._drawn = DrawnSources(loader.stream if loader.copy is None else None)  # a copy's fetcher counts them
        self._mix_count = len(loader_pass.settings.mixes)
        self._mixes = MixPasses(loader.stream, loader_pass.settings.mixes if loader.copy is None else ())
        self._mixes.attach()
        self._scope: AbstractContextManager[None] = nullcontext()
        if not isinstance(loader.outer, Sequence):
            self._scope = IsolatedRng(loader_pass.settings.seed)
        # A strategy's wrapper may have read far ahead, so the loader's state is not that after the batch.
        self._keeper = StateKeeper(loader.loader, loader.stream) if own_state else None
        self._state = bookmark.state.workers[0] if bookmark else WorkerState()
        if loader.copy is not None and not loader.continuous:
            loader.copy.rewind()
        with self._scope:
            if self._keeper is not None and self._state.saved is not None:
                self._keeper.load(self._state.saved)
            if not self.at_length():
                self._reader.start()
                for _ in range(self._state.behind if self._keeper else 0):
                    self._reader.read()

    def at_length(self) -> bool:
        """Returns whether the pass has given all batches that the loader's length allows."""
        done, loader = self.position.batches, self._loader.loader
        if self._length is None or done < self._length:
            return False
        if not is_torch_loader(loader) or loader.drop_last or (not self._from_start and not self.samples):
            return True
        if self._loader.state_holder is not None and done == self._length and self.samples % self._loader.batch_size:
            return False  # a short batch was its last: let it see its end, where it may reset its state
        # Each worker of a stream can end on a short batch, so its samples take more batches than `len(loader)`.
        return done + 1 >= self._length + loader.num_workers or not 0 < self.samples < (length_of(loader.dataset) or 0)

    def read(self) -> Batch | None:
        if self.finished or self.at_length():
            return None
        self.asked += 1
        self._mixes.attach()
        with self._scope:
            try:
                delivery = self._delivery(self._reader.read())
            except StopIteration:
                self.finished = True
                self._idle.end()
                return None
        data, position = delivery.batch, self.position
        samples, done = delivery.samples or likely_rows(data), position.batches + 1
        self.samples += samples
        self._idle.batch(delivery.state)
        if self.asked in (1, self._loader.workers + 1):  # the first worker's first two batches
            note_repeated_work(self._loader)
        if done == position.stream.skipped[1] + 1 and self._trains:
            position = self._with_head(position, data)
        if delivery.state is not None and any(worker.saved for worker in delivery.state.workers):
            position = position._replace(stream=position.stream._replace(bookmark=self._bookmark(done, delivery)))
        if self._mix_count:
            position = position._replace(stream=position.stream._replace(turns=self._turns(delivery)))
        self.position = position._replace(batches=done)
        if done <= 2 and self.compares_workers:
            self._loader.check.workers(done - 1, data)
        rows = None if self._trains else self._rows(samples, delivery)
        return Batch(data, samples, self.position, self.at_length(), sources=delivery.sources, rows=rows)

    def _turns(self, delivery: Delivery) -> Turns | None:
        """Returns the turns of each worker's mixes. For a worker that has told nothing, those that were known stand."""
        if not delivery.mixes or any(len(each) != self._mix_count for each in delivery.mixes if each):
            return None
        known = self.position.stream.turns or ((0,) * self._mix_count,) * len(delivery.mixes)
        pairs = zip(delivery.mixes, known, strict=True)
        return tuple(tuple(count.turns for count in counts) if counts else before for counts, before in pairs)

    def _rows(self, samples: int, delivery: Delivery) -> Rows:
        context, loader = self._loader.context, self._loader.loader
        places = in_turns(context.rank, context.replicas, 0 if self.position.cycle else samples)
        counted = delivery.samples is not None and loader.batch_size is not None and self._reader.direct
        return Rows(self.position.batches, samples, places, counted)

    def _delivery(self, data: Any) -> Delivery:
        results, loader = self._reader.loader_pass.results, self._loader
        made = results.deliveries.popleft() if results.deliveries else Delivery(data, sources=self._drawn.take())
        if not (self._reader.direct or made.batch is data or not results.deliveries):
            results.stop_keeping_deliveries()  # nobody takes them, so they would pile up
            made = made._replace(mixes=())
        if self._mix_count:
            own = [self._mixes.counts()] if loader.copy is None else made.mixes
            made = made._replace(mixes=own if loader.follows_mixes else ())
        if self._keeper is None or loader.outer is not loader.loader:
            return made._replace(batch=data)
        saved = self._keeper.after_batch()
        self._state = WorkerState(saved) if saved else WorkerState(self._state.saved, self._state.behind + 1)
        return made._replace(batch=data, state=StreamState((self._state,)))

    def _with_head(self, position: Position, data: Any) -> Position:
        context, notes = self._loader.context, [each.notes for each in self._loader.splitters if each.notes]
        first_item = first_item_digest(context, notes[0], position.stream.first_item) if notes else None
        head = batch_digest(context, data, position.head)
        return position._replace(head=head, stream=position.stream._replace(first_item=first_item))

    def _bookmark(self, done: int, delivery: Delivery) -> Bookmark | None:
        assert delivery.state is not None
        self.digest, self.state = fingerprint(delivery.batch, sampled=True), delivery.state
        if self._from_start and done == self._loader.workers:
            self.first_state = self.state
        self._states.append(Bookmark(done, delivery.state))
        self._digests.append(self.digest)
        if len(self._states) != self._states.maxlen:
            newest = self._states[0] if self._states[0].digests else None
        else:
            newest = self._states[0]._replace(digests=tuple(self._digests))
        if self._mix_count and delivery.mixes:
            return self._mix_bookmarks.after_batch(newest, self.digest, delivery.mixes)
        return newest

    @property
    def dropped(self) -> int:
        """The number of samples that ``drop_last`` has cut off."""
        loader, seen = self._loader.loader, self._reader.loader_pass.results.dropped
        if is_torch_loader(loader) and loader.drop_last and self._from_start and self.samples and self.at_length():
            return 0 if self._loader.continuous else max(seen, (length_of(loader.dataset) or 0) - self.samples)
        return seen

    def close(self) -> None:
        self._reader.close(keep_workers=self._loader.continuous)
