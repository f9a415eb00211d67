"""Opens a loader over a stream or any other iterable, and fits a saved position to this run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_data.loaders.batch import BatchIterator, ReadOptions
from lightning_data.loaders.choosing_seeds import fixed_seeds
from lightning_data.loaders.fixed_seeds import FixedSeeds
from lightning_data.loaders.indexed.rank_order import RankOrder
from lightning_data.loaders.integers import integers_in
from lightning_data.loaders.position import Bookmark, PassEnd, Position, StreamPosition
from lightning_data.loaders.prepared import PreparedLoader, SavedShape, Shape, step_size, whole_numbers
from lightning_data.loaders.seeds import LoaderSeeds
from lightning_data.loaders.streams import reweighting, seeking
from lightning_data.loaders.streams.description import StreamDescription
from lightning_data.loaders.streams.iterator import StreamIterator
from lightning_data.loaders.streams.splitter import Splitter
from lightning_data.objects.parts import datasets_in, generators_in, length_of
from lightning_data.ranks.base import Ranks
from lightning_data.workers.config import StreamState, WorkerState
from lightning_data.workers.mix_passes import mixes_in


def stream_integers(stream: Any, splitters: Sequence[Splitter], spare: Sequence[int]) -> int:
    """Returns the digest of a stream's integers, which leaves out its ``spare`` sources. See `LoaderSeeds`."""
    return integers_in(datasets_in(stream, *(each.source for at, each in enumerate(splitters) if at not in spare)))


@dataclass(frozen=True, eq=False, kw_only=True)
class StreamLoader(StreamDescription):
    order: RankOrder | None = None  # set for an indexable loader whose epochs are windows on one iterator

    def open(self, position: Position, options: ReadOptions) -> BatchIterator:
        return StreamIterator(self, position, options.ranks)

    def compare_ranks(self, ranks: Ranks) -> None:
        self.check.later_items(ranks)

    @property
    def dealt(self) -> bool:
        return bool(self.splitters) and all(each.deals_items for each in self.splitters)

    @property
    def same_on_all_ranks(self) -> bool:
        return self.check.same_on_all_ranks

    # For checkpoints.

    @property
    def runs_on(self) -> bool:
        return self.continuous or self.keeps_own_state or self.keeps_stream_states

    def describe(self) -> dict[str, Any]:
        facts = {"kind": "stream", "loader_class": type(self.original).__name__, "length": length_of(self.loader)}
        if mixes := mixes_in(self.stream):
            facts["list_of_mixed_sources"] = "; ".join(_source_names(mix._source_sizes() or ()) for mix, _ in mixes)
        return facts if self.items_consumed(Position()) is None else {**facts, "stream_length": length_of(self.source)}

    def shape(self) -> Shape:
        size, workers = (getattr(self.loader, name, None) for name in ("batch_size", "num_workers"))
        return whole_numbers(number_of_ranks=self.context.replicas, batch_size=size, number_of_workers=workers)

    def items_consumed(self, position: Position) -> int | None:
        if len(self.splitters) != 1:
            return None
        splitter = self.splitters[0]
        if not (splitter.deals_items and splitter.place and splitter.place.feeds_loader and splitter.notes):
            return None
        if splitter.notes.splits_itself and self.workers > 1:
            return None
        items, batches = position.stream.skipped
        return items + (position.batches - batches) * self.batch_size * self.context.replicas

    def generators(self) -> dict[str, Any]:
        found = {**generators_in({"loader": self.seeds.generator}), **self.stream_generators()}
        for number, member in enumerate(self.members):
            found |= {f"member {number}{path}": each for path, each in member.generators().items()}
        return found

    def as_in_version_1(self) -> FixedSeeds:
        return fixed_seeds(self.original, self.order, self.context)

    def with_seeds(self, seeds: LoaderSeeds) -> PreparedLoader:
        if self.copy is not None:
            self.copy.passes.read_seeds(seeds)
        if seeds.spare != self.seeds.spare:
            return replace(self, seeds=seeds, integers=stream_integers(self.stream, self.splitters, seeds.spare))
        return replace(self, seeds=seeds)

    def adapted(self, position: Position, saved: SavedShape) -> Position:
        """Fits a position to other ranks or workers. The counts stay, and the state only if all ranks read the same."""
        then, now, end = step_size(saved.shape), step_size(self.shape()), position.previous
        dealt = saved.items is not None and self.items_consumed(position) is not None
        shared = dealt and not (saved.shape["number_of_workers"] or self.workers or self.keeps_own_state)
        previous = end and PassEnd(end.state if shared else None, end.finished)
        stream = StreamPosition(position.stream.generators if dealt else {}, None, position.stream.skipped)
        past = position.past
        if saved.shape != self.shape():
            fits = shared and all(run.passes == 1 and run.asked * then % now == 0 for run in past)
            past = tuple(run._replace(asked=run.asked * then // now) for run in past) if fits else ()
        carried = end is not None and not end.finished and (end.state or end.bookmark)
        if (position.past and not past) or (carried and not (previous and previous.state)):
            self.context.warn(
                "restart",
                f"The stream in {self.name} went on from epoch to epoch, and its place cannot be carried to other"
                " ranks, workers or batches. It starts again from its first item, so samples repeat. Resume as the"
                " checkpoint was saved, or move the stream on yourself.",
                everywhere=saved.shape == self.shape(),
            )
        stream = stream._replace(first_item=position.stream.first_item if dealt else None, turns=position.stream.turns)
        return position._replace(head=None, previous=previous, stream=stream, past=past)

    def rescaled(self, position: Position, saved: SavedShape) -> Position | None:
        if saved.items is None or self.items_consumed(position) is None:
            return None
        if any(not each.passes_ago and each.turns and each.batches == position.batches for each in position.weights):
            raise reweighting.refusal(self.context, "the ranks, workers or batch size have changed too")
        batches = saved.items // step_size(self.shape())
        return position._replace(batches=batches, stream=position.stream._replace(skipped=(saved.items, batches)))

    @property
    def rescaling_cure(self) -> str:
        return (
            "A stream resumes on other ranks, workers or batches only if `shard` deals out its items and it is the"
            " loader's dataset, or if a plain `DataLoader` reads nothing but `FileStream`, `pack` and `mix`. Resume as"
            " the checkpoint was saved."
            f" {self.context.caller.passing('resume_from_next_epoch=True')} would end the epoch here and read the"
            " stream from its first item, so an endless one would repeat all that it has given."
        )

    def catch_up(self, position: Position) -> None:
        seeking.catch_up(self, position)

    def from_stock_state(self, start: Position, state: bytes) -> Position:
        if not start.batches:
            return super().from_stock_state(start, state)
        return start._replace(
            stream=StreamPosition(bookmark=Bookmark(start.batches, StreamState((WorkerState(state),))))
        )


def _source_names(names: Iterable[Any]) -> str:
    """Names each source by its key if that is text, and otherwise by its place, which is the same in every process."""
    return str([str(name) if isinstance(name, str) else at for at, name in enumerate(names)])
