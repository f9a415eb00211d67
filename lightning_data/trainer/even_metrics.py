"""Keeps torchmetrics objects exact where ranks have seen different numbers of batches."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from lightning_data.ranks.base import Ranks

# torchmetrics has no public way to a state's reduction, to its cached result, or to its count of updates.

_FILLER_SHAPE = (0,) * 7


@contextmanager
def unchanged(metrics: Mapping[str, Metric]) -> Iterator[None]:
    saved = [
        (
            metric,
            metric._update_count,
            {k: list(v) if isinstance(v, list) else v.clone() for k, v in metric.metric_state.items()},
        )
        for metric in metrics.values()
    ]
    yield
    for metric, updates, states in saved:
        metric._update_count, metric._computed = updates, None
        for name, state in states.items():
            setattr(metric, name, state)


def level(metrics: Mapping[str, Metric], ranks: Ranks) -> None:
    """A collective. Gives each state a form in which the metric's own sync pairs up across ranks."""
    for metric in metrics.values():
        metric._computed = None  # a rank with a cached result would skip the sync
    syncing = {name: metric for name, metric in metrics.items() if metric.process_group is None}
    gathered = ranks.gather({name: _forms(metric) for name, metric in syncing.items()})
    for name, metric in syncing.items():
        others = [forms[name] for forms in gathered if forms.get(name)]
        if not others:
            continue
        for state, value in metric.metric_state.items():
            forms = [other[state] for other in others]
            if isinstance(value, list):
                _level_list(metric, state, value, forms, everyone=len(others) == len(gathered))
            elif not metric.update_called:  # its first update may have changed type and shape elsewhere
                _, dtype, shape = forms[0]
                fits = value.numel() == 1 or value.shape == shape
                setattr(
                    metric,
                    state,
                    value.to(dtype).expand(shape).clone() if fits and len(shape) >= value.ndim else value.to(dtype),
                )
        metric._update_count = max(metric._update_count, 1)


def _forms(metric: Metric) -> dict[str, tuple[int, Any, Any]]:
    """For each state: its number of tensors, and the type and shape of the first."""
    if not metric.update_called:
        return {}
    forms = {}
    for name, state in metric.metric_state.items():
        tensors = state if isinstance(state, list) else [state]
        first = tensors[0] if tensors and isinstance(tensors[0], torch.Tensor) else None
        forms[name] = (0, None, None) if first is None else (len(tensors), first.dtype, first.shape)
    return forms


def _level_list(metric: Metric, state: str, value: list[Any], forms: list[Any], everyone: bool) -> None:
    count, dtype, shape = max(forms, key=lambda form: form[0])
    if not count or (everyone and all(form[0] == count for form in forms)):
        return
    if metric._reductions[state] is dim_zero_cat:  # joined into one tensor before the sync
        value[:] = (
            map(torch.atleast_1d, value) if value else [torch.empty(0, *shape[1:], dtype=dtype, device=metric.device)]
        )
    elif metric.dist_sync_fn in (None, _gather_without_fillers):  # synced tensor by tensor
        value.extend(torch.empty(_FILLER_SHAPE, device=metric.device) for _ in range(count - len(value)))
        metric.dist_sync_fn = _gather_without_fillers


class _GatherWithoutFillers:
    def __call__(self, tensor: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
        gathered: list[Any] = [None] * dist.get_world_size(group)
        distributed_c10d.all_gather_object(
            gathered, None if tensor.shape == _FILLER_SHAPE else tensor.detach().cpu(), group
        )
        return [each.to(tensor.device) for each in gathered if each is not None]

    def __reduce__(self) -> Any:
        """A pickled model does not refer to us."""
        return type(None), ()


_gather_without_fillers = _GatherWithoutFillers()


def tidy(metrics: Mapping[str, Metric], ranks: Ranks) -> None:
    """A collective. Undoes `level` for the metrics that have been reset since."""
    changed = [metric for metric in metrics.values() if metric.dist_sync_fn is _gather_without_fillers]
    if changed:
        for metric, in_use in zip(
            changed, ranks.all_reduce_max([metric.update_called for metric in changed]), strict=True
        ):
            metric.dist_sync_fn = _gather_without_fillers if in_use else None
