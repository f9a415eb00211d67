"""Calls ``set_epoch`` on users' objects, unless their own code does.

To see the user's calls, the method is overridden in the objects' classes for as long as the run lasts.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from lightning_data.objects.class_overrides import ClassOverrides, classes_with
from lightning_data.objects.parts import follows_epochs, is_dataset, is_dataset_type
from lightning_data.randomness.global_rng import SeededRng, rng_lock
from lightning_data.workers.config import EpochCall

_ours: ContextVar[bool] = ContextVar("a call of set_epoch that we make is under way", default=False)


@contextmanager
def _as_our_call() -> Iterator[None]:
    token = _ours.set(True)
    try:
        yield
    finally:
        _ours.reset(token)


def _can_be_noted(part: object) -> bool:
    return bool(type(part).__weakrefoffset__)


class EpochCalls:
    """Knows on which objects the user has called ``set_epoch``. A run has one, as its loaders may share parts.

    A dataset whose epoch the user has set is left to them. So is a sampler: until the next epoch starts, as on stock
    Lightning, or for good in a ``hand_written`` loop.
    """

    def __init__(self, hand_written: bool = False) -> None:
        self._hand_written = hand_written
        self._overrides = ClassOverrides("set_epoch", self._see_call)
        self._watched = WeakIdKeyDictionary()  # for each part, a weak reference to the `shard` around it, or None
        self._by_user = WeakIdKeyDictionary()
        self._left_alone = WeakIdKeyDictionary()  # datasets on which a call of the user's may have gone unseen
        self._in_loader_hook = False
        self.last_caller = WeakIdKeyDictionary()  # for each part, the `id` of the `EpochListeners` that called it last

    def watch(self, part: object, wrapper: Any = None) -> None:
        """Notes the user's calls from now on. A call on a part that is read through a ``wrapper`` counts for that."""
        if not _can_be_noted(part):
            return
        self._overrides.add(type(part))
        if wrapper is None:
            self._watched.setdefault(part, None)
            return
        self._watched[part] = weakref.ref(wrapper)
        if (call := self.of_user(part)) is not None and self.of_user(wrapper) is None:
            wrapper.set_epoch(*call[0], **call[1])

    def is_watched(self, part: object) -> bool:
        return _can_be_noted(part) and part in self._watched and self._overrides.covers(type(part))

    @contextmanager
    def watching_new_datasets(self) -> Iterator[None]:
        """Notes the calls on any dataset, for a loader hook, whose dataset we get only when it returns."""
        constructors = ClassOverrides("__init__", self._see_constructor)
        for kind in filter(is_dataset_type, classes_with("set_epoch")):
            self._overrides.add(kind)
            constructors.add(kind)
        outer, self._in_loader_hook = self._in_loader_hook, True
        try:
            yield
        finally:
            self._in_loader_hook = outer
            constructors.remove()

    def could_see_calls_on(self, part: object) -> bool:
        """Whether `watching_new_datasets` knew the part's class, where it can watch such a part at all."""
        watchable = _can_be_noted(part) and is_dataset(part) and follows_epochs(part)
        return not watchable or self._overrides.covers(type(part))

    def leave_alone(self, part: object) -> None:
        """Never sets this dataset's epoch from now on."""
        self._left_alone[part] = True

    def _see_call(self, part: object, set_epoch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if _ours.get() or not _can_be_noted(part):
            return set_epoch(*args, **kwargs)
        given, reference = [*args, *kwargs.values()], self._watched.get(part)
        if reference is not None and (wrapper := reference()) is not None and len(given) == 1:
            self.note(wrapper, given[0])
            with _as_our_call():
                return wrapper.set_epoch(given[0])
        if part in self._watched or (self._in_loader_hook and is_dataset(part)):
            self._by_user[part] = args, kwargs
        return set_epoch(*args, **kwargs)

    def _see_constructor(self, part: object, init: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        init(*args, **kwargs)
        self.forget([part])  # a constructor that sets a first epoch does not take over the later ones

    def of_user(self, part: object) -> EpochCall | None:
        """Returns the latest call that the user's code was seen to make on this part."""
        return self._by_user.get(part) if self._by_user and _can_be_noted(part) else None

    def is_left_alone(self, part: object) -> bool:
        return _can_be_noted(part) and part in self._left_alone

    def note(self, part: object, epoch: int) -> None:
        self._by_user[part] = (epoch,), {}

    def forget(self, parts: Iterable[Any]) -> None:
        for part in parts:
            if self.of_user(part) is not None:
                del self._by_user[part]

    def epoch_starts(self, samplers: Iterable[Any]) -> None:
        if not self._hand_written:
            self.forget(samplers)

    def call_set_epoch(self, parts: Iterable[Any], epoch: int) -> None:
        """Calls ``set_epoch`` on those of the parts that are not the user's to set."""
        with _as_our_call():
            for part in parts:
                if self.of_user(part) is None and not self.is_left_alone(part):
                    part.set_epoch(epoch)

    def close(self) -> None:
        """Gives the classes their own ``set_epoch`` back."""
        self._overrides.remove()

    def __reduce__(self) -> Any:
        return EpochCalls, ()


class EpochListeners:
    """The parts of one loader that have ``set_epoch``, and our latest call on them, which workers repeat."""

    def __init__(self, calls: EpochCalls) -> None:
        self._calls = calls
        self.parts: list[Any] = []
        self.seed = self.call_count = 0  # the seed under which our latest call ran, and the number of our calls
        self._latest_call: EpochCall | None = None
        self._wrapped: list[Any] = []
        self._alone = True  # no call on these parts has come from elsewhere since our first

    def watch(self, parts: Iterable[Any], wrapped: Sequence[tuple[Any, Any]] = ()) -> None:
        """Takes these as the loader's parts. ``wrapped`` has streams, each with the part through which it is read."""
        self.parts = list(filter(follows_epochs, parts))
        self._wrapped = [inner for inner, _ in wrapped]
        for part in self.parts:
            self._calls.watch(part)
        for inner, outer in wrapped:
            if follows_epochs(inner):
                self._calls.watch(inner, outer)

    def call_set_epoch(self, epoch: int, seed: int) -> None:
        """Calls ``set_epoch`` under ``seed``, so that it draws alike on every rank, in workers and after a resume."""
        if not self.parts:
            return
        self._alone = not self.call_count or self.made_every_call()
        for part in filter(_can_be_noted, self.parts):
            self._calls.last_caller[part] = id(self)
        self._latest_call, self.seed, self.call_count = ((epoch,), {}), seed, self.call_count + 1
        with rng_lock, SeededRng(seed):
            self._calls.call_set_epoch(self.parts, epoch)

    def made_every_call(self) -> bool:
        """Whether neither the user nor another loader calls ``set_epoch`` on the parts. Only ours can be repeated."""
        calls = self._calls
        return self._alone and all(
            _can_be_noted(part) and calls.of_user(part) is None and calls.last_caller.get(part) == id(self)
            for part in self.parts
        )

    def covers(self, parts: Iterable[Any]) -> bool:
        """Whether a call on any of these would be seen."""
        own = {id(part) for part in (*self.parts, *self._wrapped) if self._calls.is_watched(part)}
        return set(map(id, parts)) <= own

    def calls(self) -> list[EpochCall | None]:
        """Returns the latest call on each part: the user's, or else ours."""
        calls = self._calls
        return [
            calls.of_user(part) or (None if calls.is_left_alone(part) else self._latest_call) for part in self.parts
        ]
