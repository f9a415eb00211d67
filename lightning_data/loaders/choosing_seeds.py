"""Finds the generators that a loader was given, and chooses its seeds."""

from collections.abc import Sequence
from typing import Any

import torch

from lightning_data.loaders.context import Context
from lightning_data.loaders.fixed_seeds import FixedSeeds, seed_from
from lightning_data.loaders.indexed.rank_order import RankOrder
from lightning_data.loaders.seeds import LoaderSeeds
from lightning_data.loaders.streams.sharding import splitters_of
from lightning_data.objects.parts import datasets_in, direct_generators, generators_in, is_dataset, samplers_in
from lightning_data.order.keys import derive_seed
from lightning_data.randomness import generators
from lightning_data.ranks.base import Ranks


def choose_seeds(loader: Any, order: RankOrder | None, context: Context, earlier: Sequence[LoaderSeeds]) -> LoaderSeeds:
    """Returns a loader's seeds, given those of its stage's ``earlier`` loaders. A stream has no order. A collective."""
    ranks = context.ranks if order is not None and context.split else Ranks()
    reachable = context.ranks.size >= context.replicas  # this rank can communicate with all replicas
    if context.seeds.version == 1 or context.overfit or (order is None and not reachable):
        return fixed_seeds(loader, order, context, earlier, context.ranks)
    if order is None:
        by_stream = [[] if each.is_native else _in_stream(each.source, context) for each in splitters_of(loader)]
        held, held_ranks = [each for own in by_stream for each in own], context.ranks
    else:
        by_stream = []
        held = [] if order.is_computed else _in_sampler(order.sampler, context)
        held_ranks = ranks if order.distributed_sampler is None else Ranks()
    return LoaderSeeds(
        seed=ranks.broadcast(derive_seed(context.seeds.own, context.salt, 0)),
        shared=derive_seed(context.seeds.shared, context.salt),
        generator=_given_generator(loader, order),
        held=held,
        states=[] if order is None else held_ranks.broadcast(list(map(generators.encode, held))),
        counts=list(map(len, by_stream)),
        ranks=ranks,
        held_ranks=held_ranks,
        shuffle=order.sampler if order is not None and order.is_computed else None,
    )


def _in_stream(stream: Any, context: Context) -> list[Any]:
    unsearched: list[str] = []
    found = generators_in([stream], unsearched=unsearched) if context.options.seed_dataset_generators else {}
    note_unsearched(context, unsearched, "stream")
    return list(found.values())


def _in_sampler(sampler: Any, context: Context) -> list[Any]:
    unsearched: list[str] = []
    found = generators_in([sampler], skip=is_dataset, unsearched=unsearched)
    note_unsearched(context, unsearched, "sampler")
    return list(found.values())


def note_unsearched(context: Context, paths: Sequence[str], *roots: str) -> None:
    """Tells the report where a search for generators stopped short. It began at a list of objects named ``roots``."""
    if paths:
        _, root, *rest = paths[0].split(".")
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        context.stats.notes[f"generators of {roots[0]}"] = (
            f"The search for random generators stopped short of `{'.'.join([roots[int(root)], *rest])}`{more}. A"
            " generator in there is neither seeded nor restored by a resume, unless you also keep it in an attribute."
        )


def _given_generator(loader: Any, order: RankOrder | None) -> torch.Generator | None:
    holders = (order.sampler if order is not None and order.is_computed else None, loader)
    given = (getattr(holder, "generator", None) for holder in holders)
    generator = next((each for each in given if isinstance(each, torch.Generator)), None)
    return None if generator is torch.default_generator else generator


def fixed_seeds(
    loader: Any,
    order: RankOrder | None,
    context: Context,
    earlier: Sequence[LoaderSeeds] = (),
    among: Ranks | None = None,
) -> FixedSeeds:
    """Returns seeds as checkpoint format 1 derives them. A collective ``among`` ranks, if those are given.

    Loaders with equally seeded generators draw alike, as in torch. Loaders that share one must not.
    """
    all_ranks = among or Ranks()
    ranks = all_ranks if order is not None and context.split else Ranks()
    generator, splitters = _given_generator(loader, order), splitters_of(loader) if order is None else []
    seeded = context.options.seed_dataset_generators
    by_stream = [direct_generators(datasets_in(each.source)) if seeded else [] for each in splitters]
    held = (
        [each for own in by_stream for each in own] if order is None else direct_generators(samplers_in(order.sampler))
    )
    taken = {id(each) for other in earlier for each in (other.generator, *other.held) if each is not None}
    salt = "" if taken.isdisjoint(map(id, (generator, *held))) else context.salt
    seed = derive_seed(context.seeds.own, context.salt, 0) if generator is None else seed_from(generator, salt)
    shared, origins = (
        derive_seed(context.seeds.shared, context.salt),
        [list(map(generators.digest, own)) for own in by_stream],
    )
    origins = all_ranks.broadcast(origins) if splitters else origins
    digests = [digest for origin in origins for digest in origin]
    held_ranks = ranks if order is not None and order.distributed_sampler is None else Ranks()
    return FixedSeeds(
        seed=ranks.broadcast(seed),
        shared=shared,
        generator=generator,
        held=held,
        states=[] if order is None else held_ranks.broadcast(list(map(generators.encode, held))),
        counts=list(map(len, by_stream)),
        seed_ranks=ranks,
        salt=salt,
        stream_seed=derive_seed(str(origins), context.stage, salt)
        if context.ranks.size >= context.replicas
        else shared,
        twins=list(map(digests.index, digests)),
    )
