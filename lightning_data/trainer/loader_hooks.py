"""Asks a stage's source for its loaders: the arguments of the call, or a hook."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from lightning_data.connector.sources import EarlyBuilds, Passed, is_factory
from lightning_data.loaders.context import Stage
from lightning_data.loaders.cycle_iterator import CycleIterator
from lightning_data.loaders.streams.sharding import unsharded
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.parts import is_dataset, is_epoch_listener, is_torch_loader
from lightning_data.objects.walk import find
from lightning_data.trainer.adapter import Adapter
from lightning_data.trainer.combined_loader import is_combined

_HOOKS = ("train_dataloader", "val_dataloader")


class Given(NamedTuple):
    combined: Any  # a CombinedLoader
    members: list[Any]
    origin: str  # in words
    fresh: bool  # made for this run


def _leads_to_datasets(value: object) -> bool:
    return is_combined(value) or is_torch_loader(value) or is_dataset(value) or isinstance(value, CycleIterator)


class LoaderHooks:
    """For one run. Owns the results that ``configure_optimizers`` has asked for."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._early = EarlyBuilds(lambda result: self._combined(result, "train").flattened)
        self._collecting = False
        # By stage, what the hook's latest call changed in the DataModule's state; None if that had none before.
        self.before_build: dict[str, Any] = {}

    def _combined(self, loaders: Any, stage: Stage) -> Any:
        mode = "max_size_cycle" if stage == "train" else "sequential"
        return loaders if is_combined(loaders) else self._adapter.lightning.CombinedLoader(loaders, mode)

    def watch_datasets(self) -> None:
        """Those that were passed to ``fit``, and those that the module or DataModule holds by now."""
        adapter = self._adapter
        roots = [adapter.module, adapter.datamodule, *adapter.loader_sources()]

        def enter(value: Any) -> bool:
            return any(value is root for root in roots) or _leads_to_datasets(value)

        for dataset in find(roots, is_epoch_listener, enter).values():
            adapter.run.epoch_calls.watch(dataset)

    @contextmanager
    def building_in_configure_optimizers(self, resuming: bool) -> Iterator[None]:
        """Around the strategy's ``setup``. Nothing is kept where code may yet change what the hooks would return."""
        adapter = self._adapter
        self.watch_datasets()
        owner = adapter.module if adapter.datamodule is None else adapter.datamodule
        self._collecting = not resuming and not adapter.users_owners("on_fit_start")
        hooks = [name for name in _HOOKS if self._collecting and adapter.lightning.is_overridden(name, owner)]
        try:
            with self._early.collecting(owner, hooks, lambda: adapter.running_hook == "configure_optimizers"):
                yield
        finally:
            self._collecting = False
        if adapter.fit_loop.loaders is not None:
            if adapter.run.ranks.all_reduce_max(["train_dataloader" in self._early.spoiled])[0]:
                adapter.fit_loop.forget_loaders()
            self._early.take("train_dataloader")

    def request(self, stage: Stage, source: Any) -> Given:
        adapter = self._adapter
        method = adapter.trainer.state.fn.value if adapter.trainer.state.fn else "fit"
        argument = f"{stage}_dataloaders" if method == "fit" else "dataloaders"
        if not source.is_module() or getattr(source.instance, source.name) is None:
            passed = None if source.is_module() else source.instance
            origin, fresh = f"passed to `Trainer.{method}({argument}=...)`", is_factory(passed)
            call: Callable[[], Any] = Passed(passed)
        elif source.is_defined():
            origin, fresh = f"returned from `{type(source.instance).__name__}.{source.name}()`", True
            call = lambda: self._call_hook(stage, source)  # noqa: E731
        else:
            raise adapter.lightning.Misconfiguration(
                f"`{source.name}` must be implemented to be used with the Lightning Trainer, and"
                f" `{type(source.instance).__name__}` has none. Add `def {source.name}(self):` to it, or call"
                f" `trainer.{method}(model, {argument}=loader)`."
            )
        with adapter.run.seeds.noting():
            combined = self._combined(self._watched(call) if fresh else call(), stage)
            members = [self._watched(member) if is_factory(member) else member for member in combined.flattened]
        return Given(combined, members, origin, fresh)

    def _watched(self, build: Callable[[], Any]) -> Any:
        """Runs code of the user's that builds loaders, and notes its calls of ``set_epoch`` on new datasets."""
        if self._adapter.trainer.state.fn != "fit":  # nothing else sets a dataset's epoch
            return build()
        with self._adapter.run.epoch_calls.watching_new_datasets():
            loaders = build()
        if self._adapter.reloads_every:
            self._leave_unseen_alone(loaders)
        return loaders

    def _leave_unseen_alone(self, loaders: Any) -> None:
        """Leaves the epoch of a dataset to the user if its class is so new that their call would have gone unseen."""
        run, datasets = self._adapter.run, find(loaders, is_epoch_listener, _leads_to_datasets).values()
        for outer in datasets:
            if run.epoch_calls.could_see_calls_on(dataset := unsharded(outer)):
                continue
            run.epoch_calls.leave_alone(outer)
            if (kind := (type(dataset).__qualname__, "unseen")) not in run.warned:
                run.warned.add(kind)
                self._adapter.lightning.warn(
                    f"The class `{type(dataset).__name__}` was defined or imported while its loader was being built,"
                    " so the Trainer cannot tell whether you have called its `set_epoch`, and does not call it."
                    " Define or import the class before `fit`."
                )

    def _call_hook(self, stage: Stage, source: Any) -> Any:
        early = self._early.peek(source.name) if self._collecting else self._early.take(source.name)
        if early is not None:
            return early
        datamodule = self._adapter.datamodule
        notes = self._adapter.reloads_every and self._adapter.lightning.is_overridden("state_dict", datamodule)
        before = self._state(datamodule) if notes else None
        loaders = source.dataloader()
        if notes and (after := self._state(datamodule)) is not None:
            self.before_build[stage] = before and {
                key: value for key, value in before.items() if fingerprint(value) != fingerprint(after.get(key))
            }
        if self._collecting:
            self._early.keep(source.name, loaders)
        return loaders

    @staticmethod
    def _state(datamodule: Any) -> dict[str, Any] | None:
        try:
            return copy.deepcopy(dict(datamodule.state_dict()))
        except Exception:  # Lightning asks only once all loaders are built, and it may describe those
            return None

    def __reduce__(self) -> Any:
        return LoaderHooks, (self._adapter,)
