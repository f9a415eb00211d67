"""The iterators that go around one loader's pass: a limit, a look ahead, and an end that all ranks agree on."""

import copy
import math
from typing import Any

import numpy as np
import torch

from lightning_data.loaders.batch import Batch, BatchIterator, EmptyLoaderError, Wrapper
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.loaders.reading import is_plain_loader, makes_new_batches, may_read_ahead
from lightning_data.objects.containers import children
from lightning_data.ranks.base import Ranks

_COMPARE_EVERY = 32  # batches, and more often before that


def is_time_to_compare(batches: int) -> bool:
    return batches > 1 and (batches % _COMPARE_EVERY == 0 or batches & (batches - 1) == 0)


class Limited(Wrapper):
    """Ends a pass after a number of batches, and marks the last, so that nothing is read beyond it."""

    def __init__(self, inner: BatchIterator, batches: int) -> None:
        super().__init__(inner)
        self._left = batches

    def __next__(self) -> Batch:
        if self._left <= 0:
            raise StopIteration
        batch = next(self.inner)
        self._left -= 1
        return batch if self._left else batch._replace(last=True)


class LookAhead(Wrapper):
    """Finds a pass's last batch by reading one batch ahead.

    Where that could overwrite a batch, it copies the batch first, and does so only once the loader's length is reached
    or if training must ``foresee`` an earlier end of a plain DataLoader, as it would with workers.
    """

    def __init__(self, inner: BatchIterator, loader: PreparedLoader, foresee: bool) -> None:
        super().__init__(inner)
        self._foresees = foresee and loader.context.stage == "train" and is_plain_loader(loader.loader)
        self._stats, self._freely, self._length = loader.context.stats, may_read_ahead(loader), loader.length()
        self._ahead: Batch | None = None

    def __next__(self) -> Batch:
        batch, self._ahead = self._ahead or next(self.inner), None
        if batch.last:
            return batch
        if not self._freely:
            due = batch.position.batches >= (self._length or math.inf) or (self._foresees and _is_plain(batch.data))
            if not due or (safe := _copied(batch)) is None:
                return batch
            batch = safe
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


class EndTogether(Wrapper):
    """Ends a pass on all ranks with the first that runs out. It costs one small agreement for each batch."""

    def __init__(self, inner: BatchIterator, loader: PreparedLoader, ranks: Ranks, at_start: bool) -> None:
        super().__init__(inner)
        self._loader, self._ranks, self._at_start, self._over = loader, ranks, at_start, False

    def __next__(self) -> Batch:
        if self._over:
            raise StopIteration
        batch = next(self.inner, None)
        own = [self._ranks.rank, 0, 0] if batch is None else [-1, 1, batch.last]
        lacking, having, last = self._ranks.all_reduce_max(own)
        if having and lacking >= 0 and self._at_start:
            raise EmptyLoaderError(
                f"Rank {lacking} has no data at all in {self._loader.name}, while other ranks have. Give every rank at"
                " least one batch: use more shards or fewer devices, or wrap the whole dataset in"
                " `lightning_data.shard(...)`."
            )
        self._at_start, self._over = False, lacking >= 0 or bool(last)
        if having and (self._over or (batch is not None and is_time_to_compare(batch.position.batches))):
            self._loader.compare_ranks(self._ranks)
        if batch is not None and self._over and not batch.last:
            batch = self._drop_rest_after(batch, is_used=lacking < 0)
        if batch is not None and lacking < 0:
            return batch._replace(last=self._over)
        if batch is not None and not batch.position.cycle:
            self._loader.context.stats.dropped += batch.samples
        raise StopIteration

    def _drop_rest_after(self, batch: Batch, is_used: bool) -> Batch:
        """Drops what follows the batch. That reads on in a stream, so a batch that may be in a buffer is copied."""
        at_risk = is_used and self._loader.indexed_length() is None and not makes_new_batches(self._loader)
        safe = _copied(batch) if at_risk else batch
        self.inner.drop_rest(read_on=safe is not None)
        return safe or batch


def _is_plain(value: Any) -> bool:
    """Returns whether a batch holds only tensors, arrays, numbers and text, for which a copy serves as well."""
    if (contents := children(value)) is not None:
        return all(map(_is_plain, contents))
    return isinstance(value, torch.Tensor | np.ndarray | np.generic | int | float | str | bytes | None)


def _copied(batch: Batch) -> Batch | None:
    """Returns the batch with a copy of its data, or None if that holds something like an open file."""
    try:
        return batch._replace(data=copy_of(batch.data))
    except Exception:
        return None


def copy_of(data: Any) -> Any:
    return copy.deepcopy(data, _clones(data))


def _clones(value: Any) -> dict[int, Any]:
    """Returns a clone of each tensor by its id, for ``deepcopy``, which would copy the whole base of a view."""
    if isinstance(value, torch.Tensor):
        pinned = value.layout is torch.strided and not value.is_nested and value.is_pinned()
        return {id(value): torch.empty_like(value, pin_memory=True).copy_(value) if pinned else value.clone()}
    return {key: clone for child in children(value) or () for key, clone in _clones(child).items()}
