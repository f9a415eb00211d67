"""Keeps an evaluation step that communicates from waiting for ever on a rank that has no such step.

Before a step's collective begins, the ranks meet on our own channel. A rank without a batch waits there, and replays
another's only if it is called for. Ranks that cannot pair up all raise.
"""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from lightning_data.loaders.context import Context
from lightning_data.objects.pickling import CopyingPickler
from lightning_data.options import TRAINER
from lightning_data.ranks.base import Ranks

_VALUES = 6  # that `agree` can carry; all meetings have one length, since any two may come together


class UnevenEvaluationError(RuntimeError):
    """The ranks' evaluation steps communicate in ways that do not pair up."""


class _Doing(IntEnum):
    COLLECTIVE = 0  # about to begin one that all ranks take part in
    PARTIAL = 1  # the same for a subgroup or a send, which we cannot check
    IDLE = 2
    DONE = 3  # with an uneven step
    BETWEEN = 4  # steps


class _Meeting(NamedTuple):
    doing: set[_Doing]
    alike: bool  # the collectives are of one kind and size
    donor: int  # a rank with the largest batch
    values: list[int]


class _ReplayPickler(CopyingPickler):
    """Sends a tensor that is on a GPU to the reader's current one. torch's pickle would name the sender's."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor) and obj.is_cuda:
            return _to_own_gpu, (obj.detach().cpu(), obj.requires_grad)
        return super().reducer_override(obj)


def _to_own_gpu(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return tensor.cuda().requires_grad_(requires_grad)


class StepGuard:
    def __init__(self, ranks: Ranks, context: Context, checks_even_steps: bool = True) -> None:
        self._ranks, self._context, self._checks_even_steps = ranks, context, checks_even_steps
        self.seen = False  # a step has communicated on this rank
        self.uneven = False  # in a step whose batches may differ, where every collective is checked
        self._checking = False  # in other steps only the first is
        self._batch: tuple[int, list[Any]] = 0, []

    def _meet(self, doing: _Doing, digest: int = 0, values: Sequence[int] = ()) -> _Meeting:
        flags = [doing == each for each in _Doing]
        claim = self._batch[0] * self._ranks.size + self._ranks.rank
        padding = [0] * (_VALUES - len(values))
        *rest, most, least, claim = self._ranks.all_reduce_max([*flags, *values, *padding, digest, -digest, claim])
        present = {each for each in _Doing if rest[each]}
        return _Meeting(present, most == -least, claim % self._ranks.size, rest[len(flags) :][: len(values)])

    def agree(self, values: Sequence[int]) -> list[int]:
        """Returns the maximum of each value over the ranks. A collective, between steps."""
        meeting = self._meet(_Doing.BETWEEN, values=values)
        if meeting.doing != {_Doing.BETWEEN}:
            raise self._error("communicate in different steps")
        return meeting.values

    @contextmanager
    def step(self, samples: int, data: list[Any], uneven: bool) -> Iterator[None]:
        """Watches a step that runs in the block. The block ends in a collective if the step is ``uneven``."""
        self._batch, self.uneven, self._checking = (samples, data), uneven, uneven or self._checks_even_steps
        try:
            yield
            while self.uneven and self._checking and self._settle(_Doing.DONE):
                pass
        finally:
            self._batch, self.uneven, self._checking = (0, []), False, False

    def wait_idle(self) -> tuple[list[Any], bool] | None:
        """Waits out an uneven step. If that communicates, returns a batch to replay, and whether to check it."""
        meeting = self._meet(_Doing.IDLE)
        if meeting.doing.isdisjoint((_Doing.COLLECTIVE, _Doing.PARTIAL)):
            return None
        return self._share_batch(meeting), _Doing.PARTIAL not in meeting.doing

    def stop_checking(self) -> None:
        self._checking = False

    def before_collective(self, digest: int | None) -> None:
        self.seen |= bool(self._batch[1])
        if self._checking and self.uneven:
            while self._settle(_Doing.PARTIAL if digest is None else _Doing.COLLECTIVE, digest or 0):
                pass
        elif self._checking and digest is not None:
            self._checking = False
            self._check(self._meet(_Doing.COLLECTIVE, digest))

    def _settle(self, doing: _Doing, digest: int = 0) -> bool:
        """Meets the ranks in an uneven step. Returns whether to meet again, as idle ones have yet to get here."""
        meeting = self._meet(doing, digest)
        if meeting.doing <= {_Doing.IDLE, _Doing.DONE}:
            return False
        if _Doing.IDLE in meeting.doing:
            self._share_batch(meeting)
        if _Doing.PARTIAL in meeting.doing:
            self._checking = False
        elif _Doing.IDLE not in meeting.doing:
            self._check(meeting)
        return self._checking and _Doing.IDLE in meeting.doing

    def _share_batch(self, meeting: _Meeting) -> list[Any]:
        return self.share(self._batch[1], meeting.donor)

    def share(self, data: list[Any], donor: int) -> list[Any]:
        """Returns the batch of the rank ``donor``. A collective."""
        own = _ReplayPickler.dumps(data) if donor == self._ranks.rank else b""
        return pickle.loads(self._ranks.broadcast(own, donor))

    def _check(self, meeting: _Meeting) -> None:
        if meeting.doing != {_Doing.COLLECTIVE}:
            raise self._error("communicate in different steps")
        if not meeting.alike:
            raise self._error("begin collectives of different kinds or sizes")

    def _error(self, finding: str) -> UnevenEvaluationError:
        self._checking = False
        return UnevenEvaluationError(
            f"While evaluating {self._context.name}, the ranks {finding}, which would hang. Each sample is evaluated"
            " once, so ranks can have different batch sizes and numbers of steps. If this code needs equal ones,"
            f" {cure_for_uneven(self._context)}."
        )


def cure_for_uneven(context: Context) -> str:
    if context.stage == "predict" and context.caller is TRAINER:  # which never pads, as on stock Lightning
        return "use `self.all_gather`, or pass `Trainer(data=DataOptions(gather_predictions=True))` and gather nothing"
    return f"pass {context.caller.passing('exact_evaluation=False')}"
