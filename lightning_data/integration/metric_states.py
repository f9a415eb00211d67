"""Carries the small states of a module's torchmetrics objects over a resume inside an epoch."""

from typing import Any

import torch
from torchmetrics import Metric

_SMALL = 1024  # elements

States = dict[str, tuple[dict[str, torch.Tensor], dict[str, int]]]  # each metric's states and counts


def find_metrics(module: torch.nn.Module) -> dict[str, Metric]:
    return {name: each for name, each in module.named_modules() if isinstance(each, Metric)}


def is_kept(metric: Metric) -> bool:
    """With those inside it, as in a wrapper or a composition."""
    return all(map(_is_small, find_metrics(metric).values()))


def _is_small(metric: Metric) -> bool:
    states: Any = metric.metric_state.values()
    plain = all(type(state) is torch.Tensor and not state.is_complex() for state in states)
    return plain and bool(sum(state.numel() for state in states) <= _SMALL)


def _counts(metric: Metric) -> dict[str, int]:
    """How often it was updated: torchmetrics and its wrappers keep that in private integers, outside the state."""
    return {name: value for name, value in vars(metric).items() if type(value) is int and name[0] == "_"}


def take_states(metrics: dict[str, Metric]) -> States:
    return {
        name: ({key: getattr(metric, key).detach().clone() for key in metric.metric_state}, counts)
        for name, metric in metrics.items()
        if _is_small(metric) and any((counts := _counts(metric)).values())
    }


def encode_states(states: States) -> dict[str, Any]:
    def plain(state: torch.Tensor) -> list[Any]:
        return [str(state.dtype).removeprefix("torch."), state.tolist()]

    return {
        name: {"states": {key: plain(state) for key, state in held.items()}, "counts": counts}
        for name, (held, counts) in states.items()
    }


def restore_states(module: torch.nn.Module, stored: dict[str, Any]) -> None:
    """Unless a metric has become another since. A state may have grown from a scalar in the first update."""
    for name, metric in find_metrics(module).items():
        own: dict[str, Any] = metric.metric_state
        if name not in stored or own.keys() != stored[name]["states"].keys() or not _is_small(metric):
            continue
        held = stored[name]["states"].items()
        states = {key: torch.tensor(values, dtype=getattr(torch, kind)) for key, (kind, values) in held}
        if all(own[key].shape in ((), (1,), states[key].shape) for key in own):
            for key, state in states.items():
                setattr(metric, key, state.to(metric.device))
            vars(metric).update({key: stored[name]["counts"].get(key, now) for key, now in _counts(metric).items()})
            metric._computed = None  # the cached result has no public name
