"""Builds the rows of the report with their advice, and prints them as a table."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import psutil

from lightning_data.options import DataOptions
from lightning_data.report.advice import advice_for_wait, notes_on_options
from lightning_data.report.caches import cache_lines, cache_rows
from lightning_data.report.stats import SLOW_BATCH, LoaderStats, Split
from lightning_data.report.stream_advice import in_place_of_more_workers

_LONG_WAIT = 0.1  # share of the time
_TIGHT_MEMORY = 90  # percent in use
_LISTED = 8  # sources or bad samples of a loader that are printed
_COLUMNS = ("loader", "split", "samples", "repeated", "dropped", "replaced", "waited", "next step")


class Report(list[dict[str, Any]]):
    """A list with one plain dict for each stage and loader, which prints as a table."""

    def __str__(self) -> str:
        if not self:
            return "No data has been loaded."
        table = [_COLUMNS, *map(_cells, self)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
        return "\n".join([*lines, *(line for row in self for line in _details(row))])

    __repr__ = __str__


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    shares = row["wait_share"]
    waited = " ".join(f"{share:.0%}" for share in shares)
    if len(shares) > 4:
        waited = f"{min(shares):.0%} to {max(shares):.0%} (rank {shares.index(max(shares))})"
    if (startup := max(row["startup_share"])) >= 0.01:
        waited += f" ({startup:.0%} starting)"
    dropped = f"{row['dropped']}{'' if row['dropped_is_exact'] else '+'}"
    cells = (
        row["name"],
        row["reason"],
        row["samples"],
        "?" if row["repeated"] is None else row["repeated"],
        dropped,
        row["workers_replaced"],
        waited,
        row["advice"] or "-",
    )
    return tuple(map(str, cells))


def _details(row: dict[str, Any]) -> Iterator[str]:
    sources, bad = row["sources"], row["bad_samples"]
    if len(sources) > _LISTED:
        yield f"{row['name']} has {len(sources)} sources. The most repeated are:"
        sources = sorted(sources, key=lambda each: -(each["passes"] or 0))[:_LISTED]
    for each in sources:
        passes = "" if each["passes"] is None else f", {each['passes']:.2f} passes"
        yield f"{row['name']}, source {each['source']!r}: {each['samples']} samples{passes}"
    yield from cache_lines(row["name"], row["cache"])
    if bad:
        more = f" and {len(bad) - _LISTED} more" if len(bad) > _LISTED else ""
        yield f"{row['name']}, bad samples: {', '.join(map(repr, bad[:_LISTED]))}{more}"
    for note in row["notes"]:
        yield f"{row['name']}: {note}"


def _sources(replicas: Sequence[LoaderStats]) -> list[dict[str, Any]]:
    counts = [stats.sources for stats in replicas if stats.sources is not None]
    if not counts:
        return []
    sizes = counts[-1].sizes
    totals: Any = sum(each.samples for each in counts if each.sizes.keys() == sizes.keys())
    return [
        {"source": name, "samples": samples, "passes": samples / size if size else None}
        for (name, size), samples in zip(sizes.items(), totals.tolist(), strict=True)
    ]


def _bad_samples(replicas: Sequence[LoaderStats]) -> list[Any]:
    indices = list({repr(index): index for stats in replicas for index in stats.bad_samples}.values())
    with suppress(TypeError):  # a sampler's keys need have no order
        return sorted(indices)
    return indices


def wait_share(waited: float, elapsed: float) -> float:
    return min(waited / elapsed, 1.0) if elapsed > 0 else 0.0


def summarise(
    stage: str,
    loader: int,
    ranks: Sequence[int],
    by_rank: Sequence[tuple[int, LoaderStats]],
    options: DataOptions,
    local_ranks: int,
) -> dict[str, Any]:
    """Builds a loader's row from each rank's data-parallel rank and counters. Ranks of one replica count once."""
    first = by_rank[0][1]
    replicas = list(dict(reversed(by_rank)).values())  # the first rank of each
    row: dict[str, Any] = {
        "stage": stage,
        "loader": loader,
        "name": first.name,
        "ranks": list(ranks),
        "split": first.split.value[0],
        "reason": first.split.value[1],
        "samples": sum(stats.samples for stats in replicas),
        "repeated": sum(stats.repeated for stats in replicas),
        "dropped": sum(stats.dropped for stats in replicas),
        "dropped_is_exact": all(stats.dropped_exact for stats in replicas),
        "workers_replaced": sum(stats.replaced for _, stats in by_rank),
        "sources": _sources(replicas),
        "cache": cache_rows(read() for _, stats in by_rank for read in stats.caches.values()),
        "bad_samples": _bad_samples(replicas),
        "notes": list(dict.fromkeys(note for _, stats in by_rank for note in stats.notes.values())),
        "wait_share": [wait_share(stats.waited, stats.elapsed) for _, stats in by_rank],
        "startup_share": [wait_share(stats.starting, stats.elapsed) for _, stats in by_rank],
    }
    if first.split is Split.SAME:
        row["repeated"] = sum(stats.samples for stats in replicas[:-1])
    elif first.split in (Split.OFF, Split.DISAGREES, Split.UNCHECKED):
        row["repeated"] = None  # only the user knows whether the ranks overlap
    if first.workers_repeat and row["repeated"] is not None:
        row["repeated"] = row["samples"] - (row["samples"] - row["repeated"]) // first.workers
    slowest = max((stats for _, stats in by_rank), key=lambda stats: stats.waited)
    row["notes"] += notes_on_options(slowest, options)
    for_stream = in_place_of_more_workers([stats for _, stats in by_rank])
    return {**row, "advice": _advice(row, slowest, options, local_ranks, for_stream)}


def _advice(
    row: dict[str, Any], stats: LoaderStats, options: DataOptions, local_ranks: int, for_stream: str | None
) -> str | None:
    if stats.split is Split.SAME or stats.workers_repeat:
        return "wrap its dataset in shard()"
    if row["bad_samples"]:
        return "mend or remove the bad samples"
    if row["workers_replaced"] or psutil.virtual_memory().percent > _TIGHT_MEMORY:
        return "if memory ran short, build the dataset with share()"
    if max(row["wait_share"]) < _LONG_WAIT or stats.waited < SLOW_BATCH * stats.batches:
        return None
    return advice_for_wait(stats, options, local_ranks, for_stream)
