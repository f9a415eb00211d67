"""Keeps what ``self.log`` sums up exact: where ranks log different things, and over a resume."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torchmetrics import Metric

from lightning_data.trainer.adapter import Adapter
from lightning_data.trainer.loops import even_metrics
from lightning_data.trainer.loops.batch_sizes import BatchSizeCheck
from lightning_data.trainer.names import ResultsBase

_SETTINGS = ("name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")
_COMBINE: dict[str, Any] = {"mean": torch.add, "sum": torch.add, "max": torch.maximum, "min": torch.minimum}
_EPOCH_HOOKS = {"on_train_start", "on_train_epoch_start", "on_train_epoch_end"}  # they run again after a resume

Stored = dict[str, Any]  # a `LoggedSum`, encoded


class LoggedSum(NamedTuple):
    meta: Any
    value: torch.Tensor | None = None  # None for a torchmetrics object, which holds its own
    weight: torch.Tensor | int = 1

    def encode(self) -> Stored:
        value, dtype = (None, None) if self.value is None else (float(self.value), str(self.value.dtype))
        group = self.meta.sync.group
        grouped = group is not None and group is not dist.group.WORLD  # a checkpoint cannot name a subgroup
        sync = {"rank_zero_only": bool(self.meta.sync.rank_zero_only), "grouped": grouped}
        numbers = {"value": value, "count": float(self.weight), "dtype": dtype and dtype.removeprefix("torch.")}
        return {**_settings(self.meta), **sync, **numbers}


def training_results_of(adapter: Adapter) -> "ResultsMixin":
    return cast(ResultsMixin, adapter.epoch_loop._results)


class ResultsMixin(ResultsBase):
    """Extends the collection in which a loop keeps what was logged."""

    _local = False  # in a step that other ranks may not have
    _muted = False
    _pending: dict[str, list[Stored]] = {}  # sums from before a resume, until their names are logged again
    _reshaped = False
    batch_sizes: BatchSizeCheck | None = None

    @contextmanager
    def in_uneven_step(self, muted: bool) -> Iterator[None]:
        self._local, self._muted = True, muted
        try:
            yield
        finally:
            self._local = self._muted = False

    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        entry = self[key]
        if self._muted:
            if not entry.is_tensor:
                entry.value = value
            entry.has_reset = entry.has_reset or not entry.update_called  # it takes no part until it is updated
            return
        # Lightning keeps a size that it has inferred until the step ends, so a step's first check is of that call.
        if self.batch_size is not None and self.batch_sizes is not None:
            self.batch_sizes.check(entry.meta.name, self.batch_size, self.batch)
        sync = entry.meta.sync
        local = self._local and entry.meta.on_step and sync.should
        if local:
            sync.should = False
        try:
            super().update_metrics(key, value, batch_size)
        finally:
            if local:
                sync.should = True
        if self._pending:
            _add_sums(entry, self._pending.pop(key, ()))

    def metrics(self, on_step: bool) -> Any:
        if not on_step:
            for _, entry in sorted(self.valid_items(), key=itemgetter(0)):
                if entry.is_tensor and entry.meta.is_mean_reduction:
                    # Lightning averages this count over ranks, and would truncate an integer.
                    entry.cumulated_batch_size = entry.cumulated_batch_size.to(entry.value.dtype)
                self._get_cache(entry, on_step)  # syncs by name, whatever the order in which each rank has logged
        return super().metrics(on_step)

    def align_entries(self, adapter: Adapter, idle: bool) -> list[str]:
        """Gives all ranks the same synced entries in the same order, and returns the keys that it added. A collective.

        An ``idle`` rank, which had no samples, also takes over the entries that are not synced.
        """
        own = {key: _describe(entry) for key, entry in self.valid_items() if _is_for_all(entry)}
        wanted, known = dict[str, dict[str, Any]](), set(self)
        for entries in adapter.run.ranks.gather(own):
            wanted.update({key: entry for key, entry in entries.items() if key not in wanted})
        for key, entry in wanted.items():
            synced = entry["value"] is None
            if key not in own and (synced or idle) and self._add(adapter, key, entry["settings"], entry["dtype"]):
                own[key] = entry
                if not synced:
                    self[key].value = entry["value"].to(adapter.module.device)
                    self[key].cumulated_batch_size = entry["count"].to(adapter.module.device)
            if key in own:
                self[key] = self.pop(key)
                if synced and entry["dtype"] is not None:
                    self[key].value = self[key].value.to(entry["dtype"])
        return [key for key in self if key not in known]

    def _add(self, adapter: Adapter, key: str, settings: dict[str, Any], dtype: torch.dtype | None) -> bool:
        """Adds an entry that counts for nothing, or for the state of its torchmetrics object. Returns success."""
        value: Any = torch.zeros((), device=adapter.module.device)
        if dtype is None:
            value = dict(adapter.module.named_modules()).get(settings["metric_attribute"])
            if not isinstance(value, Metric):
                return False
        if key not in self:
            with self.in_uneven_step(muted=True):
                self.log(value=value, sync_dist_fn=adapter.trainer.strategy.reduce, batch_size=1, **settings)
        added = self[key]
        added.has_reset, added._update_count, added._computed = False, 1, None
        return True

    def sums(self) -> list[Any]:
        """Returns what the steps have logged for the epoch's end so far."""
        sums: list[Any] = [
            # Logging replaces these tensors, so they need no copy.
            LoggedSum(each.meta, each.value, vars(each).get("cumulated_batch_size", 1))
            if each.is_tensor
            else LoggedSum(each.meta)
            for each in self.values()
            if each.meta.on_epoch and not each.has_reset and each.meta.fx not in _EPOCH_HOOKS
        ]
        return sums + [_Pending(each) for stored in self._pending.values() for each in stored]

    def restore_sums(self, sums: Sequence[Stored], reshaped: bool) -> None:
        self._pending, self._reshaped = {}, reshaped
        for stored in sums:
            self._pending.setdefault(f"{stored['fx']}.{stored['name']}", []).append(stored)

    @contextmanager
    def at_epoch_end(self, adapter: Adapter) -> Iterator[None]:
        """Adds, for the block only, the entries that were logged before a resume or on other ranks. A collective."""
        ranks, pending, reshaped = adapter.run.ranks, self._pending, self._reshaped
        self._pending, self._reshaped, added = {}, False, [key for key in pending if key not in self]
        for key, stored in pending.items():
            first = stored[0]
            settings = {name: first[name] for name in (*_SETTINGS, "metric_attribute", "fx", "reduce_fx")}
            synced = ranks.size > 1 and (first["sync_dist"] or reshaped) and not first["grouped"]
            settings.update(sync_dist=synced, rank_zero_only=first["rank_zero_only"])
            if self._add(adapter, key, settings, None if first["value"] is None else torch.float32):
                _add_sums(self[key], stored)
        if ranks.size > 1:
            added += self.align_entries(adapter, idle=reshaped)
            if reshaped:
                even_metrics.align_states(adapter.metrics(), ranks)
        yield
        for key in added:  # the user's own later calls may have other arguments
            self.pop(key, None)


class _Pending(NamedTuple):
    stored: Stored

    def encode(self) -> Stored:
        return self.stored


def _add_sums(entry: Any, sums: Sequence[Stored]) -> None:
    """Adds stored sums to an entry, unless its value is logged in another way now."""
    for stored in sums:
        reduce = entry.meta.reduce_fx.__name__
        if entry.is_tensor and entry.meta.on_epoch and stored["value"] is not None and stored["reduce_fx"] == reduce:
            value = torch.tensor(stored["value"], dtype=getattr(torch, stored["dtype"]), device=entry.value.device)
            entry.value = _COMBINE[reduce](entry.value, value)
            if entry.meta.is_mean_reduction:
                count = stored["count"]
                entry.cumulated_batch_size = entry.cumulated_batch_size + (int(count) if count % 1 == 0 else count)


def _is_for_all(entry: Any) -> bool:
    return bool(entry.meta.on_epoch and entry.meta.sync.group is None and not entry.meta.sync.rank_zero_only)


def _settings(meta: Any) -> dict[str, Any]:
    suffixed = meta.add_dataloader_idx and meta.dataloader_idx is not None
    settings = {name: getattr(meta, name) for name in (*_SETTINGS, "metric_attribute")}
    fx = meta.fx.rpartition(".")[0] if suffixed else meta.fx
    return {**settings, "fx": fx, "reduce_fx": meta.reduce_fx.__name__, "sync_dist": bool(meta.sync.should)}


def _describe(entry: Any) -> dict[str, Any]:
    alone = entry.is_tensor and not entry.meta.sync.should
    return {
        "settings": _settings(entry.meta),
        "dtype": entry.value.dtype if entry.is_tensor else None,
        "value": entry.value.detach().cpu() if alone else None,
        "count": getattr(entry, "cumulated_batch_size", torch.ones(())).cpu() if alone else None,
    }
