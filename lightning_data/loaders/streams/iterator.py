"""Iterates one pass over a stream."""

from collections.abc import Sequence

from torch.utils.data import DataLoader

from lightning_data.loaders.batch import Batch, BatchIterator
from lightning_data.loaders.integers import stream_contents
from lightning_data.loaders.position import PassEnd, Position
from lightning_data.loaders.streams import reweighting, seeking
from lightning_data.loaders.streams.description import StreamDescription
from lightning_data.loaders.streams.reader import StreamReader, has_begun
from lightning_data.randomness import generators
from lightning_data.ranks.base import Ranks
from lightning_data.workers.mix_passes import mixes_in
from lightning_data.workers.stream_states import SavedState

_COUNTED = 32  # batches that are read only to count what is left of a stream


class StreamIterator(BatchIterator):
    """Yields a stream's batches from a position. It calls the loader's ``iter`` only when the first is asked for."""

    reads_ahead = True

    def __init__(self, loader: StreamDescription, position: Position, ranks: Ranks) -> None:
        self._loader, self._start, self._ranks = loader, position, ranks
        self._reader: StreamReader | None = None
        self._next_start: Position | None = None
        self._contents: int | None = None
        # Whether the next pass may go on with an iterator that the stream holds.
        self._may_go_on = position.previous is None or bool(position.past)

    def __next__(self) -> Batch:
        batch = self._first() if self._reader is None else self._reader.read()
        if batch is None:
            raise StopIteration
        return batch

    def _first(self) -> Batch | None:
        if self._start.weights:
            self._start = self._start._replace(weights=self._agreed_weights())
        loader, position = self._loader, self._start
        if loader.context.stage == "train":
            if not has_begun(position):
                states = generators.encode_all(loader.stream_generators())
                position = position._replace(stream=position.stream._replace(generators=states))
            if loader.state_holder is None and not (loader.continuous or isinstance(loader.outer, Sequence)):
                self._contents = stream_contents(loader.parts())
        before = loader.held_iterators()
        self._reader, batch = seeking.reach(loader, position, self._ranks)
        replaced = before and not before.keys() & loader.held_iterators().keys()
        if replaced and sum(run.epochs for run in position.past) < 2:
            self._may_go_on, self._start = False, self._start._replace(past=())
            self._reader.position = self._reader.position._replace(past=())
            return batch and batch._replace(position=self._reader.position)
        return batch

    def _agreed_weights(self) -> reweighting.Weights:
        loader, weights = self._loader, self._start.weights
        weights = reweighting.agreed(weights, [dealt for _, dealt in mixes_in(loader.stream)], self._ranks)
        untraced = any(each.turns is None for each in weights) or (self._start.past and not loader.follows_mixes)
        if untraced:
            raise reweighting.refusal(loader.context, f"`{type(loader.original).__name__}` reads it in its own way")
        return weights

    def drop_rest(self, read_on: bool) -> None:
        loader, reader, stats = self._loader, self._reader, self._loader.context.stats
        if reader is None or reader.finished or reader.at_length() or self._start.cycle:
            return
        length, stateful = loader.length(), loader.state_holder is not None
        # Left before its end, a loader with a state may give the rest in place of its next pass.
        must_finish = stateful and length is not None and not loader.continuous
        harmless = not (stateful or loader.continuous) and isinstance(loader.loader, DataLoader | Sequence)
        left = (length or 0) + 1 + loader.workers if must_finish else 0
        if harmless:
            left = _COUNTED
        while read_on and left and (batch := reader.read()):
            stats.dropped, left = stats.dropped + batch.samples, left - 1
        if not (reader.finished or reader.at_length()):
            stats.dropped_exact = False
            if length is not None and reader.samples:
                each = reader.samples // max(reader.asked, 1)
                stats.dropped += max(length - reader.position.batches - 1, 0) * each

    def close(self) -> Position:
        if self._next_start is None:
            reader, start = self._reader, self._start
            if reader is None:
                self._next_start = start.after_pass(end=start.previous)
            else:
                goes_on = self._loader.continuous or (self._may_go_on and self._loader.held_iterators())
                asked = reader.position.batches + (1 if reader.finished else 0)
                following = start.after_pass(asked if goes_on else None, self._end(reader))
                self._next_start = reweighting.one_pass_later(following)
                stats = self._loader.context.stats
                stats.dropped += reader.dropped
                if reader.finished and stats.sources:  # one source has ended, and the others have unread items
                    stats.dropped_exact = False
                reader.close()
                if reader.after_pass is not None:
                    reader.after_pass()
            self._loader.seeds.after_streams(start.seeds)
        return self._next_start

    def _end(self, reader: StreamReader) -> PassEnd:
        loader, position = self._loader, reader.position
        bookmark = seeking.last_bookmark(loader, reader) if loader.keeps_stream_states else None
        holder = loader.state_holder if loader.keeps_own_state or reader.digest is not None else None
        return PassEnd(
            state=None if holder is None else SavedState(holder.state_dict()).dumps(),
            finished=reader.finished,
            head=position.head,
            bookmark=bookmark if loader.outlives_passes else None,
            changed_itself=self._contents is not None and self._contents != stream_contents(loader.parts()),
        )
