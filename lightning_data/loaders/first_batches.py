"""Checks, on the first batch as it passes, whether a loader that we do not deal out is split."""

from typing import Any

from lightning_data.loaders.context import Split
from lightning_data.loaders.feed import Feed
from lightning_data.loaders.lap import Lap
from lightning_data.loaders.splitter import compare
from lightning_data.objects.fingerprint import fingerprint


def warn_unsplit(feed: Feed, finding: str) -> None:
    feed.tally.split = Split.SAME
    feed.context.warn(
        "unsplit",
        f"{finding}, so each sample of {feed.name} is used {feed.context.replicas} times per epoch. Split a stream with"
        " `DataLoader(lightning_data.shard(dataset), ...)`, and any other iterable with"
        " `lightning_data.shard(iterable)`. One that splits itself must be built where ranks exist: in a hook, or in a"
        " callable passed to the Trainer.",
    )


def compare_ranks(feed: Feed, lap: Lap | None, has_batch: bool, batch: Any) -> bool:
    """A collective. Returns whether the split has changed, so that the pass must start again."""
    context, feed.checked = feed.context, True
    if context.replicas == 1 or (feed.ordering is not None and not feed.dealt):
        return False
    if feed.ordering is not None:
        return _check_sampler_is_used(feed, ignored=has_batch and lap is not None and not lap.claimed)
    own = context.rank, fingerprint(batch) if has_batch else None, [each.sighting() for each in feed.splitters]
    replicas = list({rank: rest for rank, *rest in context.ranks.gather(own)}.values())
    if len(replicas) < 2:
        return False
    if feed.splitters:
        return _check_sources(feed, [sightings for _, sightings in replicas])
    digests = {digest for digest, _ in replicas}
    if len(digests) == 1 and digests != {None}:
        warn_unsplit(feed, "All ranks got the same first batch")
    return False


def _check_sampler_is_used(feed: Feed, ignored: bool) -> bool:
    assert feed.ordering is not None
    if not feed.context.ranks.all_reduce_max([ignored])[0]:
        return False
    feed.ordering.rank, feed.ordering.replicas, feed.tally.split = 0, 1, Split.SAME
    feed.context.warn(
        "unsplit",
        f"Cannot split {feed.name}: `{type(feed.outer).__name__}.__iter__` does not use the loader's sampler, so each"
        " rank gets all of it. Iterate over `super().__iter__()` or `self.batch_sampler` there, or make it an"
        " `IterableDataset` and wrap that in `lightning_data.shard(...)`.",
    )
    return True


def _check_sources(feed: Feed, sightings: list[Any]) -> bool:
    changed = False
    for splitter, seen in zip(feed.splitters, zip(*sightings, strict=False), strict=False):
        verdict = compare(list(seen))
        if verdict == "different":
            splitter.leave_ranks_alone()
            changed, feed.tally.split = True, Split.UNKNOWN
            feed.context.warn(
                "source",
                f"The stream in {feed.name} already gives each rank other items, so it is not split over ranks again"
                " and is read anew. If it cannot start over, its first items are lost: remove the wrapper. If it does"
                " not split itself, it shuffles with an unseeded generator and samples will repeat: shuffle with"
                " `random`, `numpy.random` or `torch`, or with a generator kept as an attribute.",
            )
        elif verdict == "partly":
            feed.context.warn(
                "source",
                f"The items of the stream in {feed.name} agree between ranks in some fields only. It is split as one"
                " stream with random augmentation. If it already splits itself over ranks, samples are lost: remove"
                " the wrapper.",
            )
    return changed


def compare_batches(feed: Feed, digests: list[int], batch: Any) -> None:
    """Workers take turns, so the first two batches of a stream are equal if each worker reads all of it."""
    if feed.tally.workers > 1 and not feed.splitters:
        digests.append(fingerprint(batch))
        if digests[1:] == digests[:1] != [fingerprint([])]:
            feed.tally.workers_repeat = True
            feed.context.warn(
                "unsplit",
                f"The first two workers of {feed.name} gave the same batch, so each sample is used"
                f" {feed.tally.workers} times per epoch. Split it: `DataLoader(lightning_data.shard(dataset), ...)`.",
            )


def compare_workers(feed: Feed) -> None:
    if any(splitter.workers_disagree() for splitter in feed.splitters):
        feed.context.warn(
            "workers",
            f"The workers of {feed.name} may repeat or miss samples. Either its stream reads `num_workers` from"
            " `get_worker_info()` without splitting by it, or it gives each worker another order. Let it split over"
            " workers, or give it one order for all: do not seed by worker, time or process.",
        )
