"""The iterator over a `TensorDataset` that has been moved to the GPU."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from lightning_data.objects.copies import shallow_copy
from lightning_data.workers.config import LoaderPass, WorkerConfig
from lightning_data.workers.gather import can_gather, gather
from lightning_data.workers.indexed import IndexedLoaderIter
from lightning_data.workers.transport.cuda import CudaFeed


def resident_iterator(
    loader: DataLoader[Any], config: WorkerConfig, next_pass: Callable[[], LoaderPass]
) -> IndexedLoaderIter | None:
    """Moves the dataset and returns an iterator over it, unless the user's code would notice or it is too large."""
    feed, batched = config.feed, loader.batch_sampler is not None
    if feed is None or not (batched and can_gather(loader.dataset, loader.collate_fn)):
        return None
    if (dataset := feed.resident(loader.dataset)) is None:
        return None
    moved = shallow_copy(loader)
    vars(moved).update(dataset=dataset, num_workers=0, pin_memory=False)
    return _ResidentLoaderIter(moved, replace(config, tuning=None), next_pass, static=True)


class _ResidentLoaderIter(IndexedLoaderIter):
    def _gathering(self) -> Callable[[Any, Any], Any]:
        return partial(gather, move=CudaFeed.move_index)
