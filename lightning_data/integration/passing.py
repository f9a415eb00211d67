"""What the evaluation and prediction loops share: lengths that hold for all ranks, and a pass over their loaders."""

import math
import re
from collections.abc import Iterator
from contextlib import closing
from inspect import signature
from time import perf_counter
from typing import Any

from lightning_data.connector.hook_inputs import names_used
from lightning_data.integration.host import run_of
from lightning_data.integration.turns import Turns
from lightning_data.loaders.epoch import Turn, epoch_length
from lightning_data.loaders.evaluation import Evaluation, effective_limit
from lightning_data.loaders.feed import Feed

_COLLECTIVE = re.compile("all_gather|gather_(all|object)|all_reduce|all_to_all|reduce_scatter|^(barrier|broadcast)$")


class PassingMixin:
    trainer: Any
    max_batches: Any
    _combined_loader: Any
    _data_fetcher: Any

    _turns: Turns = Turns()
    _lengths: list[float]
    _limits: list[float]
    _step_name: str
    _exact = False  # ranks take each sample once, and agree on how to stay level

    def _takes_iterator(self, step: str) -> bool:
        """Such a step fetches for itself, so we cannot replay it."""
        return "dataloader_iter" in signature(getattr(self.trainer.lightning_module, step)).parameters

    def _may_communicate(self, careful: bool) -> bool:
        """From the step's code, since one that communicates only on some batches may not have done so yet."""
        stage = self._step_name.removesuffix("_step")
        hooks = self._step_name, f"on_{stage}_batch_start", f"on_{stage}_batch_end"
        names = names_used(self.trainer.lightning_module, *hooks) if self._exact and careful else ()
        return any(map(_COLLECTIVE.search, names))

    def _measure(self, stage: Any, limit: float) -> list[float]:
        """A collective. Each loader's number of steps on the rank that has most, so that all ranks decide alike."""
        loaders, ranks = self._combined_loader, run_of(self.trainer).ranks
        feeds = loaders.feeds[0].members if loaders.custom else loaders.feeds
        own = [feed.length() for feed in feeds]
        most = ranks.all_reduce_max([length or 0 for length in own] + [length is None for length in own])
        self._lengths = [
            feed.cycle_to or (math.inf if most[len(feeds) + i] else most[i]) for i, feed in enumerate(feeds)
        ]
        for feed, length in zip(feeds, self._lengths, strict=True):
            if not length:
                self.trainer._api.warn(
                    f"Total length of `{type(feed.outer).__name__}` across ranks is zero. Please make sure this was"
                    f" your intention: {feed.name} is skipped."
                )
        self._limits = [self.trainer._api.parse_limit(stage, length, limit) for length in self._lengths]
        opens = [
            self._exact and feed.predictable and bool(feed.ordering and feed.ordering.has_opening) for feed in feeds
        ]
        return [limit and limit + opening for limit, opening in zip(self._limits, opens, strict=True)]

    def _reset_with(self, reset: Any, careful: bool) -> None:
        """Lets Lightning's ``reset`` make its fetcher over nothing, and then gives that our turns."""
        loaders, self._turns = self._combined_loader, Turns(self.trainer, self._combined_loader)
        self._combined_loader = self._turns
        try:
            reset()
        finally:
            self._combined_loader = loaders
        limits = list(map(min, self._limits, self.max_batches))  # the latter knows of the sanity check
        total = sum(limits) if loaders._mode == "sequential" else (min if loaders._mode == "min_size" else max)(limits)
        self._turns.drive(self._data_fetcher, self._pass(limits, careful), length=None if self._exact else total)

    def _groups(self, limits: list[float]) -> list[tuple[list[Feed], str, float]]:
        """The loaders that are read in step, how, and for how long."""
        loaders = self._combined_loader
        feeds, mode = loaders.feeds, loaders._mode
        if loaders.custom:
            feeds[0].loader.combined.limits = limits
            return [(feeds, "min_size", math.inf if mode == "sequential" else max(limits))]
        if mode == "sequential":
            each = zip(feeds, limits, self._lengths, strict=True)
            return [([feed], "min_size", limit and effective_limit(limit, length)) for feed, limit, length in each]
        limit, length = (epoch_length(feeds, counts, mode) for counts in (limits, self._lengths))
        return [(feeds, mode, limit and effective_limit(limit, length))]

    def _pass(self, limits: list[float], careful: bool) -> Iterator[Turn]:
        run, groups = run_of(self.trainer), self._groups(limits)
        final = max((index for index, (_, _, limit) in enumerate(groups) if limit), default=0)
        reads_ahead = not isinstance(self._data_fetcher, self.trainer._api.IterFetcher)
        for index, (feeds, mode, limit) in enumerate(groups):
            if not limit:
                continue
            started, real = perf_counter(), 0
            repeated, samples = sum(feed.tally.repeated for feed in feeds), feeds[0].tally.samples
            evaluation = Evaluation(feeds, mode, limit, run.ranks, careful, self._may_communicate(careful))
            with closing(evaluation.exactly() if self._exact else evaluation.as_is(reads_ahead)) as turns:
                for turn in turns:
                    real += not turn.replay
                    yield turn._replace(loader=index, last=turn.last and index == final)
                    del turn
            for feed in feeds:
                feed.tally.elapsed += perf_counter() - started
            if run.ranks.size > 1 and run.options.exact_evaluation:
                if run.ranks.all_reduce_max([sum(feed.tally.repeated for feed in feeds) > repeated])[0]:
                    self._tell_of_repeats(feeds[0], replayed=evaluation.replays)
            if self._exact and evaluation.steps:
                self._loader_done(feeds[0], feeds[0].tally.samples - samples, real)

    def _loader_done(self, feed: Feed, samples: int, steps: int) -> None:
        """On all ranks at once. ``samples`` includes replays, and ``steps`` does not."""

    def _tell_of_repeats(self, feed: Feed, replayed: bool) -> None:
        if replayed:
            message = (
                f"The samples of {feed.name} do not go round the ranks evenly, and the step communicates or a rank"
                " would have none, so some ranks replay another's. Logged metrics, torchmetrics objects and returned"
                " predictions leave the repeats out, but what your own code collects or gathers includes them."
            )
        else:
            message = (
                f"Some samples of {feed.name} are repeated to give ranks equal lengths, and they count in its metrics."
                " For exact results, pass it without a `DistributedSampler`, as a loader by itself or in a list, to a"
                " step that takes `batch` rather than `dataloader_iter`."
            )
        feed.context.warn("repeats", message)
