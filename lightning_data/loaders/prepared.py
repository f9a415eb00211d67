"""The description of one of the user's loaders, ready for this rank.

An epoch begins with `set_epoch`, then the user's ``on_train_epoch_start``, then `seed_epoch`. The position that this
gives can be opened, any number of times. The defaults here suit any iterable; `indexed` and `streams` know more.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

from lightning_data.loaders.batch import BatchIterator, ReadOptions
from lightning_data.loaders.context import Context
from lightning_data.loaders.epoch_calls import EpochListeners
from lightning_data.loaders.fixed_seeds import FixedSeeds
from lightning_data.loaders.position import PassEnd, Position
from lightning_data.loaders.rank_copy import RankCopy, overrides_get_iterator
from lightning_data.loaders.seeds import LoaderSeeds
from lightning_data.objects.notes import add_note
from lightning_data.objects.parts import has_state, is_torch_loader, length_of
from lightning_data.order.layout import Layout
from lightning_data.ranks.base import Ranks
from lightning_data.report.long_waits import Awaited
from lightning_data.workers.lifetime import stop_workers
from lightning_data.workers.stream_states import SavedState

Shape = dict[str, int | None]  # the number of ranks, the batch size and, for a stream, the number of workers


def whole_numbers(**facts: object) -> Shape:
    return {name: int(value) if isinstance(value, Integral) else None for name, value in facts.items()}


def step_size(shape: Shape) -> int:
    """Returns the samples that all ranks take in one step."""
    return (shape["number_of_ranks"] or 1) * (shape["batch_size"] or 1)


class SavedShape(NamedTuple):
    """How a loader was split when a position was saved."""

    shape: Shape
    is_global: bool  # the position counts in an order that is common to all ranks
    items: int | None  # that all ranks had consumed, of a stream that `shard` deals out
    own: bool  # the position holds for this rank, and is not just another's


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedLoader(ABC):
    original: Any
    context: Context
    seeds: LoaderSeeds
    listeners: EpochListeners
    copy: RankCopy | None = None
    outer: Any = None  # what is iterated: `loader`, or the strategy's wrapper around it
    cycle_to: float | None = None  # steps for which it is cycled, if the user asked
    members: Sequence["PreparedLoader"] = ()  # of a combined loader that iterates them itself
    integers: int = 0  # a digest of the integer attributes of its sampler or stream, as built
    dataset_integers: int | None = None  # the same for an indexable dataset
    comparable: bool = True  # all ranks have this kind of loader here

    # Running it.

    @abstractmethod
    def set_epoch(self, epoch: int, datasets: bool = True) -> None:
        """Tells its samplers the epoch, and its datasets too unless ``datasets`` is False. A collective."""

    @abstractmethod
    def seed_epoch(self, position: Position) -> Position:
        """Returns the position with the epoch's seeds, and moves the loader's generators on. A collective."""

    @abstractmethod
    def open(self, position: Position, options: ReadOptions) -> BatchIterator:
        """Returns the batches from a position to the end of its pass. A collective among ``options.ranks``."""

    def compare_ranks(self, ranks: Ranks) -> None:  # noqa: B027
        """Checks, now and then during a pass, that the ranks still split the same data. A collective."""

    def stop_workers(self) -> None:
        if self.copy is not None:
            self.copy.stop_workers()
        for loader in (self.loader, self.outer):
            # Where a loader keeps persistent workers. Lightning resets it in the same way.
            if getattr(loader, "_iterator", None) is not None:
                stop_workers(loader._iterator)
                loader._iterator = None

    def release(self) -> None:
        """Ends its workers, for good."""
        for member in self.members:
            member.release()
        self.stop_workers()
        if self.copy is not None:
            self.copy.release()

    # Its parts.

    @property
    def name(self) -> str:
        return self.context.name

    @property
    def loader(self) -> Any:
        """This rank's copy, if it has one."""
        return self.original if self.copy is None else self.copy.loader

    @property
    def dataset(self) -> Any:
        return getattr(self.loader, "dataset", None)

    @property
    def source(self) -> Any:
        """What changes as it is read, if anything does: the sampler, or the stream."""
        return self.original.dataset if is_torch_loader(self.original) else self.original

    @property
    def shown(self) -> Any:
        """What the Trainer's properties give: the user's own loader, where the copy would look no different."""
        alike = self.copy is not None and self.outer is self.loader and self.copy.looks_alike
        return self.original if alike else self.outer

    def leaves(self) -> Iterator["PreparedLoader"]:
        """Yields its members, or itself if it has none."""
        return iter(self.members or [self])

    def waiting_for(self) -> Awaited:
        return Awaited() if self.copy is None else self.copy.waiting_for()

    # What is known of its steps before they are read.

    def length(self) -> int | None:
        own = length_of(self.outer)
        return length_of(self.loader) if own is None and self.outer is not self.loader else own

    def indexed_length(self) -> int | None:
        """Returns the length of its dataset, if samples are taken from that by index."""
        return None

    @property
    def predictable(self) -> bool:
        """Whether each step of an order comes out as one batch, so that the end is known without reading ahead."""
        return False

    @property
    def dealt(self) -> bool:
        """Whether we deal the samples of one order out to the ranks."""
        return False

    @property
    def same_on_all_ranks(self) -> bool:
        """Whether each rank has been seen to read all of it."""
        return False

    @property
    def pads_avoidably(self) -> bool:
        """Whether the user could do without whatever pads it."""
        return True

    def has_opening(self) -> bool:
        """Whether an exact evaluation takes one step more than `length`. See `opening_size`."""
        return False

    def step_layout(self) -> tuple[int | None, Layout] | None:
        """Returns its order's length and layout, if each rank can tell from those what all have in each step."""
        return None

    # For checkpoints.

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Returns the facts about its data that must not change inside an epoch."""

    @abstractmethod
    def shape(self) -> Shape:
        """Returns the facts that may change inside an epoch if `rescaled` can carry the position over."""

    @abstractmethod
    def generators(self) -> dict[str, Any]:
        """Returns, by path, the user's generators whose states a checkpoint holds."""

    @abstractmethod
    def as_in_version_1(self) -> FixedSeeds:
        """Returns the seeds that it would have got in a run that began under checkpoint format 1."""

    @abstractmethod
    def adapted(self, position: Position, saved: SavedShape) -> Position:
        """Returns what still holds here of a position that another rank saved, or that was saved on another shape."""

    @abstractmethod
    def rescaled(self, position: Position, saved: SavedShape) -> Position | None:
        """Returns a position inside an epoch in steps of the present shape, or None if that cannot be known."""

    @abstractmethod
    def catch_up(self, position: Position) -> None:
        """Brings the user's objects to where the passes before this one left them, on a resume. A collective."""

    @property
    def is_global(self) -> bool:
        """Whether its positions count in an order that is common to all ranks."""
        return False

    @property
    def runs_on(self) -> bool:
        """Whether it is a stream whose next pass may begin where this one is left."""
        return False

    @property
    def is_endless(self) -> bool:
        """Whether it is known never to end, so that no batch is read before it is asked for."""
        return False

    @property
    def length_may_vary(self) -> bool:
        """Whether it has a sampler that decides its own length in each epoch."""
        return False

    @property
    def rescaling_cure(self) -> str:
        return self.context.resume_cure

    @property
    def may_change(self) -> tuple[str, ...]:
        """The facts of `describe` that may change inside an epoch, if the position is one in its order."""
        return ()

    def items_consumed(self, position: Position) -> int | None:
        """Returns the items that all ranks have consumed, if we deal out a stream's items."""
        return None

    def steps_left(self, position: Position) -> int | None:
        """Returns the steps from a position to the epoch's end, if it follows an order."""
        return None

    def dataset_generators(self) -> dict[str, Any]:
        """Returns, by path, the generators of an indexable dataset that are seeded for each batch."""
        return {}

    def stream_generators(self) -> dict[str, Any]:
        """Returns, by path, the generators of a stream that run on from pass to pass."""
        return {}

    def readers_record(self, position: Position) -> dict[str, Any] | None:
        """Returns `Position.readers` as plain data, if it has any."""
        return None

    def with_stored_readers(self, position: Position, records: Sequence[Mapping[str, Any]], reloaded: bool) -> Position:
        """Returns the position with this rank's part of what `readers_record` gave on the saved run's ranks.

        If the loader has been ``reloaded`` since, it may have other data.
        """
        return position

    def start_after_reload(self, record: Mapping[str, Any]) -> Position:
        """Returns where it starts, given the `readers_record` of the loader that it replaces. A collective."""
        return Position()

    def mix_shares(self) -> list[tuple[int, ...]]:
        """Returns the shares of each `mix` in a stream."""
        return []

    @property
    def keeps_own_state(self) -> bool:
        """Whether the loader has a ``state_dict``, other than one like torchdata's whose position we can seek."""
        sought = self.copy is not None and is_torch_loader(self.loader) and overrides_get_iterator(self.loader)
        return not sought and has_state(self.loader)

    @property
    def keeps_stream_states(self) -> bool:
        """Whether the dataset has a state where the loader has none, which our iterator takes with each batch."""
        return False

    def load_state(self, holder: Any, end: PassEnd) -> None:
        assert end.state is not None
        try:
            holder.load_state_dict(SavedState.loads(end.state).state)
        except Exception as error:
            cure = self.context.resume_cure
            add_note(error, f"While giving {self.name} the state that it had in the checkpoint. {cure}")
            raise

    def from_stock_state(self, start: Position, state: bytes) -> Position:
        """Returns the position that goes with the loader's own state, from a checkpoint of stock Lightning's."""
        self.load_state(self.loader, PassEnd(state))
        return start

    def with_seeds(self, seeds: LoaderSeeds) -> "PreparedLoader":
        return replace(self, seeds=seeds)
