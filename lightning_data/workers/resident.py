"""The iterator over a `TensorDataset` that lies on the GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from lightning_data.workers.config import LoaderPass, WorkerConfig
from lightning_data.workers.gather import can_gather, gather
from lightning_data.workers.indexed import IndexedLoaderIter


def resident_iterator(
    loader: DataLoader[Any], config: WorkerConfig, next_pass: Callable[[], LoaderPass]
) -> IndexedLoaderIter | None:
    """None if code of the user's would notice, or if the dataset is too large."""
    feed, batched = config.feed, loader.batch_sampler is not None
    if feed is None or not (feed.moves_datasets and batched and can_gather(loader.dataset, loader.collate_fn)):
        return None
    dataset = feed.resident(loader.dataset)
    return None if dataset is None else _ResidentLoaderIter(loader, config, next_pass, dataset)


class _ResidentLoaderIter(IndexedLoaderIter):
    def __init__(
        self, loader: DataLoader[Any], config: WorkerConfig, next_pass: Callable[[], LoaderPass], dataset: object
    ) -> None:
        super().__init__(loader, config, next_pass, kept=True)
        assert config.feed is not None
        vars(self._parts).update(dataset=dataset, num_workers=0, pin_memory=False)
        self._gather, self._outlives_passes = partial(gather, move=config.feed.move_index), False
