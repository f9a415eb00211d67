"""Iterates one pass over a loader of files."""

from collections import deque

from lightning_data.loaders.batch import Batch, BatchIterator
from lightning_data.loaders.position import Position
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.loaders.reading import LoaderReader
from lightning_data.order.rows import Rows, in_turns
from lightning_data.pretraining.reading.server import compare_first_items
from lightning_data.pretraining.reading.stages import Stage
from lightning_data.pretraining.reading.states import carried_on
from lightning_data.ranks.base import Ranks
from lightning_data.workers.config import LoaderPass, PassResults, PassSettings

_COUNTED = 32  # batches that are read only to count what is left


class FilesIterator(BatchIterator):
    """Yields the batches from the states in ``settings``. It starts the workers when the first is asked for."""

    def __init__(
        self, loader: PreparedLoader, root: Stage, position: Position, settings: PassSettings, sharing: Ranks
    ) -> None:
        """``sharing`` has the ranks that open it now, if they may share a file."""
        self._loader, self._root, self._sharing = loader, root, sharing
        self._position = position._replace(entries=None, readers=settings.readers)
        self._results = PassResults(deque())
        self._reader = LoaderReader(loader, LoaderPass(settings, results=self._results))
        self._finished = False
        self._next_start: Position | None = None
        # An endless stream has no last batch to look for, and no rank runs out of it.
        self.reads_ahead, self.equal_steps = not root.is_endless, root.is_endless

    def __next__(self) -> Batch:
        if self._reader.started:
            batch = self._read()
        else:
            self._reader.start()
            batch = self._read()
            self._compare_shared_files()
        if batch is None:
            raise StopIteration
        self._position = batch.position
        return batch

    def _read(self) -> Batch | None:
        try:
            data = self._reader.read()
        except StopIteration:
            self._finished = True
            return None
        assert self._results.deliveries is not None
        made, context, before = self._results.deliveries.popleft(), self._loader.context, self._position
        samples, rows = made.samples or 0, None
        if context.stage != "train":
            places = in_turns(context.rank, context.replicas, 0 if before.cycle else samples)
            rows = Rows(before.batches, samples, places, self._loader.loader.batch_size is not None)
        position = before._replace(batches=before.batches + 1, readers=made.readers)
        return Batch(data, samples, position, sources=made.sources, rows=rows)

    def _compare_shared_files(self) -> None:
        known: dict[str, int] = {}
        for each in self._sharing.gather(dict(self._results.first_items)):
            compare_first_items(known, each, self._loader.name)

    def drop_rest(self, read_on: bool) -> None:
        stats = self._loader.context.stats
        if self._finished or not self._reader.started or self._position.cycle or self._root.is_endless:
            return
        for _ in range(_COUNTED if read_on else 0):
            if (batch := self._read()) is None:
                return
            stats.dropped += batch.samples
        stats.dropped_exact = False

    def close(self) -> Position:
        if self._next_start is None:
            context, position = self._loader.context, self._position
            context.stats.dropped += self._results.dropped
            if self._finished and context.stats.sources:  # one source has ended, and the others have unread items
                context.stats.dropped_exact = False
            self._reader.close()
            goes_on = context.stage == "train" and not context.overfit
            readers = carried_on(position.readers, self._root) if goes_on and position.readers else None
            self._next_start = position.after_pass()._replace(readers=readers)
        return self._next_start
