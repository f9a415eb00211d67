"""Says how far a loader has been consumed. What has only been prefetched does not count."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning_data.loaders.seeds import EpochSeeds
from lightning_data.workers.config import ReaderStates, StreamState


class PastEpochs(NamedTuple):
    """Records consecutive epochs that were read alike, for a sampler or stream that depends on earlier reads."""

    first: int
    epochs: int
    passes: int  # in each epoch
    asked: int  # calls of `next` in the last pass of each, counting one that found the end


class Bookmark(NamedTuple):
    """Holds a stream's own state, and digests of the batches that followed it, by which a resume checks it."""

    batches: int
    state: StreamState
    digests: tuple[int, ...] = ()
    further: int = 0  # batches after those that are checked too, so that each source of a mix has turns in them
    further_digest: int = 0  # of all those
    complete: bool = True  # each source has had enough

    @property
    def checked_batches(self) -> int:
        return len(self.digests) + self.further


Turns = tuple[tuple[int, ...], ...]  # by worker, the turns that each mix has had in a pass; empty at its start


class EarlierWeights(NamedTuple):
    """Records the weights that a stream's mixes had until a resume changed them."""

    shares: tuple[tuple[int, ...], ...]  # for each mix
    turns: Turns | None  # at which they ended
    batches: int  # at which they ended
    passes_ago: int = 0


class PassEnd(NamedTuple):
    """Records how the pass before this one ended."""

    state: bytes | None = None  # of the loader, or of a stream that is read without workers
    finished: bool = False  # it ran to its end
    head: int | None = None
    bookmark: Bookmark | None = None
    changed_itself: bool = False  # the pass left the stream's attributes changed


class StreamPosition(NamedTuple):
    generators: Mapping[str, Any] = {}  # the states of the stream's generators at the start of the pass
    bookmark: Bookmark | None = None
    skipped: tuple[int, int] = (0, 0)  # items and batches of the pass that were consumed on other ranks or workers
    first_item: int | None = None  # a digest of the stream's first item, before it is split
    turns: Turns | None = ()  # None if the batches cannot be traced to the mixes


class Position(NamedTuple):
    """Says where a loader goes on. In a dealt order ``entries`` counts for all ranks, however many there are."""

    epoch: int = 0
    cycle: int = 0  # passes before this one in the epoch
    batches: int = 0  # of this rank, in this pass
    entries: int | None = 0  # of the global order; None if batches cannot be traced to it
    head: int | None = None  # a digest of how the pass began
    seeds: EpochSeeds = EpochSeeds(0)
    past: tuple[PastEpochs, ...] = ()
    previous: PassEnd | None = None
    stream: StreamPosition = StreamPosition()
    restored_by_user: bool = False  # the user's own code has restored this position from a checkpoint
    weights: tuple[EarlierWeights, ...] = ()  # oldest first
    readers: ReaderStates | None = None  # of a loader of files. Between passes, only those of its endless stages

    def after_pass(self, asked: int | None = None, end: PassEnd | None = None) -> "Position":
        """Returns the start of the next pass. ``asked`` is given if that pass depends on how far this one was read."""
        past = self.past
        if asked is not None:
            past = past[:-1] if past and past[-1].first == self.epoch else _joined(past)
            past = (*past, PastEpochs(self.epoch, 1, self.cycle + 1, asked))
        return Position(self.epoch, self.cycle + 1, seeds=self.seeds, past=past, previous=end, weights=self.weights)

    def in_epoch(self, epoch: int) -> "Position":
        """Returns the start of an epoch, given the start of a pass."""
        return Position(epoch, past=self.past, previous=self.previous, weights=self.weights, readers=self.readers)


def _joined(past: tuple[PastEpochs, ...]) -> tuple[PastEpochs, ...]:
    if len(past) > 1 and past[-2].first + past[-2].epochs == past[-1].first and past[-2][2:] == past[-1][2:]:
        return *past[:-2], past[-2]._replace(epochs=past[-2].epochs + past[-1].epochs)
    return past
