"""Carries what training has accumulated in torchmetrics objects over a resume, also to another number of ranks."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_mean, dim_zero_min, dim_zero_sum
from torchmetrics.wrappers.abstract import WrapperMetric

from lightning_data.objects.text import decode_tensor, encode_tensor

# torchmetrics has no public way to a state's default or reduction, to its cached result, or to its count of updates.

_LIMIT = 2**26  # bytes of one metric that a checkpoint holds


class MetricCopy(NamedTuple):
    states: dict[str, Any]  # a tensor, or a list with the length that it had: lists only grow until they are reset
    counts: dict[str, int]

    def encode(self) -> dict[str, Any] | None:
        """Returns the copy as plain data, or None if it is too large or holds more than tensors."""
        held = {key: [each] if torch.is_tensor(each) else each[0][: each[1]] for key, each in self.states.items()}
        tensors = [tensor for each in held.values() for tensor in each]
        plain = all(type(tensor) is torch.Tensor and tensor.layout is torch.strided for tensor in tensors)
        if not plain or sum(tensor.nbytes for tensor in tensors) > _LIMIT:
            return None
        encoded = {key: list(map(encode_tensor, each)) for key, each in held.items()}
        states = {key: each[0] if torch.is_tensor(self.states[key]) else each for key, each in encoded.items()}
        return {"states": states, "counts": self.counts}


def _counts(metric: Metric) -> dict[str, int]:
    """Returns a metric's private integers, in which torchmetrics and its wrappers count updates outside the state."""
    return {name: value for name, value in vars(metric).items() if type(value) is int and name[0] == "_"}


def _updates(metric: Metric) -> int:
    return sum(_counts(metric).values()) if isinstance(metric, WrapperMetric) else metric._update_count


class TrainingMetrics:
    """Tells the metrics that training updates from those that only validation does, by when their counts change."""

    def __init__(self) -> None:
        self._metrics: Mapping[str, Metric] = {}
        self._others: dict[str, tuple[Metric, int]] = {}  # the rest, with their counts when training last went on
        self._trained: set[str] = set()

    def watch(self, metrics: Mapping[str, Metric]) -> None:
        self._metrics = metrics
        self._trained &= metrics.keys()
        self.training_goes_on()

    def training_goes_on(self) -> None:
        self._others = {name: (each, _updates(each)) for name, each in self._metrics.items()}
        for name in self._trained:
            del self._others[name]

    def take(self, look: bool = True) -> dict[str, MetricCopy]:
        """Copies the metrics that training has updated. With ``look``, it first checks for newly updated ones."""
        if not self._metrics:
            return {}
        if look and (new := [name for name, (each, count) in self._others.items() if _updates(each) != count]):
            self._trained.update(new)
            self.training_goes_on()
        used = [(name, self._metrics[name]) for name in self._trained]
        return {name: _copy(metric) for name, metric in used if _updates(metric)}

    def restore(self, stored: Sequence[Mapping[str, Any]], mine: Sequence[int]) -> list[str]:
        """Merges the states of the old ranks that are ``mine``. Returns the names of those that cannot be restored."""
        lost = []
        for name, metric in self._metrics.items():
            everyones = [rank[name] for rank in stored if name in rank]
            own = [stored[rank][name] for rank in mine if name in stored[rank]]
            if None in everyones or not _restore(metric, own, everyones if len(mine) != 1 else own):
                lost.append(name)
            elif everyones:
                self._trained.add(name)
        self.training_goes_on()
        return lost

    def reset(self) -> None:
        for name in self._trained:
            self._metrics[name].reset()


def _copy(metric: Metric) -> MetricCopy:
    held: dict[str, Any] = metric.metric_state
    states = {key: (each, len(each)) if isinstance(each, list) else each.detach().clone() for key, each in held.items()}
    return MetricCopy(states, _counts(metric))


def _decoded(state: Any) -> Any:
    return list(map(decode_tensor, state)) if isinstance(state, list) else decode_tensor(state)


def _restore(metric: Metric, own: list[Any], everyones: list[Any]) -> bool:
    """Merges stored states into a metric, unless its kind has changed. Returns False if they cannot be merged."""
    now: dict[str, Any] = metric.metric_state
    if not everyones or now.keys() != everyones[0]["states"].keys():
        return True
    merged: dict[str, Any] = {}
    for key, default in now.items():
        reduce = metric._reductions[key]
        parts = [_decoded(each["states"][key]) for each in (everyones if reduce is dim_zero_mean else own)]
        if not parts:  # a new rank, which may have loaded rank 0's state with the module's
            merged[key] = [] if isinstance(default, list) else torch.as_tensor(metric._defaults[key]).clone()
            continue
        if isinstance(default, list) != isinstance(parts[0], list):
            return True
        if isinstance(default, list):
            merged[key] = [tensor.to(metric.device) for part in parts for tensor in part]
        elif default.shape not in ((), (0,), (1,), parts[0].shape):  # an update may grow a scalar
            return True
        elif len(parts) == 1 or reduce is dim_zero_cat:
            merged[key] = (parts[0] if len(parts) == 1 else dim_zero_cat(parts)).to(metric.device)
        elif reduce in (dim_zero_sum, dim_zero_mean, dim_zero_min, dim_zero_max):
            merged[key] = reduce(torch.stack(parts)).to(metric.device, parts[0].dtype)
        else:
            return False
    for key, state in merged.items():
        setattr(metric, key, state)
    if own:
        vars(metric).update({key: own[0]["counts"].get(key, count) for key, count in _counts(metric).items()})
    metric._computed = None
    return True
