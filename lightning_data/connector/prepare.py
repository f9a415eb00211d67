"""Turns a user's loader into this rank's description of it. The same steps serve every stage and loop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from lightning_data.caching.joining import join_caches
from lightning_data.connector.checks import check_our_samplers, check_same_dataset, hides_unsplit_loader, same_kinds
from lightning_data.loaders.choosing_seeds import choose_seeds
from lightning_data.loaders.context import Context
from lightning_data.loaders.cycle_iterator import CycleIterator
from lightning_data.loaders.epoch_calls import EpochListeners
from lightning_data.loaders.indexed.digests import digests_of
from lightning_data.loaders.indexed.index_passes import IndexPasses
from lightning_data.loaders.indexed.indexed_copy import IndexedCopy
from lightning_data.loaders.indexed.loader import IndexedLoader
from lightning_data.loaders.indexed.rank_order import RankOrder
from lightning_data.loaders.indexed.tuning import tuning_for
from lightning_data.loaders.integers import integers_in
from lightning_data.loaders.passes import Passes
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.loaders.rank_copy import RankCopy, original_of, overrides_get_iterator
from lightning_data.loaders.samplers.base import SeededSampler
from lightning_data.loaders.samplers.mix_progress import MixProgress
from lightning_data.loaders.seeds import EpochSeeds, LoaderSeeds, SamplerStart
from lightning_data.loaders.streams import hugging_face
from lightning_data.loaders.streams.loader import StreamLoader, stream_integers
from lightning_data.loaders.streams.sharding import ShardedStream, WatchedInit, splitters_of, stream_of
from lightning_data.loaders.streams.split_check import SplitCheck
from lightning_data.loaders.streams.splitter import Splitter
from lightning_data.loaders.streams.striding import ShardSpec
from lightning_data.loaders.worker_setup import indexed_config, keeps_workers, stream_config, warn_of_uncovered_stream
from lightning_data.objects.parts import (
    epoch_listeners_in,
    has_state,
    holds_iterator,
    is_torch_loader,
    length_of,
    multi_source_stage,
    overrides_iter,
    samplers_in,
)
from lightning_data.pretraining.reading.loader import describe_files
from lightning_data.randomness import generators
from lightning_data.ranks.base import Ranks
from lightning_data.report.stats import Split
from lightning_data.workers.lifetime import held_iterators

Earlier = Sequence[PreparedLoader]  # the stage's loaders before this one


def prepare_dataloader(
    given: Any, context: Context, process: Callable[[Any], Any], earlier: Earlier = (), epoch: int = 0
) -> PreparedLoader:
    """Returns this rank's description of a loader that is built in ``epoch``. A collective.

    ``process`` is the strategy's hook, which may wrap the rank's copy.
    """
    loader, cycle_to = _unwrap(given)
    indexable = is_torch_loader(loader) and not isinstance(loader.dataset, IterableDataset)
    if not (comparable := same_kinds(loader, indexable, context)):
        context = replace(context, ranks=Ranks(), split=False)
    context.stats.workers = loader.num_workers if is_torch_loader(loader) else 0
    if indexable:
        prepared = _describe_indexed(loader, context, earlier, epoch)
    else:
        prepared = describe_files(loader, context) or _describe_stream(loader, context, earlier)
    _share_caches(loader, [] if indexable else splitters_of(loader), context)
    return replace(prepared, cycle_to=cycle_to, comparable=comparable, outer=process(prepared.loader))


def prepare_combined(combined: Any, members: Sequence[PreparedLoader], context: Context) -> PreparedLoader:
    """Returns the description of a combined loader that iterates its prepared members itself."""
    if context.stats.split in (Split.SAMPLES, Split.BATCHES):
        context.stats.split = Split.MEMBERS
    check = SplitCheck(context, [], 0, needed=any(member.indexed_length() is None for member in members))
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


def _share_caches(loader: Any, splitters: list[Splitter], context: Context) -> None:
    """Lets a node's ranks share the loader's caches if we split it, and tells the report of them. A collective."""
    parts = [loader.dataset, loader.collate_fn] if is_torch_loader(loader) else [loader]
    parts += [splitter.source for splitter in splitters]
    split = context.stats.split in (Split.SAMPLES, Split.BATCHES, Split.SHARD, Split.FILES)
    rank = context.ranks.rank if context.ranks.size > 1 else context.rank
    context.stats.caches.update(join_caches(parts, context.ranks, rank, split))


def _describe_indexed(loader: DataLoader[Any], context: Context, earlier: Earlier, epoch: int) -> PreparedLoader:
    order = RankOrder.of(loader, context)
    integers = integers_in(samplers_in(order.sampler))
    mixer = _find_mixer(check_our_samplers(order, context), context)
    order = _with_progress(order, mixer)
    seeds = choose_seeds(loader, order, context, [each.seeds for each in earlier])
    order, seeds, first = _split_order(order, seeds, epoch)
    listeners = EpochListeners(context.epoch_calls)
    listeners.watch(epoch_listeners_in(loader.dataset))
    config = indexed_config(loader, context, order.source.repeater is not None, order.sampler, order.layout)
    config = replace(config, tuning=tuning_for(loader, context, order.is_computed))
    order = replace(order, spares=config.spares)
    copy = IndexedCopy(loader, config, IndexPasses(loader, order, listeners, first))
    common = dict[str, Any](original=loader, context=context, seeds=seeds, listeners=listeners, copy=copy)
    if config.reuses_one_iterator and length_of(copy.loader) != copy.passes.order_steps():
        copy.passes.run_on()  # the loader cuts its epochs from one endless iterator, so it is read as a stream
        return StreamLoader(**common, check=SplitCheck(context, [], 0, needed=False), continuous=True, order=order)
    common.update(digests_of(loader.dataset, seeds))
    return IndexedLoader(**common, earlier=tuple(earlier), integers=integers, mixer=mixer)


def _with_progress(order: RankOrder, mixer: SeededSampler[Any] | None) -> RankOrder:
    """Lets a mix go on from what was trained on, also by the loader that this one replaces."""
    context = order.context
    if context.stage != "train" or all(part._source_sizes() is None for part in order.our_samplers):
        return order
    progress = context.sampler_progress.setdefault(context.salt, MixProgress())
    return order if mixer is None or context.overfit else replace(order, progress=progress)


def _find_mixer(samplers: list[SeededSampler[Any]], context: Context) -> SeededSampler[Any] | None:
    """Returns the sampler that draws from several sources, if any, and tells the report of those."""
    for sampler in samplers:
        if (sizes := sampler._source_sizes()) is not None:
            context.stats.mixes(sizes)
            return sampler
    return None


def _split_order(order: RankOrder, seeds: LoaderSeeds, epoch: int) -> tuple[RankOrder, LoaderSeeds, EpochSeeds]:
    """Deals the order out if all ranks have the same. Returns it with the loader's and the first epoch's seeds."""
    context, first = order.context, replace(seeds.read(), sampler=SamplerStart(epoch))
    if context.replicas == 1:
        context.stats.split = Split.ALONE
    elif order.distributed_sampler is not None:
        context.stats.split = Split.OWN
    elif not context.split:
        context.stats.split = Split.OFF
    elif _is_same_on_all_ranks(order := order.copyable(), first):
        order = replace(order, rank=context.rank, replicas=context.replicas)
        context.stats.split = Split.BATCHES if order.layout.divisible else Split.SAMPLES
    else:
        context.stats.split = Split.DISAGREES
        context.warn(
            "unsplit",
            f"The `{type(order.sampler).__name__}` of {context.name} gives each rank other indices, so it is taken to"
            f" split itself and is left whole. If it does, {context.caller.leaves_whole}. If it does not, samples will"
            f" repeat: call {context.caller.seeds} before building it, and let it draw from a seeded generator.",
        )
        seeds = replace(seeds, held_ranks=Ranks(), states=list(map(generators.encode, seeds.held)))
        first = replace(seeds.read(), sampler=first.sampler)
    return order, seeds, first


def _is_same_on_all_ranks(order: RankOrder, seeds: EpochSeeds) -> bool:
    check_same_dataset(order.dataset, order.context)
    return len(set(order.context.ranks.gather(order.entries(seeds) if order.is_computed else order.prefix(seeds)))) == 1


def _describe_stream(loader: Any, context: Context, earlier: Earlier) -> PreparedLoader:
    """Describes a stream, which is split only under `shard`: a second split would lose data in silence."""
    splitters, listeners = splitters_of(loader), EpochListeners(context.epoch_calls)
    sources = [stream_of(loader), *(splitter.source for splitter in splitters)]
    continuous = holds_iterator(sources) or (is_torch_loader(loader) and bool(held_iterators(loader)))
    _bind_splitters(splitters, loader, context, continues=continuous or any(map(has_state, sources)))
    check = SplitCheck(context, splitters, context.stats.workers)
    check.compare_file_orders()
    warn_of_uncovered_stream(loader, context)
    copy = _copy_stream(loader, splitters, listeners, context)
    context.stats.stream, context.stats.sharded = True, bool(splitters)
    stage = multi_source_stage(stream_of(loader))
    if stage is not None and (copy is not None or not context.stats.workers):  # torch's own workers count no sources
        context.stats.mixes(stage._source_sizes() or {})
    if context.replicas > 1:
        context.stats.split = Split.SHARD if splitters else Split.UNKNOWN
        if context.split and not splitters and hides_unsplit_loader(loader):
            kind = type(loader).__name__
            check.warn_unsplit(f"The DataLoader inside `{kind}` cannot be reached unless it is passed itself")
    spare = tuple(at for at, splitter in enumerate(splitters) if splitter.spare)
    prepared = StreamLoader(
        original=loader,
        context=context,
        seeds=replace(choose_seeds(loader, None, context, [each.seeds for each in earlier]), spare=spare),
        listeners=listeners,
        copy=copy,
        integers=stream_integers(stream_of(loader), splitters, spare),
        check=check,
        splitters=splitters,
        continuous=continuous and not (is_torch_loader(loader) and loader.num_workers and not keeps_workers(loader)),
    )
    prepared.watch_listeners()
    return prepared


def _bind_splitters(splitters: list[Splitter], loader: Any, context: Context, continues: bool) -> None:
    """Tells each splitter its rank, and how the loader batches its items. A collective."""
    stream, is_torch = stream_of(loader), is_torch_loader(loader)
    batch_size = (loader.batch_size if is_torch else None) or 1
    if multi_source_stage(stream) is not None:  # a small source has no whole batch for each worker
        batch_size = 1
    own_iteration = is_torch and overrides_iter(loader)
    spec = ShardSpec(
        context.rank,
        context.replicas,
        batch_size,
        whole_batches=context.stage == "predict" and context.options.gather_predictions,
        exact=not context.pad,
        feeds_loader=isinstance(stream, ShardedStream) and (not own_iteration or overrides_get_iterator(loader)),
        continues=continues,
    )
    Splitter.bind_all(splitters, spec)
    for splitter in splitters:
        if hugging_face.is_stream(splitter.source) and context.ranks.size > 1:
            hugging_face.agree_on_order(splitter.source, context)
            splitter.split_again()


def _copy_stream(
    loader: Any, splitters: list[Splitter], listeners: EpochListeners, context: Context
) -> RankCopy | None:
    """Returns this rank's copy of the loader, or None if the user's own loader must be iterated."""
    if not is_torch_loader(loader) or has_state(loader) or overrides_get_iterator(loader):
        return None  # it keeps its position in itself, where the user's code may look for it
    if isinstance(loader.dataset, IterDataPipe):
        return None  # torch's iterator splits and seeds a DataPipe by its type
    sources = [loader.dataset, *(splitter.source for splitter in splitters)]
    config = stream_config(loader, context, sources, partial(WatchedInit, splitters) if splitters else None)
    return RankCopy(loader, config, Passes(listeners), sources[1:])
