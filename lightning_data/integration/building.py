"""Builds a stage's loaders: asks their source, takes the result apart, and prepares each member."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils._pytree import keystr, tree_flatten_with_path, tree_unflatten  # as Lightning nests loaders
from torch.utils.data import IterableDataset, SequentialSampler

from lightning_data.connector.checks import check_iterable
from lightning_data.connector.sources import Passed, is_factory
from lightning_data.integration.api import is_instance_in_either
from lightning_data.integration.host import run_of
from lightning_data.loaders.context import Context, Split, Stage, Tally
from lightning_data.loaders.cycling import CycleIterator
from lightning_data.loaders.feed import Feed
from lightning_data.loaders.rank_copy import retire_iterators
from lightning_data.loaders.sharding import splitters_of
from lightning_data.objects.parts import is_torch_loader, length_of
from lightning_data.order.keys import mix


class Loaders:
    """Over Lightning's CombinedLoader, as what a loop keeps. It holds this rank's loaders; `feeds` read them."""

    feeds: list[Feed]
    custom: bool  # the user's subclass iterates the members itself, as the only feed
    _flattened: list[Any]
    _hidden = False

    @property
    def flattened(self) -> list[Any]:
        hidden, self._hidden = self._hidden, False
        return [] if hidden else self._flattened

    @flattened.setter
    def flattened(self, loaders: list[Any]) -> None:
        super(Loaders, type(self)).flattened.fset(self, loaders)  # type: ignore[misc]

    def __len__(self) -> int:
        return len(_SelfIterating(self))

    def __bool__(self) -> bool:
        return True

    def hide_once(self) -> None:
        """From the loop's next look, in which it would call ``set_epoch`` a second time."""
        self._hidden = True

    def _state_dicts(self) -> list[Any]:
        """For stock Lightning, should it open our checkpoint. The state of a loader that we seek in is no use to it."""
        if any(feed.plan.own_iterator and hasattr(feed.loader, "state_dict") for feed in self.feeds):
            return []
        return super()._state_dicts()  # type: ignore[misc]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "feeds": []}


class _SelfIterating:
    """A CombinedLoader inside another, or a subclass with its own iteration, as one iterable."""

    def __init__(self, combined: Any) -> None:
        self.combined = combined

    def __iter__(self) -> Iterator[Any]:
        yield from self.combined

    def __len__(self) -> int:
        lengths = [length_of(member) for member in self.combined.flattened]
        combine = {"min_size": min, "sequential": sum}.get(self.combined._mode, max)
        total = combine([math.inf if length is None else length for length in lengths])  # type: ignore[operator]
        if total == math.inf:
            raise TypeError("A member has no length.")
        return int(total)


def build(trainer: Any, stage: Stage, source: Any, pad: bool) -> Any:
    """A collective."""
    run = run_of(trainer)
    earlier = run.feeds.get(stage, [])
    run.release(stage)
    mode = "max_size_cycle" if stage == "train" else "sequential"
    doing = f"`{source.name}`" if source.is_module() else f"the {stage} loader passed to the Trainer"
    with run.ranks.together(doing):
        given, origin, fresh = _request(trainer, stage, source)
        combined = given if _is_combined(given) else trainer._api.CombinedLoader(given, mode)
        members = [Passed(member)() for member in combined.flattened]
        loaders = trainer._parts["CombinedLoader"](members, mode)
        vars(loaders).update(vars(combined), _iterator=None)
        custom = any(
            getattr(type(combined), name).__qualname__ != f"CombinedLoader.{name}" for name in ("__iter__", "__next__")
        )
    with run.ranks.together(doing):
        trainer._host.ready()
        if len(counts := set(run.ranks.gather(len(members)))) > 1:
            raise RuntimeError(
                f"The ranks got different numbers of loaders from {doing}: {sorted(counts)}. Give all the same number."
            )
        builder = _Builder(trainer, stage, origin, pad, fresh)
        if custom:
            loaders.feeds = [builder.feed(combined, 0, "")]
            loaders.flattened = [feed.outer for feed in loaders.feeds[0].members]
        else:
            keys = _keys(combined) if len(members) > 1 else [""]
            loaders.feeds = [builder.feed(member, index, keys[index]) for index, member in enumerate(members)]
            loaders.flattened = [feed.shown for feed in loaders.feeds]
    loaders.custom, run.feeds[stage] = custom, loaders.feeds
    for old, new in zip(earlier, loaders.feeds, strict=False):
        if old.ordering and new.ordering and old.ordering.sampler is new.ordering.sampler:
            new.ordering.history, new.counters = old.ordering.history, old.counters
        if old.ordering is None and old.dataset is new.dataset is not None:
            new.counters = old.counters
        if old.original is new.original:
            new.start = old.start
    return loaders


def _keys(combined: Any) -> list[str]:
    """Each member's place in the user's lists and dicts, such as ``['images'][0]``."""
    numbers = tree_unflatten(range(len(combined.flattened)), combined._spec)
    return [keystr(path) for path, _ in tree_flatten_with_path(numbers)[0]]


def _is_combined(value: object) -> bool:
    return is_instance_in_either(value, "CombinedLoader") is not None


def _request(trainer: Any, stage: Stage, source: Any) -> tuple[Any, str, bool]:
    """The loaders, where they came from in words, and whether they were made for this run."""
    run, method = run_of(trainer), trainer.state.fn.value if trainer.state.fn else "fit"
    argument = f"{stage}_dataloaders" if method == "fit" else "dataloaders"
    if not source.is_module() or getattr(source.instance, source.name) is None:
        given = None if source.is_module() else source.instance
        return Passed(given)(), f"passed to `Trainer.{method}({argument}=...)`", is_factory(given)
    owner = type(source.instance).__name__
    if not source.is_defined():
        raise trainer._api.Misconfiguration(
            f"`{source.name}` must be implemented to be used with the Lightning Trainer, and `{owner}` has none. Add"
            f" `def {source.name}(self):` to it, or call `trainer.{method}(model, {argument}=loader)`."
        )
    memory = run.hooks.get(source.name)
    if memory is not None and memory.served:  # a reload or a Tuner's trial: what was built before is stale
        memory.forget()
        for other in run.hooks.values():
            if not other.served:
                other.forget()
    loaders = source.dataloader()
    if memory is not None:
        memory.served = trainer._host.processing
    return loaders, f"returned from `{owner}.{source.name}()`", True


class _Builder:
    def __init__(self, trainer: Any, stage: Stage, origin: str, pad: bool, fresh: bool) -> None:
        self._trainer, self._stage, self._origin, self._pad, self._fresh = trainer, stage, origin, pad, fresh

    def feed(self, loader: Any, index: int, key: str) -> Feed:
        trainer, stage, run = self._trainer, self._stage, run_of(self._trainer)
        context = run.context(
            stage,
            f"{stage}_dataloader{key}",
            index,
            pad=self._pad,
            overfit=trainer.overfit_batches > 0 and trainer.state.fn != "validate" and stage in ("train", "val"),
            epoch=trainer.fit_loop.epoch_progress.current.processed,
            tally=run.tallies.setdefault((stage, index), Tally(f"{stage}_dataloader{key}")),
        )
        if stage == "predict":
            context = replace(context, options=replace(run.options, gather_predictions=trainer.predict_loop.gathers))
        return self._prepare(loader, context)

    def _prepare(self, loader: Any, context: Context) -> Feed:
        if _is_combined(loader):
            return self._prepare_combined(loader, context)
        trainer, api = self._trainer, self._trainer._api
        inner = loader.loader if isinstance(loader, CycleIterator) else loader
        check_iterable(inner, context, self._origin)
        if is_torch_loader(inner):
            self._advise(inner, context)
            if self._fresh:
                retire_iterators(inner)
        feed: Feed = trainer.data_connector._feed(loader, context)
        if feed.ordering is not None and self._stage in ("val", "test"):
            feed.ordering.pads_for_users = feed.predictable
        if is_torch_loader(feed.outer):
            api.check_workers(trainer, feed.outer, f"{self._stage}_dataloader")
        return feed

    def _prepare_combined(self, combined: Any, context: Context) -> Feed:
        members = [
            self._prepare(member, replace(context, pad=True, salt=f"{context.salt}/{number}"))
            for number, member in enumerate(combined.flattened)
        ]
        twin = copy.copy(combined)
        twin.flattened = [member.outer for member in members]
        feed = Feed(_SelfIterating(twin), context)
        feed.members, feed.checked = members, all(member.ordering for member in members)
        feed.reseed(mix(context.shared_seed, context.salt))
        if context.tally.split in (Split.SAMPLES, Split.BATCHES):
            context.tally.split = Split.MEMBERS
        return feed

    def _advise(self, loader: Any, context: Context) -> None:
        """Lightning's own advice, in its words, which users may filter."""
        api, stage = self._trainer._api, self._stage
        if isinstance(loader.dataset, IterableDataset):
            if hasattr(loader.dataset, "__len__") and not splitters_of(loader):
                api.warn(
                    "Your `IterableDataset` has `__len__` defined. With several workers it is right only if the stream"
                    " splits itself over them."
                )
        elif context.overfit:
            if not isinstance(getattr(loader.batch_sampler, "sampler", loader.sampler), SequentialSampler):
                api.warn(
                    f"You requested to overfit but enabled {stage} dataloader shuffling. We are turning off the"
                    f" {stage} dataloader shuffling for you."
                )
        elif stage != "train" and api.is_shuffled(loader):
            api.warn(
                f"Your `{stage}_dataloader`'s sampler has shuffling enabled, it is strongly recommended that you turn"
                " shuffling off for val/test dataloaders.",
                category=api.PossibleUserWarning,
            )
