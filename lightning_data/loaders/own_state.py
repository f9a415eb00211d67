"""Keeps a loader's own ``state_dict`` as of the batch consumed, although we read one batch ahead."""

import copy
from collections import deque
from time import perf_counter
from typing import Any

from lightning_data.loaders.feed import Feed, OwnState
from lightning_data.randomness.global_rng import RngState

_CHEAP = 0.005  # seconds: a state that takes no longer is kept for every batch
_SHARE = 0.05  # of the time, for a dearer one; a resume then reads and skips the batches since


class StateKeeper:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._due = 0.0
        self._costs = deque([0.0], maxlen=3)  # one slow call says more about the machine than about the state

    def after_batch(self, batches: int, random: RngState | None, previous: OwnState | None) -> OwnState | None:
        if self._feed.ordering is not None:  # its state may or may not hold a position, so a resume reads up to it
            return previous
        started = perf_counter()
        if self._feed.outer is not self._feed.loader or started < self._due:  # a wrapper may have read far ahead
            return previous
        state = OwnState(self._state(), batches, random=random)
        self._costs.append(perf_counter() - started)
        cost = min(self._costs)
        self._due = started + cost / _SHARE if cost > _CHEAP else 0.0
        return state

    def after_pass(self, finished: bool) -> OwnState:
        return OwnState(self._state(), 0, finished)

    def _state(self) -> Any:
        return copy.deepcopy(self._feed.loader.state_dict())

    def load(self, own: OwnState) -> None:
        loader = self._feed.loader
        try:
            loader.load_state_dict(copy.deepcopy(own.state))
            if not own.at and not own.finished and self._feed.ordering is None:
                iter(loader)  # takes up the pass that was cut short, so that the next call does what it did then
        except Exception as error:
            if own.at:
                raise
            self._feed.context.warn(
                "state",
                f"The state that {self._feed.name} had after the checkpoint's last epoch does not fit it now"
                f" ({error!r}). It starts afresh, which is right for new data.",
            )
