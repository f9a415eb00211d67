"""`DataConnector`: owns the loaders of a job. It needs no Lightning."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from lightning_data.connector.loop_job import LoopJob
from lightning_data.connector.loop_loader import LoopLoader, check_one_loader
from lightning_data.loaders.context import Context, Stage
from lightning_data.options import PLAIN_LOOP, DataOptions
from lightning_data.ranks.connect import connect_group


class DataConnector:
    """Splits, seeds and resumes the loaders of a plain torch loop. A Trainer has one as ``trainer.data_connector``.

    Args:
        options: The settings for all its loaders.
        process_group: The ranks over which the data is split. By default those of ``torch.distributed``'s world, or
            this process alone if there is no world.

    Example:
        >>> connector = DataConnector(DataOptions(threads=8))
        >>> loader = connector.prepare_dataloader(DataLoader(dataset, 32, shuffle=True))
    """

    def __init__(
        self,
        options: DataOptions | Mapping[str, Any] | None = None,
        *,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        self._options = DataOptions() if options is None else PLAIN_LOOP.read_options(options)
        self._process_group = process_group
        self._job: LoopJob | None = None

    @property
    def options(self) -> DataOptions:
        return self._options

    def prepare_dataloader(self, dataloader: Any, stage: Stage = "train") -> Any:
        """Returns this rank's share of a loader. Every rank must call it. Batches stay on the CPU.

        The result has ``set_epoch``, ``state_dict``, ``load_state_dict``, ``gather_outputs`` and ``data_report``.

        Args:
            dataloader: A DataLoader, or another iterable of batches.
            stage: "train" pads the ranks to equal length. "val", "test" and "predict" give each sample once.

        Example:
            >>> for batch in connector.prepare_dataloader(loader, "val"): ...
        """
        check_one_loader(dataloader, PLAIN_LOOP)
        if self._job is None or self._job.ranks().size == 1:  # a world may have been made since
            ranks = connect_group(self._process_group)
            if self._job is None or ranks.size > 1:
                self._job = LoopJob(ranks.rank, lambda: ranks)
        job = self._job
        base = Context(stage, rank=job.rank, replicas=job.ranks().size, options=self._options, caller=PLAIN_LOOP)
        return LoopLoader(job.prepare(dataloader, base, lambda loader: loader, ()), job, None, None)
