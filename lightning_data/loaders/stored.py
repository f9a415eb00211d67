"""A loader's position as plain data, and the way back from it."""

from numbers import Integral
from typing import Any

from torch.utils.data import DistributedSampler

from lightning_data.loaders.feed import Feed, OwnState, Position
from lightning_data.loaders.passes import RESUME_CURE
from lightning_data.objects.parts import generator_holder, length_of
from lightning_data.randomness.global_rng import RngState

_OWN_CODE_CURE = "If code of your own skips the data that was used, remove it: the Trainer does that by itself."
_SEED_CURE = "A random split repeats only after `seed_everything(...)`, or with a seeded `generator`."


def describe(feed: Feed) -> dict[str, Any]:
    """What the position of this epoch refers to."""
    loader, ordering = feed.loader, feed.ordering
    facts = {
        "key": feed.name[feed.name.find("[") :] if "[" in feed.name else "",
        "kind": "stream" if ordering is None else "indexable",
        **feed.identity,
    }
    if ordering is None:
        return {**facts, "loader_class": type(feed.original).__name__, "length": length_of(loader)}
    sampler = ordering.sampler
    facts.update(
        dataset_length=length_of(feed.dataset), sampler=type(sampler).__name__, sampler_length=ordering.entries()
    )
    if type(sampler) is DistributedSampler:
        facts.update(
            sampler_length=length_of(sampler.dataset), shuffle=bool(sampler.shuffle), sampler_seed=int(sampler.seed)
        )
    elif ordering.is_computed:
        facts.update(replacement=getattr(sampler, "replacement", False))
    return facts


def shape(feed: Feed) -> dict[str, Any]:
    """What may change if the position can be traced to a global order."""
    ordering = feed.ordering
    facts = {"number_of_ranks": feed.context.replicas, "batch_size": getattr(feed.loader, "batch_size", None)}
    if ordering is None:
        facts["number_of_workers"] = getattr(feed.loader, "num_workers", None)
    elif ordering.layout.batching:
        facts["batch_size"] = ordering.layout.width
    return {name: int(value) if isinstance(value, Integral) else None for name, value in facts.items()}


def store(feed: Feed, position: Position, epoch: int) -> dict[str, Any]:
    own, ordering = position.own, feed.ordering
    return {
        "data": describe(feed),
        "shape": shape(feed),
        "global": ordering is not None and (feed.dealt or feed.context.replicas == 1),
        "seed": feed.seed,
        "shard_seeds": feed.shard_seeds,
        "cycle": position.cycle,
        "batches": position.batches,
        "entries": position.entries,
        "head": position.head,
        "before": position.before,
        "drifts": position.drifts,
        "counters": feed.counters,
        "dataset_counters": feed.dataset_counters,
        "generators": position.generators if ordering is None else ordering.generator_states,
        "past": [] if ordering is None else ordering.past(epoch),
        "own": own and {"at": own.at, "finished": own.finished, "random": own.random and own.random.encode()},
        "own_state": own and own.state,
    }


def for_another_rank(record: dict[str, Any]) -> dict[str, Any]:
    """For a rank whose own record is missing. The counts hold, since ranks step together; a loader's state does not."""
    if record["global"]:
        return record
    return {**record, "own": None, "own_state": None, "head": None, "generators": None, "foreign": True}


def restore_seeds(feed: Feed, record: dict[str, Any], user_loads: bool = False) -> None:
    """Before the epoch is set. ``user_loads`` says that code of the user's has seen the checkpoint."""
    feed.user_loads = user_loads
    alike = record["shape"] == shape(feed) and not record.get("foreign")
    feed.user_restored = user_loads and alike and record["counters"] != feed.counters and not feed.keeps_own_state
    if feed.user_restored:
        feed.counters = record["counters"]
    if not record.get("foreign") or feed.context.own_seed == feed.context.shared_seed:
        feed.reseed(record["seed"])
    feed.shard_seeds = record["shard_seeds"]
    ordering = feed.ordering
    if ordering is not None and (holder := generator_holder([feed.dataset, feed.loader.collate_fn])) is not None:
        feed.context.warn(
            "generator",
            f"A `{type(holder).__name__}` in {feed.name} holds a random generator of its own, which checkpoints do not"
            " cover. The samples resume exactly; their augmentation does so only if it draws from, or is seeded for"
            " each sample from, the global generators of `torch`, `numpy.random` or `random`.",
        )
    if ordering is not None and type(ordering.sampler).__name__ == record["data"].get("sampler"):
        if record["generators"] is not None:
            ordering.generator_states = record["generators"]
        if length_of(feed.dataset) == record["data"]["dataset_length"] and not feed.user_restored:
            ordering.relive(record["past"])


def restore_position(feed: Feed, record: dict[str, Any]) -> bool:
    """After the epoch is set. Returns whether the position is now counted in steps of another shape."""
    own = record["own"]
    position = Position(
        **{name: record[name] for name in ("cycle", "batches", "entries", "head", "before")},
        own=own
        and OwnState(record["own_state"], own["at"], own["finished"], own["random"] and RngState.decode(own["random"])),
        generators=record["generators"] if feed.ordering is None else None,
    )
    data, form = _differences(record["data"], describe(feed)), _differences(record["shape"], shape(feed))
    if record.get("foreign"):
        data = []  # another rank's, which may differ from this one's
    if not position.batches and not position.cycle:  # between epochs, anything may change
        if len(data) == 1 and record["data"].get("subset_indices") != feed.identity.get("subset_indices"):
            feed.context.warn(
                "subset",
                f"{feed.name} holds other `Subset` indices than when the checkpoint was saved. Unless that is meant,"
                f" the model is now validated on samples that it was trained on. {_SEED_CURE}",
            )
        if record["drifts"] and not (data or feed.user_restored):
            feed.context.warn(
                "drifts",
                f"The stream in {feed.name} changes its own attributes as it is read, which checkpoints do not hold."
                " If its order depends on them, it differs from that of an unbroken run. Derive it from `set_epoch` or"
                " from the global generators, and shuffle a copy rather than in place.",
            )
        feed.start, feed.restored = (Position(), False) if data or form else (position, True)
        return False
    if form and feed.ordering is not None and position.entries is not None:
        reshaped = _reshaped(feed, record, position)
        if reshaped is not None:
            position, form = reshaped, []
    if data or form:
        cure = f"{_SEED_CURE} {RESUME_CURE}" if any("subset" in each for each in data) else RESUME_CURE
        if feed.user_loads and any("length" in each for each in data):
            cure = f"{_OWN_CODE_CURE} Otherwise: {cure}"
        raise RuntimeError(f"Cannot resume {feed.name} inside its epoch: {'; '.join(data + form)}. {cure}")
    if feed.user_loads and record["dataset_counters"] != feed.dataset_counters and not record.get("foreign"):
        feed.context.warn(
            "offset",
            f"The dataset of {feed.name} holds other integers than it was built with before the checkpoint. If one is"
            f" an offset, samples are lost, since {position.batches} batches are skipped as well. {_OWN_CODE_CURE}",
        )
    if feed.ordering is not None:
        feed.ordering.skip_cycles(position.cycle)
    feed.start, feed.restored = position, True
    return record["shape"] != shape(feed)


def _reshaped(feed: Feed, record: dict[str, Any], position: Position) -> Position | None:
    assert feed.ordering is not None and position.entries is not None
    before, now = record["shape"]["number_of_ranks"], feed.context.replicas
    if before == now or (record["global"] and (feed.dealt or now == 1) and feed.ordering.distributed_sampler is None):
        return position
    if type(feed.ordering.sampler) is DistributedSampler and position.entries * before % now == 0:
        return position._replace(entries=position.entries * before // now, head=None)  # its ranks take turns too
    return None


def _differences(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Only in what was stored, so that a later release can describe more."""
    changed = [name for name in then if name in now and then[name] != now[name]]
    return [f"its {name.replace('_', ' ')} was {then[name]} and is now {now[name]}" for name in changed]
