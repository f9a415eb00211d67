"""`setup_dataloaders`: the loaders of a hand-written Fabric loop."""

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning_data.connector.loop_job import LoopJob
from lightning_data.connector.loop_loader import LoopLoader, check_one_loader
from lightning_data.loaders.context import Context, Stage
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.objects.containers import around_frozen
from lightning_data.options import FABRIC, DataOptions
from lightning_data.ranks.connect import connect, data_parallel_place

_jobs: "weakref.WeakKeyDictionary[Any, LoopJob]" = weakref.WeakKeyDictionary()  # by Fabric


def setup_dataloaders(
    fabric: Any,
    *loaders: Any,
    use_distributed_sampler: bool = True,
    move_to_device: bool = True,
    stage: Stage = "train",
    data: DataOptions | Mapping[str, Any] | None = None,
) -> Any:
    """Replaces ``fabric.setup_dataloaders``: returns one loader, or a list if given several.

    The results have ``state_dict`` and ``load_state_dict``, so they can go into the state for ``fabric.save`` and
    ``fabric.load``. They also have ``set_epoch``, ``gather_outputs`` and ``data_report``.

    Args:
        fabric: A ``Fabric`` that has been launched.
        loaders: DataLoaders, or other iterables of batches.
        use_distributed_sampler: Split them over the ranks. Every rank must then make this call.
        move_to_device: Move each batch to the rank's device.
        stage: With "train", each iteration is one epoch, and the ranks are padded to equal length. "val", "test" and
            "predict" give each sample once, so the ranks can have unequal numbers of batches.
        data: The settings for these loaders.

    Example:
        >>> loader = setup_dataloaders(fabric, DataLoader(dataset, 32, shuffle=True))
    """
    if not hasattr(fabric, "strategy") or not loaders:
        raise TypeError("Call `setup_dataloaders(fabric, loader, ...)`, with your `Fabric` and at least one loader.")
    fabric._validate_launched()  # Fabric has no public way to tell
    strategy, options = fabric.strategy, DataOptions() if data is None else FABRIC.read_options(data)
    if fabric not in _jobs:
        _jobs[fabric] = LoopJob(fabric.global_rank, partial(connect, strategy))
    job, (rank, replicas) = _jobs[fabric], data_parallel_place(strategy, distributed=False)
    prepared: list[PreparedLoader] = []
    for loader in loaders:
        check_one_loader(loader, FABRIC)
        base = Context(
            stage, rank=rank, replicas=replicas, split=use_distributed_sampler, options=options, caller=FABRIC
        )
        prepared.append(job.prepare(loader, base, strategy.process_dataloader, prepared))
    moves = move_to_device and fabric.device.type != "xla"  # whose strategy does that itself
    device, move = (fabric.device, partial(around_frozen, fabric.to_device)) if moves else (None, None)
    results = [LoopLoader(each, job, device, move) for each in prepared]
    return results[0] if len(results) == 1 else results
