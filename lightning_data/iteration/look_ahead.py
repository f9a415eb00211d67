"""Finds a pass's last batch by reading one batch ahead."""

from lightning_data.loaders.batch import Batch, BatchIterator, Wrapper
from lightning_data.report.stats import LoaderStats


class LookAhead(Wrapper):
    def __init__(self, inner: BatchIterator, stats: LoaderStats) -> None:
        super().__init__(inner)
        self._stats = stats
        self._ahead: Batch | None = None

    def __next__(self) -> Batch:
        batch, self._ahead = self._ahead or next(self.inner), None
        if batch.last:
            return batch
        self._ahead = next(self.inner, None)
        if self._ahead is None:
            return batch._replace(last=True)
        if self._ahead.position.entries is None and batch.position.entries is not None:
            return batch._replace(position=batch.position._replace(entries=None))  # both may stem from these entries
        return batch

    def drop_rest(self, read_on: bool) -> None:
        if self._ahead is not None and not self._ahead.position.cycle:
            self._stats.dropped += self._ahead.samples
        super().drop_rest(read_on)
