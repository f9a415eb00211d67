"""Counts one loader's bad samples over all ranks. They count when their batch is taken, not when it is prefetched."""

import warnings

from lightning_data.ranks.base import Ranks
from lightning_data.report.stats import LoaderStats
from lightning_data.workers.bad_samples.replacing import BadSample, Refill, Repair, SkipRules, key_of
from lightning_data.workers.errors import WorkerTracebackError

_MOST_SPARES = 1024


class BadSampleLog:
    """Warns of each bad sample once, and raises at one too many. ``key`` names the loader alike on all ranks."""

    def __init__(self, limit: int, refill: Refill, stats: LoaderStats, name: str, ranks: Ranks, key: str) -> None:
        self.limit, self.refill, self._stats = limit, refill, stats
        self._name, self._ranks, self._key = name, ranks, key
        self._known = set(map(key_of, stats.bad_samples))
        self._killers: dict[str, BadSample] = {}
        self._latest: BadSample | None = None  # since the last evaluation ended
        self._evaluations = 0

    @property
    def spares(self) -> int:
        """How many of an order's first entries are sure to hold a good one, and some more to choose from."""
        return 0 if self.refill is Refill.NEVER else min(self.limit + 16, _MOST_SPARES)

    def new_rules(self) -> SkipRules:
        return SkipRules(self.limit, self.refill, self._killers)

    def add(self, repair: Repair) -> None:
        self._latest = last = list(repair.bad.values())[-1]
        none_found = not repair.indices and self.refill is not Refill.NEVER
        if none_found and len(repair.bad) >= _MOST_SPARES:  # before the limit's error, whose advice could not help
            self._fail_for_batch(repair, last)
        for key, bad in repair.bad.items():
            if key not in self._known:
                self._known.add(key)
                self._stats.bad_samples.append(bad.index)
                if (count := self._ranks.tally(f"bad samples/{self._key}", key)) is not None:
                    self._report(bad, count)
                elif len(self._known) > self.limit:  # another rank has met it first, and is about to raise too
                    self._report(bad, len(self._known))
        if none_found:
            self._fail_for_batch(repair, last)

    def end_evaluation(self, had_good: bool, split: bool) -> None:
        """Raises if a pass has met only bad samples. It waits for no rank: if they ``split`` it, the last raises."""
        last, self._latest, self._evaluations = self._latest, None, self._evaluations + 1
        if had_good:
            return
        any_bad = last is not None
        if split:
            key = f"no good sample/{self._key}/{self._evaluations}"
            if any_bad:
                self._ranks.tally(f"{key}/met", "bad")
            if self._ranks.tally(key, str(self._ranks.rank)) != self._ranks.size:
                return
            any_bad = self._ranks.tally(f"{key}/met", "bad") is None  # this rank's share may be empty
        if any_bad:
            self._fail(
                f"Every sample of {self._name} has failed, so there is nothing to evaluate. Check the dataset's path"
                " and code.",
                last,
            )

    def _fail_for_batch(self, repair: Repair, last: BadSample) -> None:
        self._fail(
            f"A batch of {self._name} has no good sample, and neither have the first of the epoch, which should"
            f" take their place. Check the dataset: {len(repair.bad)} samples in a row have failed.",
            last,
        )

    def _report(self, bad: BadSample, count: int) -> None:
        if count > self.limit:
            self._fail(
                f"{self._name} has {count} bad samples, which is more than `DataOptions(max_bad_samples={self.limit})`."
                " Mend or remove them, or raise that limit.",
                bad,
            )
        done = "It is left out" if self.refill is Refill.NEVER else "Another sample takes its place"
        warnings.warn(
            f"Sample {bad.index!r} of {self._name} cannot be loaded ({bad.cause}). {done}. Mend or remove it: it is"
            f" bad sample {count} of at most {self.limit}.",
            stacklevel=1,
        )

    def _fail(self, finding: str, last: BadSample | None) -> None:
        self._ranks.setting_up(f"loading {self._name}")
        if last is None:
            raise RuntimeError(finding)
        error = RuntimeError(f"{finding} The last is sample {last.index!r} ({last.cause}).")
        raise error from (WorkerTracebackError(last.trace) if last.trace else None)
