"""Asks a stage's source for its loaders: the arguments of the call, or a hook."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from lightning_data.loaders.context import Stage
from lightning_data.loaders.cycle_iterator import CycleIterator
from lightning_data.loaders.streams.sharding import unsharded
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.parts import is_dataset, is_epoch_listener, is_torch_loader
from lightning_data.objects.walk import find
from lightning_data.trainer.adapter import Adapter
from lightning_data.trainer.combined_loader import is_combined
from lightning_data.trainer.hook_results import HookResults

_HOOKS = ("train_dataloader", "val_dataloader")


class UserLoaders(NamedTuple):
    """Holds a stage's loaders as the user gave them."""

    combined: Any  # a CombinedLoader
    members: list[Any]
    origin: str  # where they came from, for messages
    fresh: bool  # they were made for this run


def loader_hooks_of(adapter: Adapter) -> "LoaderHooks":
    return vars(adapter.trainer)["_loader_hooks"]


def is_factory(value: object) -> bool:
    return callable(value) and not hasattr(type(value), "__iter__") and not hasattr(type(value), "__getitem__")


def _leads_to_datasets(value: object) -> bool:
    return is_combined(value) or is_torch_loader(value) or is_dataset(value) or isinstance(value, CycleIterator)


class LoaderHooks:
    """Calls the user's loader hooks and factories during one run."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._early = HookResults(lambda result: self._combined(result, "train").flattened)
        self._collecting = False
        # By stage, what the hook's latest call changed in the DataModule's state; None if that had none before.
        self.before_build: dict[str, Any] = {}

    def _combined(self, loaders: Any, stage: Stage) -> Any:
        mode = "max_size_cycle" if stage == "train" else "sequential"
        return loaders if is_combined(loaders) else self._adapter.lightning.CombinedLoader(loaders, mode)

    def watch_datasets(self) -> None:
        """Watches ``set_epoch`` on the datasets that were passed to ``fit``, or that the module or DataModule holds."""
        adapter = self._adapter
        roots = [adapter.module, adapter.datamodule, *adapter.loader_sources()]

        def enter(value: Any) -> bool:
            return any(value is root for root in roots) or _leads_to_datasets(value)

        for dataset in find(roots, is_epoch_listener, enter).values():
            adapter.run.epoch_calls.watch(dataset)

    @contextmanager
    def building_in_configure_optimizers(self, resuming: bool) -> Iterator[None]:
        """Keeps the loaders that ``configure_optimizers`` builds, unless later code may change the hooks' results."""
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
        if adapter.trainer.fit_loop._combined_loader is not None:
            if adapter.run.ranks.all_reduce_max(["train_dataloader" in self._early.spoiled])[0]:
                adapter.trainer.fit_loop._combined_loader = None
            self._early.results.pop("train_dataloader", None)

    def request(self, stage: Stage, source: Any) -> UserLoaders:
        adapter = self._adapter
        method = adapter.trainer.state.fn.value if adapter.trainer.state.fn else "fit"
        argument = f"{stage}_dataloaders" if method == "fit" else "dataloaders"
        if not source.is_module() or getattr(source.instance, source.name) is None:
            loaders: Any = None if source.is_module() else source.instance
            origin, fresh = f"passed to `Trainer.{method}({argument}=...)`", is_factory(loaders)
        elif source.is_defined():
            origin, fresh = f"returned from `{type(source.instance).__name__}.{source.name}()`", True
            loaders = partial(self._call_hook, stage, source)
        else:
            raise adapter.lightning.Misconfiguration(
                f"`{source.name}` must be implemented to be used with the Lightning Trainer, and"
                f" `{type(source.instance).__name__}` has none. Add `def {source.name}(self):` to it, or call"
                f" `trainer.{method}(model, {argument}=loader)`."
            )
        with adapter.run.seeds.noting():
            combined = self._combined(self._watched(loaders) if fresh else loaders, stage)
            members = [self._watched(member) if is_factory(member) else member for member in combined.flattened]
        return UserLoaders(combined, members, origin, fresh)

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
        early = self._early.results.get(source.name) if self._collecting else self._early.results.pop(source.name, None)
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
