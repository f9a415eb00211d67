"""Remembers how far training has come in a `MixSampler`, so that each pass begins where the one before it was left.

It outlives the sampler: a reload, a checkpoint and a second ``fit`` hand it to the next one.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from lightning_data.order.mixed import Mix

PassId = tuple[int, int]  # the loop's epoch, and the passes before this one in it

WHOLE = range(1)  # the `starts` of a pass that counts in full once it has begun

_KEPT = 1024  # passes to which a run can return, as it does after the Tuner's trials
_KEPT_OPEN = 8  # epochs for which a pass may still be read


def is_format_2(record: dict[str, Any] | None) -> bool:
    """Returns whether a stored mix is that of a run which began under checkpoint format 2."""
    return record is not None and record.get("format_2", True)


@dataclass
class _Pass:
    id: PassId
    mix: Mix  # `since` is the sampler's epoch, which is the loop's unless the user sets another
    taken: int  # of its samples, or of its `groups`
    starts: Sequence[int] = WHOLE  # for each entry of the loader's order, the samples before it
    groups: int = 0  # its number of batches, if those are grouped by length and so take the samples out of order

    @property
    def place(self) -> tuple[int, int]:
        return self.mix.since, self.id[1]

    def taken_by(self, entries: int | None) -> int:
        if self.groups:
            return self.groups if entries is None else min(entries, self.groups)
        return int(self.starts[entries]) if entries is not None and entries < len(self.starts) else self.mix.length

    def following(self) -> Mix:
        """Returns the next pass, which begins with what this one has left."""
        if not self.groups:
            return self.mix.after(self.taken)
        if (batches := self.mix.batches + self.taken) < self.groups:
            return replace(self.mix, batches=batches)
        return replace(self.mix.skipping(1), batches=batches - self.groups)


class MixProgress:
    """The latest passes of one training loader's mix."""

    def __init__(self) -> None:
        self._passes: deque[_Pass] = deque(maxlen=_KEPT)
        self.seed: int | None = None  # of an earlier `fit`, whose shuffles go on
        self._latest_seed: int | None = None
        # A run that began under checkpoint format 2 counts each epoch in full, and reshuffles for each cycle.
        self.format_2 = False

    def seed_and_cycle(self, seed: int, cycle: int) -> tuple[int, int]:
        """Returns what the sources' shuffles depend on in a pass. An extra pass has a negative ``cycle``."""
        return seed if self.seed is None else self.seed, cycle if self.format_2 else min(cycle, 0)

    def mix_at(self, settings: Mix, epoch: int, cycle: int, entry: int = 0) -> Mix:
        """Returns the mix of a pass, with ``settings`` from an entry on. Passes that were never begun count in full."""
        epoch, cycle = int(epoch), self._counted(cycle)
        earlier = next((each for each in reversed(self._passes) if each.place <= (epoch, cycle)), None)
        if earlier is None:
            return replace(settings.skipping(epoch + cycle), since=epoch)
        mix, (since, its_cycle) = earlier.mix, earlier.place
        if earlier.place < (epoch, cycle):
            between = cycle - its_cycle - 1 if since == epoch else epoch - since - 1 + cycle
            following = mix.after(mix.length) if self.format_2 else earlier.following()
            mix = replace(following.skipping(between), since=epoch)
        if self.format_2 and mix.length != settings.length:
            return mix.restarted(settings, entry)
        return mix.changed_to(settings, entry)

    def _counted(self, cycle: int) -> int:
        return 0 if self.format_2 else max(cycle, 0)

    def begin(self, id: PassId, settings: Mix, epoch: int, entry: int, seed: int) -> None:
        """Notes that a pass is opened at an entry. It counts in full until `reach` is called."""
        if entry and self._passes and self._passes[-1].mix.settings != settings:
            self.format_2 = False  # which had no way to go on from here
        mix, self._latest_seed = self.mix_at(settings, epoch, id[1], entry), self.seed_and_cycle(seed, 0)[0]
        new = _Pass((int(id[0]), self._counted(id[1])), mix, mix.length)
        while self._passes and (self._passes[-1].id >= new.id or self._passes[-1].place >= new.place):
            self._passes.pop()
        for each in () if id[1] else self._passes:
            if each.id[0] < id[0] - _KEPT_OPEN:
                each.starts = WHOLE
        self._passes.append(new)

    @property
    def changed_inside_pass(self) -> bool:
        """Whether the pass that was begun last has changed its weights, so that its first samples are unknown."""
        return bool(self._passes and self._passes[-1].mix.start)

    def count_by(self, starts: Sequence[int]) -> None:
        """Says how many samples come before each entry of the pass that was begun last."""
        self._passes[-1].starts = starts

    def count_groups(self, groups: int) -> None:
        """Says that the pass that was begun last has so many batches, which are grouped by length."""
        self._passes[-1].groups = groups

    def reach(self, id: PassId, entries: int | None) -> None:
        """Notes that training has taken so many entries of a pass, which makes that the latest."""
        if (own := self._latest_until(id)) is not None and own.id == id:
            own.taken = own.taken_by(entries)
            while self._passes[-1] is not own:
                self._passes.pop()

    def forget_after(self, epoch: int) -> None:
        while self._passes and self._passes[-1].id[0] > epoch:
            self._passes.pop()

    def _latest_until(self, id: PassId) -> _Pass | None:
        return next((each for each in reversed(self._passes) if each.id <= id), None)

    def expecting(self, id: PassId, entries: int | None) -> "MixProgress":
        """Returns the progress as it will be if the pass is left after so many entries."""
        expected = MixProgress()
        expected.load(self.record(id, entries))
        return expected

    def for_next_fit(self, epoch: int) -> "MixProgress":
        """Returns the progress for a ``fit`` that begins with this epoch, and has other seeds."""
        following = MixProgress()
        following.seed = self.seed if self._latest_seed is None else self._latest_seed
        if self._passes:
            last = self._passes[-1]
            following._passes.append(replace(last, id=(epoch - 1, 0), mix=replace(last.mix, since=epoch - 1)))
        return following

    def record(self, id: PassId, entries: int | None) -> dict[str, Any]:
        """Returns, as plain data, the progress as it was at a position."""
        record: dict[str, Any] = {"format_2": self.format_2, "seed": self.seed}
        if (last := self._latest_until(id)) is not None:
            values = {each.name: getattr(last.mix, each.name) for each in fields(Mix)}
            record |= {name: list(each) if isinstance(each, tuple) else each for name, each in values.items()}
            taken = last.taken_by(entries) if last.id == id else last.taken
            record |= {"pass": list(last.id), "taken": taken, "groups": last.groups}
        return record

    def load(self, record: dict[str, Any] | None) -> None:
        """Takes over what `record` has returned. Format 2 has only the fields of a `Mix`, up to ``given``."""
        self._passes.clear()
        self.format_2 = is_format_2(record)
        self.seed = self._latest_seed = None if record is None else record.get("seed")
        if record is not None and "sizes" in record:
            stored = {each.name: record[each.name] for each in fields(Mix) if each.name in record}
            values: Any = {name: tuple(each) if isinstance(each, list) else each for name, each in stored.items()}
            epoch, cycle = record.get("pass", (-1, 0))
            taken, groups = record.get("taken", record["length"]), record.get("groups", 0)
            self._passes.append(_Pass((epoch, cycle), Mix(**values), taken, groups=groups))
