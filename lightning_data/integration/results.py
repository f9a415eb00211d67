"""Keeps what ``self.log`` sums up exact: where ranks run different numbers of steps, and over a resume."""

from typing import Any, NamedTuple

import torch
from torchmetrics import Metric

from lightning_data.integration.metric_states import is_kept
from lightning_data.ranks.base import Ranks

_SETTINGS = (
    "name",
    "prog_bar",
    "logger",
    "on_step",
    "on_epoch",
    "enable_graph",
    "add_dataloader_idx",
    "metric_attribute",
)


class Sum(NamedTuple):
    meta: Any
    value: torch.Tensor | None = None  # None for a torchmetrics object, which holds its own
    weight: torch.Tensor | int = 1

    def encode(self) -> dict[str, Any]:
        value = None if self.value is None else float(self.value)
        return {**_settings(self.meta), "value": value, "count": float(self.weight)}


def _sum_of(entry: Any) -> Sum | None:
    if entry.is_tensor:  # logging replaces these tensors, so they need no copy
        return Sum(entry.meta, entry.value, vars(entry).get("cumulated_batch_size", 1))
    return Sum(entry.meta) if is_kept(entry.value) else None


class ResultsMixin(dict[str, Any]):
    """Over the collection in which a loop keeps what was logged."""

    dataloader_idx: int | None
    log: Any
    valid_items: Any
    stepping = False  # in a step that other ranks may not have
    muted = False

    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        entry = self[key]
        if self.muted:
            if not entry.is_tensor:
                entry.value = value
            entry.has_reset = entry.has_reset or not entry.update_called  # it takes no part until it is updated
            return
        sync = entry.meta.sync
        local = self.stepping and entry.meta.on_step and sync.should
        if local:
            sync.should = False
        try:
            super().update_metrics(key, value, batch_size)  # type: ignore[misc]
        finally:
            if local:
                sync.should = True

    def metrics(self, on_step: bool) -> Any:
        if not on_step:
            for _, entry in self.valid_items():
                if entry.is_tensor and entry.meta.is_mean_reduction:
                    # Lightning averages this count over ranks, and would truncate an integer.
                    entry.cumulated_batch_size = entry.cumulated_batch_size.to(entry.value.dtype)
        return super().metrics(on_step)  # type: ignore[misc]

    def level(self, trainer: Any, ranks: Ranks, idle: bool) -> None:
        """A collective. Gives all ranks the same synced entries in the same order.

        An ``idle`` rank, which had no samples, also takes over the entries that are not synced.
        """
        own = {key: _describe(entry) for key, entry in self.valid_items() if _is_for_all(entry)}
        wanted: dict[str, dict[str, Any]] = {}
        for entries in ranks.gather(own):
            wanted.update({key: entry for key, entry in entries.items() if key not in wanted})
        for key, entry in wanted.items():
            synced = entry["value"] is None
            if key in own or ((synced or idle) and self._add(trainer, key, entry)):
                self[key] = self.pop(key)
                if synced and entry["dtype"] is not None:
                    self[key].value = self[key].value.to(entry["dtype"])

    def sums(self) -> list[Sum]:
        """What has been logged for the epoch's end so far, but not by its hooks, which run again."""
        due = (entry for entry in self.values() if _is_for_all(entry) and not entry.has_reset)
        return [found for entry in due if "epoch" not in entry.meta.fx and (found := _sum_of(entry))]

    def restore_sums(self, trainer: Any, sums: list[dict[str, Any]]) -> None:
        for stored in sums:
            settings = {name: value for name, value in stored.items() if name not in ("value", "count")}
            metric = stored["value"] is None
            numbers = {name: None if metric else torch.tensor(stored[name]) for name in ("value", "count")}
            entry = {"settings": settings, "dtype": None if metric else torch.float32, **numbers}
            self._add(trainer, f"{stored['fx']}.{stored['name']}", entry)
        if sums:
            trainer._logger_connector._first_loop_iter = False  # or the first batch would clear them

    def _add(self, trainer: Any, key: str, entry: dict[str, Any]) -> bool:
        module = trainer.lightning_module
        value = torch.zeros((), device=module.device)
        if entry["dtype"] is None:
            value = dict(module.named_modules()).get(entry["settings"]["metric_attribute"])  # type: ignore[assignment]
            if not isinstance(value, Metric):
                return False
        self.muted = True
        try:
            self.log(value=value, sync_dist_fn=trainer.strategy.reduce, batch_size=1, **entry["settings"])
        finally:
            self.muted = False
        added = self[key]
        added.has_reset, added._update_count, added._computed = False, 1, None
        if entry["value"] is not None:
            added.value = entry["value"].to(module.device)
            added.cumulated_batch_size = entry["count"].to(module.device)
        return True


def _is_for_all(entry: Any) -> bool:
    return bool(entry.meta.on_epoch and entry.meta.sync.group is None and not entry.meta.sync.rank_zero_only)


def _settings(meta: Any) -> dict[str, Any]:
    suffixed = meta.add_dataloader_idx and meta.dataloader_idx is not None
    settings = {name: getattr(meta, name) for name in _SETTINGS}
    settings.update(
        fx=meta.fx.rpartition(".")[0] if suffixed else meta.fx,
        reduce_fx=meta.reduce_fx.__name__,
        sync_dist=meta.sync.should,
    )
    return settings


def _describe(entry: Any) -> dict[str, Any]:
    alone = entry.is_tensor and not entry.meta.sync.should
    return {
        "settings": _settings(entry.meta),
        "dtype": entry.value.dtype if entry.is_tensor else None,
        "value": entry.value.detach().cpu() if alone else None,
        "count": getattr(entry, "cumulated_batch_size", torch.ones(())).cpu() if alone else None,
    }
