"""Builds a stage's loaders: takes what its source gave apart, and prepares each member."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from torch.utils.data import IterableDataset, SequentialSampler

from lightning_data.connector.checks import check_iterable
from lightning_data.connector.prepare import prepare_combined, prepare_dataloader
from lightning_data.connector.runner import StageRunner
from lightning_data.loaders.context import Context, Stage
from lightning_data.loaders.cycle_iterator import CycleIterator
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.loaders.rank_copy import retire_iterators
from lightning_data.loaders.streams.sharding import splitters_of
from lightning_data.objects.parts import is_torch_loader
from lightning_data.options import DataOptions
from lightning_data.order.layout import Tail
from lightning_data.report.stats import LoaderStats
from lightning_data.trainer.adapter import Adapter
from lightning_data.trainer.combined_loader import (
    LoadersMixin,
    SelfIterating,
    is_combined,
    iterates_itself,
    keys_of,
    mode_of,
)
from lightning_data.trainer.loader_hooks import is_factory, loader_hooks_of


@dataclass(frozen=True)
class LoaderBuilder:
    adapter: Adapter
    stage: Stage
    pad: bool
    options: DataOptions | None = None  # None stands for the run's
    process: Callable[[Any], Any] | None = None  # None stands for `Adapter.process`

    def build(self, source: Any) -> LoadersMixin:
        """Asks the source for its loaders, and prepares them. A collective."""
        adapter, run, stage = self.adapter, self.adapter.run, self.stage
        if (earlier := run.runners.get(stage)) is not None:
            earlier.release()
        doing = f"`{source.name}`" if source.is_module() else f"the {stage} loader passed to the Trainer"
        with run.ranks.together(doing):
            given = loader_hooks_of(adapter).request(stage, source)
        with run.ranks.together(doing):
            if len(counts := set(run.ranks.gather(len(given.members)))) > 1:
                raise RuntimeError(
                    f"The ranks got different numbers of loaders from {doing}: {sorted(counts)}. Give all the same"
                    " number."
                )
            run.seeds.settled[stage] = run.seeds.of(stage, run.ranks)
            custom, prepared = iterates_itself(given.combined), list[PreparedLoader]()
            members = [("", given.combined)] if custom else zip(keys_of(given.combined), given.members, strict=True)
            for index, (key, member) in enumerate(members):
                prepared.append(self._prepare(member, self._context(index, key), given.origin, given.fresh, prepared))
        runner = run.runners[stage] = StageRunner(prepared, mode_of(given.combined))
        if earlier is not None:
            runner.take_over(earlier)
        loaders = cast(LoadersMixin, adapter.loaders_class([]))
        loaders.adopt(given.combined, runner, custom)
        return loaders

    def follow_swaps(self, loaders: LoadersMixin) -> list[PreparedLoader]:
        """Prepares the members that the user has swapped, and returns them. A collective."""
        runner, members = loaders.runner, loaders.members()
        swapped = self.adapter.run.ranks.all_reduce_max([changed for _, changed in members])
        if not any(swapped):
            return []
        new = {at: members[at][0] for at, changed in enumerate(swapped) if changed}
        new = {at: member() if is_factory(member) else member for at, member in new.items()}
        if loaders.custom:
            whole = cast(SelfIterating, runner.loaders[0].original).combined
            whole.flattened, new = [member for member, _ in members], {0: whole}
        for at, member in new.items():
            context = self._context(at, runner.loaders[at].name.removeprefix(f"{self.stage}_dataloader"))
            origin = "put into the `CombinedLoader`"
            runner.swap(at, partial(self._prepare, member, context, origin, False, runner.loaders[:at]))
        loaders.show()
        return [runner.loaders[at] for at in new]

    def _context(self, index: int, key: str) -> Context:
        adapter, run, stage = self.adapter, self.adapter.run, self.stage
        name, options = f"{stage}_dataloader{key}", self.options or run.options
        overfits = vars(adapter.trainer)["overfit_batches"] > 0 and adapter.trainer.state.fn != "validate"
        return run.context(
            stage,
            name,
            index,
            adapter.placement(),
            self.pad,
            options=options if adapter.trainer.state.fn == "fit" else replace(options, static_datasets=False),
            overfit=overfits and stage in ("train", "val"),
            seeds=run.seeds.settled[stage],
            stats=run.stats.setdefault((stage, index), LoaderStats(name)),
        )

    def _prepare(
        self, loader: Any, context: Context, origin: str, fresh: bool, earlier: list[PreparedLoader]
    ) -> PreparedLoader:
        if is_combined(loader):
            members: list[PreparedLoader] = []
            for number, member in enumerate(loader.flattened):
                inner = replace(context, tail=Tail.PAD, salt=f"{context.salt}/{number}")
                members.append(self._prepare(member, inner, origin, fresh, [*earlier, *members]))
            return prepare_combined(SelfIterating(loader, [member.outer for member in members]), members, context)
        plain = loader.loader if isinstance(loader, CycleIterator) else loader
        check_iterable(plain, context, origin)
        if is_torch_loader(plain):
            self._advise(plain, context)
            if fresh:
                retire_iterators(plain)
        prepared = prepare_dataloader(
            loader, context, self.process or self.adapter.process, earlier, self.adapter.epoch
        )
        if is_torch_loader(prepared.outer):
            self.adapter.lightning.check_workers(self.adapter.trainer, prepared.outer, f"{self.stage}_dataloader")
        return prepared

    def _advise(self, loader: Any, context: Context) -> None:
        """Gives Lightning's own warnings about a loader, in its words, by which users may filter them."""
        lightning, stage = self.adapter.lightning, self.stage
        if isinstance(loader.dataset, IterableDataset):
            if hasattr(loader.dataset, "__len__") and not splitters_of(loader):
                lightning.warn(
                    "Your `IterableDataset` has `__len__` defined. With several workers it is right only if the stream"
                    " splits itself over them."
                )
        elif context.overfit:
            if not isinstance(getattr(loader.batch_sampler, "sampler", loader.sampler), SequentialSampler):
                lightning.warn(
                    f"You requested to overfit but enabled {stage} dataloader shuffling. We are turning off the"
                    f" {stage} dataloader shuffling for you."
                )
        elif stage != "train" and lightning.is_shuffled(loader):
            lightning.warn(
                f"Your `{stage}_dataloader`'s sampler has shuffling enabled, it is strongly recommended that you turn"
                " shuffling off for val/test dataloaders.",
                category=lightning.PossibleUserWarning,
            )
