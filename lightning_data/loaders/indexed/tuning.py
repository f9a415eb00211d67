"""Decides whether ``auto_workers`` covers a loader over indexable data."""

import multiprocessing
from typing import Any

from torch.utils.data import DataLoader

from lightning_data.loaders.context import Context
from lightning_data.loaders.rank_copy import overrides_get_iterator
from lightning_data.objects.parts import generators_in
from lightning_data.workers.auto.resources import share_of_machine
from lightning_data.workers.auto.tuner import Tuner
from lightning_data.workers.config import Tuning


def tuning_for(loader: DataLoader[Any], context: Context, order_is_computed: bool) -> Tuning | None:
    """Returns the loader's tuning, which goes on after a reload, or None if its workers stay fixed. A collective."""
    stats, obstacle = context.stats, _obstacle(loader, context)
    stats.tunable = obstacle is None
    if not context.options.auto_workers:
        return None
    known = {} if context.own_loop else context.tuning  # the loaders that a hook prepares all have one salt
    if context.salt not in known:
        share = share_of_machine(context.ranks, context.replicas)
        known[context.salt] = Tuning(Tuner(loader.num_workers, share.cores), share.local_ranks)
    if obstacle is not None:
        stats.notes["workers"] = f"auto_workers leaves its workers as they are, since {obstacle}"
        return None
    tuning = known[context.salt]
    if loader.num_workers and not tuning.tuner.workers:  # this dataset may rely on being in a worker
        tuning.tuner.workers = loader.num_workers
    stats.workers = tuning.tuner.workers
    return tuning._replace(order_is_computed=order_is_computed)


def _obstacle(loader: DataLoader[Any], context: Context) -> str | None:
    if overrides_get_iterator(loader):
        return f"{type(loader).__name__} runs them by itself"
    if multiprocessing.current_process().daemon:
        return "a daemonic process can start none"
    if not context.seeds_datasets and generators_in((loader.dataset, loader.collate_fn)):
        return "it holds a generator that is not seeded for each batch, whose draws would depend on them"
    return None
