"""Deals the files of each pass to the readers. A reader is one worker of one rank, or a rank without workers.

A file is named here by its place in the order of its pass. Stored positions depend on how files are dealt.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_data.pretraining.files.progress import FileProgress, from_steps, to_steps

_UNREAD = FileProgress()


class Share(NamedTuple):
    """One reader's part of one pass."""

    places: Sequence[int] = ()
    stripe: int = 0  # it takes every item whose number leaves this remainder
    stripes: int = 1  # when it is divided by this
    progress: Mapping[int, FileProgress] = {}  # by place, of the files that other readers had begun

    def progress_at(self, place: int) -> FileProgress:
        return self.progress.get(place, _UNREAD)


def deal(
    places: Sequence[int], progress: Mapping[int, FileProgress], pass_number: int, reader: int, readers: int
) -> Share:
    """Returns a reader's share of these files. With fewer files than readers, neighbouring readers share one."""
    turn, count = (reader + pass_number) % readers, len(places)  # so that no reader gets the smaller share each time
    if not 0 < count < readers:
        own, stripe, stripes = places[turn::readers], 0, 1
    else:
        at = turn * count // readers
        first, after = (-(-each * readers // count) for each in (at, at + 1))
        own, stripe, stripes = [places[at]], turn - first, after - first
    begun = [place for place in own if place in progress] if progress else []
    return Share(own, stripe, stripes, {place: progress[place].of_stripe(stripe, stripes) for place in begun})


@dataclass(frozen=True)
class Plan:
    """All that one reader is to read."""

    seed: int  # the same for all readers
    reader: int
    readers: int
    first_whole_pass: int = 0  # no reader had begun this pass when the plan was made
    inherited: Mapping[int, Share] = field(default_factory=dict)  # by pass, its shares of the earlier ones

    @property
    def first_pass(self) -> int:
        return min(self.inherited, default=self.first_whole_pass)

    def share(self, pass_number: int, files: int) -> Share:
        if pass_number < self.first_whole_pass:
            return self.inherited.get(pass_number, Share())
        return deal(range(files), {}, pass_number, self.reader, self.readers)

    def encode(self) -> bytes:
        shares = [
            [number, to_steps(places), stripe, stripes, [[place, each.encode()] for place, each in progress.items()]]
            for number, (places, stripe, stripes, progress) in self.inherited.items()
        ]
        return json.dumps([self.seed, self.reader, self.readers, self.first_whole_pass, shares]).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Plan":
        seed, reader, readers, first_whole_pass, shares = json.loads(data)
        inherited = {
            number: Share(from_steps(steps), stripe, stripes, {at: FileProgress.decode(each) for at, each in progress})
            for number, steps, stripe, stripes, progress in shares
        }
        return cls(seed, reader, readers, first_whole_pass, inherited)
