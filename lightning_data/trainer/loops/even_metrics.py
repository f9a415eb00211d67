"""Keeps torchmetrics objects exact where ranks have seen different numbers of batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import Any, cast

import torch
import torch.distributed as dist
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from lightning_data.objects.overrides import override_method
from lightning_data.ranks.base import Ranks

# torchmetrics has no public way to a state's reduction, to its cached result, or to its count of updates.

_FILLER_SHAPE = (0,) * 7


class _Snapshot:
    def __init__(self, metric: Metric) -> None:
        self._metric, self._updates = metric, metric._update_count
        self._states = _copied(metric.metric_state)

    def restore(self) -> None:
        self._metric._update_count = self._updates
        vars(self._metric).update(self._states)

    def restore_for_sync(self) -> None:
        """Restores the earlier values in the types and shapes of the updated ones, if the metric has such a form."""
        metric, states = self._metric, _copied(self._states)
        for name, now in cast(dict[str, Any], metric.metric_state).items():
            state = states[name]
            if isinstance(state, list) != isinstance(now, list):
                return
            if not isinstance(now, list):
                states[name] = state.to(now.dtype) if self._updates else _default_like(state, now.dtype, now.shape)
            elif len(now) > len(state):
                if metric._reductions[name] is not dim_zero_cat or not (state or now[0].ndim):
                    return
                state.append(torch.atleast_1d(now[-1])[:0])
        vars(metric).update(states)


def _copied(states: Mapping[str, Any]) -> dict[str, Any]:
    return {name: list(state) if isinstance(state, list) else state.clone() for name, state in states.items()}


def _default_like(default: torch.Tensor, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    """Returns a state's default in the type and shape that the metric's first update would give it."""
    grows = default.numel() == 1 and len(shape) >= default.ndim
    return default.to(dtype).expand(shape).clone() if grows else default.to(dtype)


class _Replay:
    """Keeps a replayed batch out of what ``compute`` gives. A ``forward`` computes and resets for its batch alone."""

    def __init__(self, metrics: Iterable[Metric]) -> None:
        self.snapshots = {id(metric): _Snapshot(metric) for metric in metrics}
        self._in_forward = False

    def forward(self, _: Metric, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, self._in_forward = self._in_forward, True
        try:
            return forward(*args, **kwargs)
        finally:
            self._in_forward = outer

    def compute(self, metric: Metric, compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._in_forward:
            self.snapshots[id(metric)].restore_for_sync()
        return compute(*args, **kwargs)

    def reset(self, metric: Metric, reset: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = reset(*args, **kwargs)
        if not self._in_forward:
            self.snapshots[id(metric)] = _Snapshot(metric)
        return result


@contextmanager
def without_updates(find_metrics: Callable[[], Mapping[str, Metric]]) -> Iterator[None]:
    """Undoes a replayed step's updates. Its resets and cached results stand, as the other ranks have them too."""
    replay = _Replay(metrics := find_metrics().values())
    with ExitStack() as stack:
        for metric, name in product(metrics, ("forward", "compute", "reset")):
            stack.enter_context(override_method(metric, name, partial(getattr(replay, name), metric)))
        yield
    for metric in find_metrics().values():
        if id(metric) not in replay.snapshots:  # the step has made it
            metric.reset()
    for snapshot in replay.snapshots.values():
        snapshot.restore()


def align_states(metrics: Mapping[str, Metric], ranks: Ranks) -> None:
    """Gives each state a form in which the metric's own sync pairs up across ranks. A collective."""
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
                _align_list(metric, state, value, forms, everyone=len(others) == len(gathered))
            elif not metric.update_called:
                setattr(metric, state, _default_like(value, *forms[0][1:]))
        metric._update_count = max(metric._update_count, 1)


def _forms(metric: Metric) -> dict[str, tuple[int, Any, Any]]:
    """Returns each state's number of tensors, and the type and shape of the first."""
    if not metric.update_called:
        return {}
    forms = {}
    for name, state in metric.metric_state.items():
        tensors = state if isinstance(state, list) else [state]
        first = tensors[0] if tensors and isinstance(tensors[0], torch.Tensor) else None
        forms[name] = (0, None, None) if first is None else (len(tensors), first.dtype, first.shape)
    return forms


def _align_list(metric: Metric, state: str, value: list[Any], forms: list[Any], everyone: bool) -> None:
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
        dist.distributed_c10d.all_gather_object(
            gathered, None if tensor.shape == _FILLER_SHAPE else tensor.detach().cpu(), group
        )
        return [each.to(tensor.device) for each in gathered if each is not None]

    def __reduce__(self) -> Any:
        """Pickles as None, so that a pickled model does not refer to this package."""
        return type(None), ()


_gather_without_fillers = _GatherWithoutFillers()


def undo_alignment(metrics: Mapping[str, Metric], ranks: Ranks) -> None:
    """Undoes `align_states` for the metrics that have been reset since. A collective."""
    changed = [metric for metric in metrics.values() if metric.dist_sync_fn is _gather_without_fillers]
    if changed:
        in_use = ranks.all_reduce_max([metric.update_called for metric in changed])
        for metric, used in zip(changed, in_use, strict=True):
            metric.dist_sync_fn = _gather_without_fillers if used else None
