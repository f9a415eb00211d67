"""Ends a pass after a number of batches."""

from lightning_data.loaders.batch import Batch, BatchIterator, Wrapper


class Limited(Wrapper):
    """Marks the last one, so that nothing is read beyond it."""

    def __init__(self, inner: BatchIterator, batches: int) -> None:
        super().__init__(inner)
        self._left = batches
        inner.limit(batches)

    def __next__(self) -> Batch:
        if self._left <= 0:
            raise StopIteration
        batch = next(self.inner)
        self._left -= 1
        return batch if self._left else batch._replace(last=True)
