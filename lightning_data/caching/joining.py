"""Finds a loader's caches, lets the ranks of a node share them, and shows them to the report."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning_data.caching.budget import join_budget, own_budget
from lightning_data.caching.files import SharedFile, Ticket, open_file, this_host
from lightning_data.caching.keeper import Keeper, Refusal, any_cache_exists
from lightning_data.caching.wrappers import Cached
from lightning_data.objects.named_globals import globals_named_by
from lightning_data.objects.parts import leads_to_data
from lightning_data.objects.walk import find
from lightning_data.ranks.base import Ranks
from lightning_data.report.caches import CacheFigures

_BUDGET = "budget"  # in place of a cache's place


@dataclass(frozen=True)
class _Reader:
    """Reads a cache's figures when it is called. Its pickle holds those of that moment."""

    keeper: Keeper
    ranks: list[int]

    def __call__(self) -> CacheFigures:
        name, handle = self.keeper.settings.name, self.keeper.handle
        if handle is None:
            return CacheFigures(name, None, self.ranks, notes=("keeps nothing on this system",))
        store = self.keeper.store
        notes = {
            Refusal.RANDOM: "does not keep the calls that draw random numbers",
            Refusal.UNPICKLABLE: "does not keep what cannot be pickled",
        }
        flagged = tuple(note for flag, note in notes.items() if store.has_flag(flag))
        return CacheFigures(name, handle.file.token, self.ranks, notes=flagged, **store.figures())

    def __reduce__(self) -> Any:
        return partial, (CacheFigures, *self())


def join_caches(parts: object, ranks: Ranks, rank: int, split: bool) -> dict[str, Callable[[], CacheFigures]]:
    """Returns a reader for each cache in a loader's ``parts``, by its place there. A collective.

    If we ``split`` the loader, each rank turns to the cache that the first rank of its node has in the same place.
    """
    keepers = _keepers_in(parts) if any_cache_exists() else {}
    handles = {place: keeper.handle for place, keeper in keepers.items() if keeper.handle is not None}
    own = {place: handle.file.ticket() for place, handle in handles.items()}
    if own:
        own[_BUDGET] = own_budget().file.ticket()
    offers = ranks.gather(own)
    if ranks.size == 1 or not any(offers):
        return {place: _Reader(keeper, [rank]) for place, keeper in keepers.items()}
    if own and (budget := _first_on_this_node(offers, _BUDGET)) is not None:
        join_budget(budget)
    for place, handle in handles.items() if split else ():
        handle.turn_to(_first_on_this_node(offers, place) or handle.file)
    tokens = ranks.gather({handle.file.token for handle in handles.values()})
    sharing = {
        place: [at for at, some in enumerate(tokens) if each.file.token in some] for place, each in handles.items()
    }
    return {place: _Reader(keeper, sharing.get(place, [rank])) for place, keeper in keepers.items()}


def _keepers_in(parts: object) -> dict[str, Keeper]:
    def is_cache(value: object) -> bool:
        return issubclass(type(value), Cached)

    named = {name: each for name, each in globals_named_by(parts).items() if is_cache(each)}
    found = find((parts, named), is_cache, leads_to_data, depth=24)
    return {f"{path}:{each._keeper.settings.name}": each._keeper for path, each in found.items()}


def _first_on_this_node(offers: list[dict[str, Ticket]], place: str) -> SharedFile | None:
    with suppress(OSError):  # the report then shows that the ranks do not share it
        return open_file(next(own[place] for own in offers if place in own and own[place][1] == this_host()))
    return None
