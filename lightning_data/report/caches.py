"""The report's account of a loader's caches."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_LISTED = 8  # caches of a loader that are printed


class CacheFigures(NamedTuple):
    name: str
    token: object  # equal where ranks share it
    ranks: list[int]
    hits: int = 0
    misses: int = 0
    entries: int = 0
    bytes: int = 0
    full: bool = False
    notes: tuple[str, ...] = ()


def cache_rows(figures: Iterable[CacheFigures]) -> list[dict[str, Any]]:
    """Returns a dict for each cache. Of the ranks that share one, the last to have read its figures counts."""
    latest: dict[object, CacheFigures] = {}
    for each in figures:
        known = latest.setdefault(key := each.token or (each.name, *each.ranks), each)
        latest[key] = max(known, each, key=lambda read: read.hits + read.misses)
    rows = [{**each._asdict(), "notes": list(each.notes)} for each in latest.values()]
    return [{key: value for key, value in row.items() if key != "token"} for row in rows]


def cache_lines(loader: str, caches: list[dict[str, Any]]) -> Iterator[str]:
    for each in caches[:_LISTED]:
        hits, ranks = f"{each['hits']} hits in {each['hits'] + each['misses']} reads", each["ranks"]
        size = f"{each['entries']} entries in {each['bytes'] / 2**20:,.1f} MiB{' (full)' if each['full'] else ''}"
        who = f"shared by ranks {', '.join(map(str, ranks))}" if len(ranks) > 1 else f"for rank {ranks[0]} alone"
        yield f"{loader}, cache({each['name']}): " + "; it ".join([f"{hits}, {size}, {who}", *each["notes"]])
    if len(caches) > _LISTED:
        yield f"{loader} has {len(caches) - _LISTED} more caches."
