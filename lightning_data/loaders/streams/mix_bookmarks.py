"""Holds a mix's bookmark back until every source has had turns after it, so that a resume checks each one's state."""

from collections import deque
from collections.abc import Sequence

from lightning_data.loaders.position import Bookmark
from lightning_data.order.keys import derive_seed
from lightning_data.workers.mix_passes import MixCounts

_ROUNDS = 3  # one item could be right by chance

Counts = Sequence[MixCounts | None]  # for each worker; None until it has answered


class MixBookmarks:
    """Keeps at most one bookmark for each round, and folds the digests of later batches into each."""

    def __init__(self, workers: int, loaded: Bookmark | None) -> None:
        self._loaded = loaded
        self._counts: deque[Counts] = deque([[None] * workers], maxlen=workers + 1)  # after the latest batches
        self._kept: list[tuple[Bookmark, Counts]] = []  # oldest first, with the counts at each

    def after_batch(self, newest: Bookmark | None, digest: int, counts: Counts) -> Bookmark | None:
        """Takes the bookmark that lies one batch of each worker behind, and returns the one to save."""
        self._counts.append(counts)
        if newest is None or len(self._counts) != self._counts.maxlen:
            return newest
        kept = [(extended(bookmark, digest), then) for bookmark, then in self._kept]
        if self._loaded is None and kept and None in kept[0][1]:  # it lacks the state of some worker
            kept = []
        if not kept or _rounds_between(kept[-1][1], self._counts[0]) >= 1:
            proven = self._loaded is not None and self._loaded.complete and self._loaded.batches == newest.batches
            kept.append((newest._replace(further=0, further_digest=0, complete=proven), self._counts[0]))
        complete = [at for at, (_, then) in enumerate(kept) if _rounds_between(then, counts) >= _ROUNDS]
        self._kept = kept[max(complete, default=0) :]
        bookmark = self._kept[0][0]
        return bookmark._replace(complete=bookmark.complete or bool(complete))


def extended(bookmark: Bookmark, digest: int) -> Bookmark:
    """Returns the bookmark with one more batch that a resume must check."""
    return bookmark._replace(further=bookmark.further + 1, further_digest=derive_seed(bookmark.further_digest, digest))


def _rounds_between(then: Counts, now: Counts) -> int:
    """Returns the fewest rounds that a mix has finished in a worker. Those that have ended hold nothing back."""
    if any(after is None for after in now):
        return 0
    rounds = (
        count.rounds - (before[mix].rounds if before else 0)
        for before, after in zip(then, now, strict=True)
        for mix, count in enumerate(after or ())
        if count.running
    )
    return min(rounds, default=_ROUNDS)
