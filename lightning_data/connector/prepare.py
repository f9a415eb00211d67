"""Turns one of the user's loaders into this rank's. The same steps serve every stage, and Fabric."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset, IterDataPipe

from lightning_data.connector.checks import check_same_dataset, hides_unsplit_loader, subset_digest
from lightning_data.loaders.context import Context, Split
from lightning_data.loaders.cycling import CycleIterator
from lightning_data.loaders.feed import Feed
from lightning_data.loaders.first_batches import warn_unsplit
from lightning_data.loaders.index_source import index_source
from lightning_data.loaders.ordering import Ordering
from lightning_data.loaders.rank_copy import RankCopy, has_own_iterator, held_iterators, original_of
from lightning_data.loaders.sharding import WatchedInit, splitters_of, tie_generators
from lightning_data.loaders.splitter import Place
from lightning_data.loaders.user_state import counters, dataset_counters
from lightning_data.objects.parts import (
    Stateful,
    datasets_in,
    generators_in,
    has_own_iter,
    is_torch_loader,
    samplers_in,
)
from lightning_data.order.keys import mix
from lightning_data.order.layout import Tail


def prepare_dataloader(loader: Any, context: Context, process: Callable[[Any], Any]) -> Feed:
    """A collective. ``process`` is the strategy's hook."""
    feed = unwrap(loader, context)
    find_order(feed)
    feed.counters = counters(feed.original, feed.ordering and feed.ordering.sampler)
    feed.dataset_counters = dataset_counters(feed.original) if feed.ordering else None
    choose_seed(feed)
    choose_shard_seeds(feed)
    compare_kinds(feed)
    if feed.ordering is None:
        split_stream(feed)
    else:
        split_order(feed, feed.ordering)
    copy_for_rank(feed)
    feed.outer = process(feed.loader)
    feed.plan.wrapped = feed.outer is not feed.loader
    return feed


def unwrap(loader: Any, context: Context) -> Feed:
    if not isinstance(loader, CycleIterator):
        return Feed(original_of(loader), context)
    feed = Feed(original_of(loader.loader), context)
    feed.cycle_to = loader.length or math.inf
    return feed


def find_order(feed: Feed) -> None:
    loader, context = feed.original, feed.context
    if not is_torch_loader(loader) or isinstance(loader.dataset, IterableDataset):
        return
    ordering = feed.ordering = Ordering(index_source(loader), loader.dataset, loader.sampler)
    ordering.epoch, ordering.eager = context.epoch, has_own_iter(loader)
    ordering.prefetched = loader.num_workers > 0
    if not context.pad:
        ordering.tail = Tail.RAGGED if context.stage == "predict" else Tail.LEVEL
        ordering.blocks = _gathers(context)
    ordering.same_draws = context.stage != "train"
    if context.overfit:
        ordering.stop_shuffling()
    feed.identity["subset_indices"] = subset_digest(loader.dataset)


def _gathers(context: Context) -> bool:
    """Predictions of any type can be put in order only if ranks take the batches of one device."""
    return context.stage == "predict" and context.options.gather_predictions


def choose_seed(feed: Feed) -> None:
    """Reads a seed and never draws one, because DDP resets the global generators and one device does not."""
    holders = (feed.ordering and feed.ordering.is_computed and feed.ordering.sampler, feed.original)
    held = (getattr(holder, "generator", None) for holder in holders)
    generator = next((each for each in held if isinstance(each, torch.Generator)), None)
    context, ordering = feed.context, feed.ordering
    streams = [each.source for each in splitters_of(feed.original)]
    others = generators_in(samplers_in(ordering.sampler) if ordering else datasets_in(*streams))
    feed.generator_salt = context.salt_for(others if generator is None else [generator, *others])
    if ordering is not None:
        ordering.generator_salt = feed.generator_salt
    if generator is None or generator is torch.default_generator:
        feed.reseed(mix(context.own_seed, context.salt, context.repeat))
    else:
        feed.reseed(mix(generator.initial_seed(), feed.generator_salt, context.repeat))


def choose_shard_seeds(feed: Feed) -> None:
    """One for the global generators and one for those that a stream holds. All ranks need the same."""
    context, splitters = feed.context, splitters_of(feed.original)
    own = [context.origins.setdefault(each, each.digests()) for each in splitters]
    origins = context.ranks.broadcast(own)
    tie_generators(splitters, origins)
    shared = mix(context.shared_seed, context.salt)
    reachable = context.ranks.size >= context.replicas
    feed.shard_seeds = [shared, mix(str(origins), context.stage, feed.generator_salt) if reachable else shared]


def compare_kinds(feed: Feed) -> None:
    context = feed.context
    kinds = context.ranks.gather((feed.ordering is not None, type(feed.original).__name__))
    if len(set(kinds)) > 1:
        if context.split and context.replicas > 1 and any(indexable for indexable, _ in kinds):
            found = ", ".join(sorted({f"{'an indexable' if kind[0] else 'a streaming'} `{kind[1]}`" for kind in kinds}))
            raise RuntimeError(
                f"The ranks hold different kinds of loader as {context.name}: {found}. Give all the same, or pass"
                " `use_distributed_sampler=False` if each rank is meant to have its own."
            )
        feed.checked = feed.diverged = True


def split_order(feed: Feed, ordering: Ordering) -> None:
    context, tally = feed.context, feed.tally
    if not context.split:
        own = ordering.distributed_sampler is not None
        tally.split = Split.ALONE if context.replicas == 1 else Split.OWN if own else Split.OFF
        return
    seed, states = context.ranks.broadcast((feed.seed, ordering.generator_states))
    feed.reseed(seed)
    if ordering.distributed_sampler is not None:
        tally.split = Split.OWN if context.replicas > 1 else Split.ALONE
        return
    own_states, ordering.generator_states = ordering.generator_states, states
    if context.replicas == 1:
        return
    check_same_dataset(feed.original.dataset, feed.identity["subset_indices"], context)
    beginning = ordering.entries() if ordering.is_computed else ordering.prefix()
    if len(set(context.ranks.gather(beginning))) == 1:
        ordering.rank, ordering.replicas = context.rank, context.replicas
        tally.split = Split.BATCHES if ordering.layout.divisible else Split.SAMPLES
        return
    ordering.generator_states, tally.split = own_states, Split.DISAGREES
    context.warn(
        "unsplit",
        f"The `{type(ordering.sampler).__name__}` of {context.name} gives each rank other indices, so it is taken to"
        " split itself and is left whole. If it does, pass `use_distributed_sampler=False`. If it does not, samples"
        " will repeat: call `seed_everything(...)` before building it, and let it draw from a seeded generator.",
    )


def split_stream(feed: Feed) -> None:
    """Only `shard` splits a stream: many split themselves, and a second split would lose data in silence."""
    loader, context = feed.original, feed.context
    feed.splitters = splitters_of(loader)
    batch_size = (loader.batch_size if is_torch_loader(loader) else None) or 1
    for splitter in feed.splitters:
        splitter.bind(Place(context.rank, context.replicas, batch_size, _gathers(context), exact=not context.pad))
    feed.tally.stream, feed.tally.sharded = True, bool(feed.splitters)
    if context.replicas > 1:
        feed.tally.split = Split.SHARD if feed.splitters else Split.UNKNOWN
        if context.split and not feed.splitters and hides_unsplit_loader(loader):
            warn_unsplit(
                feed, f"The DataLoader inside `{type(loader).__name__}` cannot be reached unless it is passed itself"
            )
            feed.checked = True


def copy_for_rank(feed: Feed) -> None:
    loader, plan, ordering = feed.original, feed.plan, feed.ordering
    if not is_torch_loader(loader):
        return
    feed.tally.workers = loader.num_workers
    if ordering is None and (isinstance(loader, Stateful) or has_own_iterator(loader)):
        return  # it keeps its position in itself, where the user's code may look for it
    if isinstance(loader.dataset, IterDataPipe):
        return  # torch's iterator splits and seeds these by their type
    plan.own_threads, plan.own_iterator = has_own_iter(loader), has_own_iterator(loader)
    plan.keep_workers = bool(held_iterators(loader))
    if feed.splitters:
        plan.wrap_init = partial(WatchedInit, feed.splitters)
    if ordering is not None:
        plan.tickets, plan.endless = ordering.tickets, ordering.source.repeater is not None
        plan.keep_workers |= plan.endless
    feed.copy = RankCopy(loader, ordering, plan)
    feed.loader = feed.outer = feed.copy.loader
    if plan.keep_workers and (ordering is None or feed.length() != ordering.steps()):
        feed.continuous = True  # its epochs are windows on one endless iterator
        if ordering is not None:
            ordering.continuous = True
