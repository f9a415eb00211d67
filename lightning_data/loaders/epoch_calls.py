"""Calls ``set_epoch`` on users' objects, unless their own code does."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from lightning_data.objects.overrides import Override
from lightning_data.objects.parts import follows_epochs, is_dataset
from lightning_data.randomness.global_rng import SeededRng, rng_lock
from lightning_data.workers.config import EpochCall


class EpochCalls:
    """One for a run, since its loaders may have parts in common.

    A dataset whose epoch the user has set is left to them. So is a sampler: until the next epoch starts, as on stock
    Lightning, or for good in a ``hand_written`` loop.
    """

    def __init__(self, hand_written: bool = False) -> None:
        self._hand_written = hand_written
        self._by_user = WeakIdKeyDictionary()
        self.tellers = WeakIdKeyDictionary()  # for each part, the `id` of the listeners that told it last
        self._calling = False
        self._early: dict[int, Override] = {}

    def watch_early(self, datasets: Iterable[Any]) -> None:
        """Those that the user's code can reach before any loader is built on them."""
        for part in datasets:
            if id(part) not in self._early and follows_epochs(part) and (override := self.watch(part)):
                self._early[id(part)] = override

    def release_early(self) -> None:
        while self._early:
            self._early.popitem()[1].remove()

    def of_user(self, part: object) -> EpochCall | None:
        """The latest call that the user's code was seen to make."""
        return self._by_user.get(part) if self._by_user and type(part).__weakrefoffset__ else None

    def note(self, part: object, epoch: int) -> None:
        self._by_user[part] = (epoch,), {}

    def forget(self, parts: Iterable[Any]) -> None:
        for part in parts:
            if self.of_user(part) is not None:
                del self._by_user[part]

    def epoch_starts(self, samplers: Iterable[Any]) -> None:
        self.forget(() if self._hand_written else samplers)

    def call_set_epoch(self, parts: Iterable[Any], epoch: int) -> None:
        outer, self._calling = self._calling, True
        try:
            for part in parts:
                if self.of_user(part) is None:
                    part.set_epoch(epoch)
        finally:
            self._calling = outer

    def watch(self, part: object, wrapper: Any = None) -> Override | None:
        """A call on a part that is read through a ``wrapper`` counts as a call on that."""
        if not (type(part).__weakrefoffset__ and hasattr(part, "__dict__")):
            return None
        if isinstance(inherited := vars(part).get("set_epoch"), Override) and inherited.owner is not part:
            del vars(part)["set_epoch"]  # it is a shallow copy of a part that we watch
        if wrapper is not None and (call := self.of_user(part)) is not None:
            self._call(wrapper, wrapper.set_epoch, *call[0], **call[1])
        return Override(
            part, "set_epoch", partial(self._call, part) if wrapper is None else partial(self._via, wrapper)
        )

    def _call(self, part: object, set_epoch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._calling:
            self._by_user[part] = args, kwargs
        return set_epoch(*args, **kwargs)

    def _via(self, wrapper: Any, set_epoch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._calling or len(given := [*args, *kwargs.values()]) != 1:
            return set_epoch(*args, **kwargs)
        self._by_user[wrapper], self._calling = ((given[0],), {}), True
        try:
            return wrapper.set_epoch(given[0])
        finally:
            self._calling = False

    @contextmanager
    def watching_new_datasets(self) -> Iterator[None]:
        """For a loader hook, whose dataset we get only after the call. This slows the hook's Python code."""

        def see(frame: FrameType, event: str, _: Any) -> None:
            if event == "call" and frame.f_code.co_name == "set_epoch" and frame.f_code.co_argcount > 1:
                part, epoch = (frame.f_locals[name] for name in frame.f_code.co_varnames[:2])
                if is_dataset(part) and type(part).__weakrefoffset__ and not _is_being_made(part, frame):
                    self.note(part, epoch)

        if sys.getprofile() is not None:  # there is room for one profiler only
            yield
            return
        sys.setprofile(see)
        try:
            yield
        finally:
            sys.setprofile(None)

    def __reduce__(self) -> Any:
        return EpochCalls, ()


def _is_being_made(part: object, frame: FrameType) -> bool:
    """A constructor that sets a first epoch does not take over the later ones."""
    callers = (each for each, _ in traceback.walk_stack(frame) if each.f_code.co_name == "__init__")
    return any(each.f_code.co_argcount and each.f_locals.get(each.f_code.co_varnames[0]) is part for each in callers)


class EpochListeners:
    """The parts of one loader that have ``set_epoch``, watched for as long as they are in it."""

    def __init__(self, calls: EpochCalls) -> None:
        self._calls = calls
        self.parts: list[Any] = []
        self._overrides: list[Override | None] = []
        self._told: EpochCall | None = None
        self.seed = self.times_told = 0
        self._alone = True  # no call on these parts has come from elsewhere since our first

    def watch(self, parts: Iterable[Any], wrapped: Sequence[tuple[Any, Any]] = ()) -> None:
        """``wrapped`` has streams, each with the part through which it is read."""
        self.release()
        self.parts = [part for part in parts if hasattr(part, "set_epoch") and follows_epochs(part)]
        self._overrides = [self._calls.watch(part) for part in self.parts]
        self._overrides += [self._calls.watch(inner, outer) for inner, outer in wrapped if follows_epochs(inner)]

    def call_set_epoch(self, epoch: int, seed: int) -> None:
        """What they draw is the same on every rank, in every worker and after a resume."""
        if self.parts:
            self._alone = not self.times_told or self.made_every_call()
            self._calls.tellers.update((part, id(self)) for part in self.parts if type(part).__weakrefoffset__)
            self._told, self.seed, self.times_told = ((epoch,), {}), seed, self.times_told + 1
            with rng_lock, SeededRng(seed):
                self._calls.call_set_epoch(self.parts, epoch)

    def made_every_call(self) -> bool:
        """Whether neither the user nor another loader calls ``set_epoch`` on the parts. Only ours can be repeated."""
        calls = self._calls
        return self._alone and all(
            type(part).__weakrefoffset__ and calls.of_user(part) is None and calls.tellers.get(part) == id(self)
            for part in self.parts
        )

    def covers(self, parts: Iterable[Any]) -> bool:
        """Whether a call on any of these would be seen."""
        return set(map(id, parts)) <= {id(override.owner) for override in filter(None, self._overrides)}

    def calls(self) -> list[EpochCall | None]:
        return [self._calls.of_user(part) or self._told for part in self.parts]

    def release(self) -> None:
        for override in filter(None, self._overrides):
            override.remove()
        self._overrides = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_overrides": []}
