"""Finds the furthest point that any rank has passed, while the ranks go on. Each reads and writes one short value."""

import json
from typing import NamedTuple

import torch.distributed as dist

Point = tuple[int, int]


class Count(NamedTuple):
    """What the ranks have voted so far. Each field only grows, and none changes once the count is final."""

    furthest: Point = (0, 0)
    requests: int = 0  # a bit for each
    hurried: bool = False  # a rank has stopped waiting for the others
    final: bool = False  # every rank has voted

    def joined_with(self, other: "Count") -> "Count":
        if self.final:
            return self
        furthest, hurried = max(self.furthest, other.furthest), self.hurried or other.hurried
        return Count(furthest, self.requests | other.requests, hurried, other.final)


class Ballot:
    """One rank's view of a `Count` in the store. Any rank opens it by voting, and the last to vote makes it final."""

    def __init__(self, store: "dist.Store", key: str, size: int) -> None:
        self._store, self._key, self._size = store, key, size
        self._text = ""  # as the store last had it
        self.count, self.voted = Count(), False

    def is_open(self) -> bool:
        return self._store.check([self._key])

    def vote(self, own: Count) -> Count:
        """Adds to the count unless that is final, and returns it as it now stands. A rank may vote again."""
        self._add(own)
        if not self.voted:
            self.voted = True
            if self._store.add(f"{self._key}/voters", 1) == self._size:
                self._add(Count(final=True))
        return self.count

    def _add(self, own: Count) -> None:
        while not self.count.final:
            wanted = json.dumps(self.count.joined_with(own))
            self._text = self._store.compare_set(self._key, self._text, wanted).decode()
            furthest, *rest = json.loads(self._text)
            self.count = Count(tuple(furthest), *rest)
            if self.count.joined_with(own) == self.count:
                return
