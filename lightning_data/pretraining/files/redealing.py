"""Deals what some readers have left to another number of readers. It opens no file."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lightning_data.pretraining.files.plan import Plan, deal
from lightning_data.pretraining.files.progress import StripeLeft, joined
from lightning_data.pretraining.files.window import Window


class ReaderPosition(NamedTuple):
    plan: Plan
    window: Window
    given: int  # items of that window


def redeal(old: Sequence[ReaderPosition], files: int, wanted: Sequence[int], readers: int) -> list[Plan]:
    """Returns the plans of the ``wanted`` ones among ``readers`` new readers, given the positions of all old ones."""
    first_whole = max(max(each.window.pass_number + 1, each.plan.first_whole_pass) for each in old)
    places: dict[int, set[int]] = defaultdict(set)  # by pass
    begun: dict[int, dict[int, list[StripeLeft]]] = defaultdict(lambda: defaultdict(list))  # by pass and place
    for position in old:
        for pass_number, unopened, stripes_left in _left(position, files, first_whole):
            places[pass_number].update(unopened, stripes_left)
            for place, stripe in stripes_left.items():
                begun[pass_number][place].append(stripe)
    left = [
        (number, sorted(own), {place: joined(each) for place, each in begun[number].items()})
        for number, own in sorted(places.items())
        if own
    ]
    return [
        Plan(
            old[0].plan.seed,
            reader,
            readers,
            first_whole,
            {n: deal(own, done, n, reader, readers) for n, own, done in left},
        )
        for reader in wanted
    ]


def _left(
    position: ReaderPosition, files: int, first_whole: int
) -> Iterator[tuple[int, Sequence[int], dict[int, StripeLeft]]]:
    """Yields each pass, the places that the reader has not opened, and by place what it has left of files in part."""
    plan, window, given = position
    for pass_number in range(window.pass_number, first_whole):
        share, is_current = plan.share(pass_number, files), pass_number == window.pass_number
        unopened = share.places[window.opened if is_current else 0 :]
        in_part = unopened if share.stripes > 1 else share.progress.keys() & set(unopened if share.progress else ())
        left = {place: StripeLeft(share.stripe, share.stripes, share.progress_at(place)) for place in in_part}
        for piece, consumed in window.pieces_left(plan, given) if is_current else ():
            progress = share.progress_at(place := share.places[piece.at])
            first = piece.start + (share.stripe - piece.start) % share.stripes
            items = progress.unconsumed(np.arange(first, piece.end, share.stripes))
            left[place] = StripeLeft(
                share.stripe, share.stripes, progress, piece.start, items[consumed].tolist(), piece.seen
            )
        yield pass_number, unopened, left
