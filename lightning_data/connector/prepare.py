"""Turns one of the user's loaders into this rank's description of it. The same steps serve every stage, and Fabric."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from lightning_data.connector.checks import check_our_samplers, check_same_dataset, hides_unsplit_loader, same_kinds
from lightning_data.loaders.choosing_seeds import choose_seeds
from lightning_data.loaders.context import Context
from lightning_data.loaders.cycle_iterator import CycleIterator
from lightning_data.loaders.epoch_calls import EpochListeners
from lightning_data.loaders.indexed.digests import digests_of
from lightning_data.loaders.indexed.index_source import index_source
from lightning_data.loaders.indexed.indexed_copy import IndexedCopy, IndexPasses
from lightning_data.loaders.indexed.loader import IndexedLoader
from lightning_data.loaders.indexed.rank_order import RankOrder
from lightning_data.loaders.integers import integers_in
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.loaders.rank_copy import Passes, RankCopy, has_own_iterator, held_iterators, original_of
from lightning_data.loaders.samplers.length_batch_sampler import LengthBatchSampler
from lightning_data.loaders.seeds import LoaderSeeds
from lightning_data.loaders.streams import hugging_face
from lightning_data.loaders.streams.loader import StreamLoader
from lightning_data.loaders.streams.sharding import ShardedStream, WatchedInit, splitters_of, stream_of
from lightning_data.loaders.streams.split_check import SplitCheck
from lightning_data.loaders.streams.splitter import Splitter
from lightning_data.loaders.streams.striding import Place
from lightning_data.objects.parts import (
    datasets_in,
    epoch_listeners_in,
    has_own_iter,
    has_state,
    holds_iterator,
    is_torch_loader,
    length_of,
    mixture_in,
    samplers_in,
)
from lightning_data.randomness import generators
from lightning_data.ranks.base import Ranks
from lightning_data.report.stats import Split
from lightning_data.workers.bad_samples.ledger import Ledger
from lightning_data.workers.bad_samples.mending import Refill
from lightning_data.workers.config import WorkerConfig
from lightning_data.workers.processes.renewal import only_seeds

Earlier = Sequence[PreparedLoader]  # the stage's loaders before this one


def prepare_dataloader(
    given: Any, context: Context, process: Callable[[Any], Any], earlier: Earlier = ()
) -> PreparedLoader:
    """A collective. ``process`` is the strategy's hook."""
    loader, cycle_to = _unwrap(given)
    indexable = is_torch_loader(loader) and not isinstance(loader.dataset, IterableDataset)
    if not (comparable := same_kinds(loader, indexable, context)):
        context = replace(context, ranks=Ranks(), split=False)
    context.stats.workers = loader.num_workers if is_torch_loader(loader) else 0
    prepared = _describe_indexed(loader, context, earlier) if indexable else _describe_stream(loader, context, earlier)
    return replace(prepared, cycle_to=cycle_to, comparable=comparable, outer=process(prepared.loader))


def prepare_combined(combined: Any, members: Sequence[PreparedLoader], context: Context) -> PreparedLoader:
    """For a combined loader that iterates its prepared members itself."""
    if context.stats.split in (Split.SAMPLES, Split.BATCHES):
        context.stats.split = Split.MEMBERS
    check = SplitCheck(context, [], 0, needed=not all(isinstance(member, IndexedLoader) for member in members))
    seeds = choose_seeds(None, None, replace(context, seeds=context.seeds._replace(own=context.seeds.shared)), ())
    listeners = EpochListeners(context.epoch_calls)
    return StreamLoader(
        original=combined,
        context=context,
        seeds=seeds,
        listeners=listeners,
        outer=combined,
        check=check,
        members=members,
    )


def _unwrap(loader: Any) -> tuple[Any, float | None]:
    if isinstance(loader, CycleIterator):
        return original_of(loader.loader), loader.length or math.inf
    return original_of(loader), None


def _describe_indexed(loader: DataLoader[Any], context: Context, earlier: Earlier) -> PreparedLoader:
    order = RankOrder(index_source(loader), loader.dataset, loader.sampler, context)
    integers, mix_sampler = integers_in(samplers_in(order.sampler)), check_our_samplers(order, loader.dataset, context)
    seeds = _split_order(order, choose_seeds(loader, order, context, earlier), loader.dataset, context)
    listeners = EpochListeners(context.epoch_calls)
    listeners.watch(epoch_listeners_in(loader.dataset))
    config = _worker_config(loader, context, endless=order.source.repeater is not None)
    if (ledger := _open_ledger(loader, order, context)) is not None:
        config, order.spares = replace(config, ledger=ledger), ledger.spares
    copy = IndexedCopy(loader, config, IndexPasses(loader, order, listeners, context))
    common = dict[str, Any](original=loader, context=context, seeds=seeds, listeners=listeners, copy=copy)
    if config.keep_workers and length_of(copy.loader) != order.steps():  # its epochs are windows on one iterator
        copy.passes.run_on()
        return StreamLoader(**common, check=SplitCheck(context, [], 0, needed=False), continuous=True)
    common.update(digests_of(loader.dataset, seeds))
    prepared = IndexedLoader(**common, earlier=tuple(earlier), integers=integers, mix_sampler=mix_sampler)
    prepared.mix_from(context.mixes.get(context.salt), context.epoch)
    return prepared


def _open_ledger(loader: DataLoader[Any], order: RankOrder, context: Context) -> Ledger | None:
    if not (limit := context.options.max_bad_samples):
        return None
    if has_own_iterator(loader):
        context.warn(
            "bad samples",
            f"`max_bad_samples` does not cover {context.name}, since `{type(loader).__name__}` runs its workers by"
            " itself. Use a plain `DataLoader`, which resumes as exactly.",
        )
        return None
    if context.stage != "train" and not (context.pad and context.replicas > 1):
        refill = Refill.NEVER
    elif isinstance(order.sampler, LengthBatchSampler) and not order.sampler._buckets.padded:
        refill = Refill.FROM_LATER
    else:
        refill = Refill.FROM_BATCH if order.layout.grouped or order.layout.divisible else Refill.FROM_ORDER
    return Ledger(limit, refill, context.stats, context.name, context.ranks, context.salt)


def _split_order(order: RankOrder, seeds: LoaderSeeds, dataset: object, context: Context) -> LoaderSeeds:
    """Deals it out if it is the same on all ranks. Returns the seeds that go with the outcome."""
    order.use_seeds(seeds.read())
    own = order.distributed_sampler is not None
    if context.replicas == 1 or own or not context.split:
        context.stats.split = Split.ALONE if context.replicas == 1 else Split.OWN if own else Split.OFF
        return seeds
    check_same_dataset(dataset, context)
    if len(set(context.ranks.gather(order.entries() if order.is_computed else order.prefix()))) == 1:
        order.deal_to(context.rank, context.replicas)
        context.stats.split = Split.BATCHES if order.layout.divisible else Split.SAMPLES
        return seeds
    context.stats.split = Split.DISAGREES
    context.warn(
        "unsplit",
        f"The `{type(order.sampler).__name__}` of {context.name} gives each rank other indices, so it is taken to"
        " split itself and is left whole. If it does, pass `use_distributed_sampler=False`. If it does not, samples"
        " will repeat: call `seed_everything(...)` before building it, and let it draw from a seeded generator.",
    )
    seeds = replace(seeds, held_ranks=Ranks(), states=list(map(generators.encode, seeds.held)))
    order.use_seeds(seeds.read())
    return seeds


def _describe_stream(loader: Any, context: Context, earlier: Earlier) -> PreparedLoader:
    """Only `shard` splits a stream: many split themselves, and a second split would lose data in silence."""
    splitters, listeners = splitters_of(loader), EpochListeners(context.epoch_calls)
    sources = [stream_of(loader), *(splitter.source for splitter in splitters)]
    continuous = holds_iterator(sources) or (is_torch_loader(loader) and bool(held_iterators(loader)))
    _bind(splitters, loader, context, runs_on=continuous or any(map(has_state, sources)))
    check = SplitCheck(context, splitters, context.stats.workers)
    check.archives()
    copy = _copy_stream(loader, splitters, listeners, context)
    context.stats.stream, context.stats.sharded = True, bool(splitters)
    if (mixture := mixture_in(sources[0])) is not None and (copy is not None or not context.stats.workers):
        context.stats.mixes(mixture.sizes)
    if context.replicas > 1:
        context.stats.split = Split.SHARD if splitters else Split.UNKNOWN
        if context.split and not splitters and hides_unsplit_loader(loader):
            kind = type(loader).__name__
            check.warn_unsplit(f"The DataLoader inside `{kind}` cannot be reached unless it is passed itself")
    prepared = StreamLoader(
        original=loader,
        context=context,
        seeds=choose_seeds(loader, None, context, earlier),
        listeners=listeners,
        copy=copy,
        integers=integers_in(datasets_in(*sources)),
        check=check,
        splitters=splitters,
        continuous=continuous and not (is_torch_loader(loader) and loader.num_workers and not _keeps_workers(loader)),
    )
    prepared.watch_listeners()
    return prepared


def _bind(splitters: list[Splitter], loader: Any, context: Context, runs_on: bool) -> None:
    batch_size = (loader.batch_size if is_torch_loader(loader) else None) or 1
    if mixture_in(stream_of(loader)) is not None:  # a small source has no whole batch for each worker
        batch_size = 1
    blocks = context.stage == "predict" and context.options.gather_predictions
    direct = isinstance(stream_of(loader), ShardedStream) and not (is_torch_loader(loader) and has_own_iter(loader))
    direct = direct or (isinstance(stream_of(loader), ShardedStream) and has_own_iterator(loader))
    for splitter in splitters:
        splitter.bind(Place(context.rank, context.replicas, batch_size, blocks, not context.pad, direct, runs_on))
        if hugging_face.is_stream(splitter.source) and context.ranks.size > 1:
            hugging_face.agree_on_order(splitter.source, context)
            splitter.split_again()


def _copy_stream(
    loader: Any, splitters: list[Splitter], listeners: EpochListeners, context: Context
) -> RankCopy | None:
    if not is_torch_loader(loader) or has_state(loader) or has_own_iterator(loader):
        return None  # it keeps its position in itself, where the user's code may look for it
    if isinstance(loader.dataset, IterDataPipe):
        return None  # torch's iterator splits and seeds these by their type
    config = _worker_config(loader, context, wrap_init=partial(WatchedInit, splitters) if splitters else None)
    sources = [loader.dataset, *(splitter.source for splitter in splitters)]
    if config.static and (
        holds_iterator(sources) or any(map(has_state, sources)) or not only_seeds(loader.worker_init_fn)
    ):
        config = replace(config, static=False)  # a new worker would start it from another place than a kept one
    return RankCopy(loader, config, Passes(listeners), sources[1:])


def _keeps_workers(loader: DataLoader[Any]) -> bool:
    return loader.persistent_workers or bool(held_iterators(loader))


def _worker_config(
    loader: DataLoader[Any], context: Context, endless: bool = False, wrap_init: Any = None
) -> WorkerConfig:
    name, keep_workers = f"{context.name} on rank {context.ranks.rank}", endless or bool(held_iterators(loader))
    own_iter = has_own_iter(loader)
    static = context.options.static_datasets and not (context.own_loop or own_iter or keep_workers)
    return WorkerConfig(
        name, context.options, context.stats, keep_workers, endless, own_iter, wrap_init, static, context.feed
    )
