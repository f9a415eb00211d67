"""Decides how a loader's workers are set up, and how long they live."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from lightning_data.loaders.context import Context
from lightning_data.loaders.rank_copy import held_iterators, overrides_get_iterator
from lightning_data.loaders.samplers.base import SeededSampler
from lightning_data.objects.parts import has_state, holds_iterator, overrides_iter
from lightning_data.order.layout import Layout
from lightning_data.workers.bad_samples.ledger import BadSampleLog
from lightning_data.workers.bad_samples.mending import Refill
from lightning_data.workers.config import WorkerConfig
from lightning_data.workers.processes.renewal import only_seeds


def indexed_config(
    loader: DataLoader[Any], context: Context, endless: bool, sampler: Any, layout: Layout
) -> WorkerConfig:
    return replace(_worker_config(loader, context, endless), ledger=_open_ledger(loader, context, sampler, layout))


def stream_config(loader: DataLoader[Any], context: Context, sources: Sequence[Any], wrap_init: Any) -> WorkerConfig:
    config = _worker_config(loader, context, wrap_init=wrap_init)
    if config.static and (
        holds_iterator(sources) or any(map(has_state, sources)) or not only_seeds(loader.worker_init_fn)
    ):
        config = replace(config, static=False)  # a new worker would start it from another place than a kept one
    return config


def _open_ledger(loader: DataLoader[Any], context: Context, sampler: Any, layout: Layout) -> BadSampleLog | None:
    if not (limit := context.options.max_bad_samples):
        return None
    if overrides_get_iterator(loader):
        context.warn(
            "bad samples",
            f"`max_bad_samples` does not cover {context.name}, since `{type(loader).__name__}` runs its workers by"
            " itself. Use a plain `DataLoader`, which resumes as exactly.",
        )
        return None
    if context.stage != "train" and not (context.pad and context.replicas > 1):
        refill = Refill.NEVER
    elif isinstance(sampler, SeededSampler) and sampler._sums_lengths:
        refill = Refill.FROM_LATER
    else:
        refill = Refill.FROM_BATCH if layout.grouped or layout.divisible else Refill.FROM_ORDER
    return BadSampleLog(limit, refill, context.stats, context.name, context.ranks, context.salt)


def keeps_workers(loader: DataLoader[Any]) -> bool:
    return loader.persistent_workers or bool(held_iterators(loader))


def _worker_config(
    loader: DataLoader[Any], context: Context, endless: bool = False, wrap_init: Any = None
) -> WorkerConfig:
    name, keep_workers = f"{context.name} on rank {context.ranks.rank}", endless or bool(held_iterators(loader))
    own_iter = overrides_iter(loader)
    static = context.options.static_datasets and not (context.own_loop or own_iter or keep_workers)
    return WorkerConfig(
        name,
        context.options,
        context.stats,
        keep_workers,
        endless,
        own_iter,
        wrap_init,
        static,
        context.feed,
        caller=context.caller,
    )
