"""Makes the `WorkerConfig` of a loader."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from lightning_data.loaders.context import Context
from lightning_data.loaders.rank_copy import overrides_get_iterator
from lightning_data.loaders.samplers.base import SeededSampler
from lightning_data.objects.parts import generators_in, has_state, holds_iterator, overrides_iter
from lightning_data.order.layout import Layout
from lightning_data.workers.bad_samples.log import BadSampleLog
from lightning_data.workers.bad_samples.replacing import Refill
from lightning_data.workers.config import WorkerConfig
from lightning_data.workers.lifetime import Lifetime, choose_lifetime, held_iterators
from lightning_data.workers.static.renewal import only_seeds


def indexed_config(
    loader: DataLoader[Any], context: Context, endless: bool, sampler: Any, layout: Layout
) -> WorkerConfig:
    log = _bad_sample_log(loader, context, sampler, layout)
    return replace(_worker_config(loader, context, endless), bad_samples=log)


def stream_config(loader: DataLoader[Any], context: Context, sources: Sequence[Any], wrap_init: Any) -> WorkerConfig:
    config = _worker_config(loader, context, wrap_init=wrap_init)
    if config.static and (
        holds_iterator(sources) or any(map(has_state, sources)) or not only_seeds(loader.worker_init_fn)
    ):
        config = replace(config, static=False)  # a new worker would start it from another place than a kept one
    return config


def files_config(loader: DataLoader[Any], context: Context) -> WorkerConfig:
    limit = context.options.max_bad_samples
    log = BadSampleLog(limit, Refill.NEVER, context.stats, context.name, context.ranks, context.salt) if limit else None
    return replace(_worker_config(loader, context), static=False, bad_samples=log)


def _bad_sample_log(loader: DataLoader[Any], context: Context, sampler: Any, layout: Layout) -> BadSampleLog | None:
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


def warn_of_uncovered_stream(stream_loader: Any, context: Context) -> None:
    """Says that ``max_bad_samples`` does not apply to a stream. A list of ready batches has nothing that could fail."""
    if context.options.max_bad_samples and not isinstance(stream_loader, list | tuple):
        context.stats.notes["stream errors"] = "`max_bad_samples` does not cover it, since it is a stream."
        context.warn(
            "bad samples",
            f"`max_bad_samples` does not cover {context.name}, since a stream cannot go on after it has raised. An"
            " error in it ends the run. Catch errors inside its `__iter__`, or use an indexable dataset.",
        )


def keeps_workers(loader: DataLoader[Any]) -> bool:
    """Returns whether the user has made the loader's workers outlive a pass."""
    return choose_lifetime(loader) is Lifetime.PERSISTENT


def may_load_ahead(loader: DataLoader[Any], config: WorkerConfig, context: Context) -> bool:
    """Returns whether workers may load the next pass early: no batch may depend on what its worker loaded before."""
    if not (config.static and loader.persistent_workers):
        return config.static
    has_unseeded_generators = not context.seeds_datasets and generators_in((loader.dataset, loader.collate_fn))
    return not has_unseeded_generators and only_seeds(loader.worker_init_fn)


def _worker_config(
    loader: DataLoader[Any], context: Context, endless: bool = False, wrap_init: Any = None
) -> WorkerConfig:
    reuses_one_iterator, own_iter = endless or bool(held_iterators(loader)), overrides_iter(loader)
    return WorkerConfig(
        name=f"{context.name} on rank {context.ranks.rank}",
        options=context.options,
        stats=context.stats,
        reuses_one_iterator=reuses_one_iterator,
        endless=endless,
        own_threads=own_iter,
        wrap_init=wrap_init,
        static=context.options.static_datasets and not (context.own_loop or own_iter or reuses_one_iterator),
        feed=None if context.own_loop or own_iter else context.feed,
        caller=context.caller,
        draws=context.draws,
    )
