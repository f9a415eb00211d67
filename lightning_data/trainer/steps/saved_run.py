"""Reads from a checkpoint which steps `batches_at` can serve, and where in the data each of them begins."""

import math
import os
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from lightning_data.checkpoint import envelope
from lightning_data.checkpoint.format import RankRecord, ResumePhase, RunRecord
from lightning_data.checkpoint.step_log import Origin, PassPoint, StepLog

_SERVES = "It serves plain DataLoaders over indexable data, from a checkpoint of a `lightning_data.Trainer`"


def refusal(reason: str) -> ValueError:
    return ValueError(f"`batches_at` cannot give these batches: {reason}")


class Route(NamedTuple):
    """The way to an optimizer step: it is the one after ``windows`` more from a known point."""

    batch: int
    points: list[PassPoint]
    windows: int


def _load(checkpoint: Any) -> Mapping[str, Any]:
    if isinstance(checkpoint, Mapping):
        return checkpoint
    if not isinstance(checkpoint, str | os.PathLike) or os.path.isdir(checkpoint):
        raise refusal(f"it takes a checkpoint's file or its loaded dict, not {checkpoint!r}.")
    try:
        return torch.load(os.fspath(checkpoint), map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise refusal(
            "the checkpoint holds objects that `weights_only=True` does not load. If you trust the file, pass"
            ' `torch.load(path, map_location="cpu", weights_only=False)`.'
        ) from error


class SavedRun:
    """A checkpoint's record of a run, checked for what `batches_at` needs."""

    def __init__(self, checkpoint: Any) -> None:
        stored = (_load(checkpoint).get("loops") or {}).get(envelope.KEY)
        state: Any = {} if stored is None else envelope.unseal(stored, "")
        ranks: list[RankRecord] = list(filter(None, state.get("ranks", ())))
        if not ranks or not ranks[0]["loaders"]:
            raise refusal(f"the checkpoint holds no position in the training data. {_SERVES}.")
        if "steps" not in state:
            raise refusal(
                "an earlier release saved this checkpoint, and did not record how steps map to batches. Resume from it,"
                " and save one after the first step. That serves the rest of its epoch."
            )
        self.record: RunRecord = state
        self.steps, self.first = self.record["steps"], ranks[0]
        self.begun = ResumePhase(state["next"]).inside_epoch and not state["finished"]
        self.epoch: int = state["epoch"] + (1 if state["finished"] else 0)
        self.replicas = self.first["loaders"][0]["shape"]["number_of_ranks"] or 1
        self.by_replica = {rank["steps"]["replica"]: rank for rank in reversed(ranks)}
        self._log = StepLog.of(self.steps)
        if None in self.first["steps"]["loaders"]:
            raise refusal(f"the run read a stream, or a loader with its own way to iterate. {_SERVES}.")
        if self.steps["accumulation"] is None:
            raise refusal(
                "the run used manual optimization or `dataloader_iter`, so only its `training_step` knew which batches"
                " a step took. It serves runs with automatic optimization."
            )
        self.accumulation: int = self.steps["accumulation"]

    def here(self) -> Route:
        """Returns the way to the step with which the run resumes."""
        positions = [each["position"] for each in self.first["loaders"]]
        points: list[PassPoint] = [(at["cycle"], at["batches"], at["entries"]) for at in positions]
        return Route(self.record["batch"], points, 0) if self.begun else Route(0, [(0, 0, 0)] * len(points), 0)

    def _is_regular(self, origin: Origin) -> bool:
        """Returns whether each window since the origin has made one step, which one that ends in None does not."""
        windows = self.record["batch"] // self.accumulation - origin.batch // self.accumulation
        return origin.accumulation == self.accumulation and origin.step + windows == self.steps["step"]

    def _way_back(self) -> Origin | None:
        """Returns the earliest point that can be reached. A mix remembers only its latest pass."""
        origin = self._log.origin
        if origin is None or not self._is_regular(origin):
            return None
        cycled = (then[0] != now[0] for then, now in zip(origin.points, self.here().points, strict=True))
        mixes = ("mix" in each for each in self.first["loaders"])
        return None if any(a and b for a, b in zip(cycled, mixes, strict=True)) else origin

    @property
    def first_step(self) -> int:
        return self.steps["step"] if (origin := self._way_back()) is None else origin.step

    def skipped_until(self, step: int) -> int:
        """Counts the steps whose data the run had yet to skip before it trained this one."""
        ahead = ((at, steps) for at, steps in self.steps["planned_skips"] if self.steps["step"] <= at <= step)
        return sum(max(steps - self._log.skipped_at(at), 0) for at, steps in ahead)

    def route_to(self, step: int) -> Route | None:
        """Returns the way to a step, or None if that came before `first_step`."""
        now, origin = self.steps["step"], self._log.origin
        if step != now and origin is not None and not self._is_regular(origin):
            raise refusal(
                "the run's steps took unequal numbers of batches, as after a batch of None or a change of"
                f" `accumulate_grad_batches` inside an epoch. This checkpoint serves only step {now}."
            )
        if step >= now:
            return self.here()._replace(windows=step - now + self.skipped_until(step))
        if (origin := self._way_back()) is None or step < origin.step:
            return None
        return Route(origin.batch, list(origin.points), step - origin.step)

    def last_step(self, length: float) -> float:
        """Returns the last step of the epoch, which has so many batches."""
        if length == math.inf:
            return length
        now, size = self.steps["step"], self.accumulation
        last = now + math.ceil(length / size) - self.here().batch // size - 1
        for at, steps in sorted(self.steps["planned_skips"]):
            if now <= at <= last:
                last = max(last - max(steps - self._log.skipped_at(at), 0), at - 1)
        return last

    def out_of_range(self, step: int, last: float) -> ValueError:
        served = f"from {self.first_step} on" if last == math.inf else f"{self.first_step} to {last}"
        return refusal(
            f"step {step} is not among the steps that this checkpoint serves, which are"
            f" {served if last >= self.first_step else 'none'}. They are those of epoch {self.epoch}, since the run's"
            " last change of shape, weights or skip. Use a checkpoint that was saved shortly before your step."
        )
