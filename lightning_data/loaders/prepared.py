"""The description of one of the user's loaders, ready for this rank.

An epoch begins with `set_epoch`, then the user's ``on_train_epoch_start``, then `seed_epoch`. The position that this
gives can be opened.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from lightning_data.loaders.batch import Batch, BatchIterator
from lightning_data.loaders.context import Context
from lightning_data.loaders.epoch_calls import EpochListeners
from lightning_data.loaders.position import RESUME_CURE, PassEnd, Position
from lightning_data.loaders.rank_copy import RankCopy, overrides_get_iterator
from lightning_data.loaders.seeds import LoaderSeeds
from lightning_data.objects.notes import add_note
from lightning_data.objects.parts import has_state, is_torch_loader, length_of
from lightning_data.ranks.base import Ranks
from lightning_data.workers.lifetime import stop_workers
from lightning_data.workers.stream_states import SavedState


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedLoader(ABC):
    original: Any
    context: Context
    seeds: LoaderSeeds
    listeners: EpochListeners
    copy: RankCopy | None = None
    outer: Any = None  # what the strategy has made of `loader`
    cycle_to: float | None = None  # steps for which it is cycled, if the user asked
    integers: int = 0  # a digest of those in its sampler or stream, as built
    comparable: bool = True  # all ranks have this kind of loader here

    @abstractmethod
    def set_epoch(self, epoch: int, datasets: bool = True) -> None:
        """A collective. Outside ``fit`` no epoch passes, so ``datasets`` keep the user's."""

    @abstractmethod
    def seed_epoch(self, position: Position) -> Position:
        """A collective. Reads the generators that the loader was given, and moves them on."""

    @abstractmethod
    def open(self, position: Position, ranks: Ranks, foresee: bool = False) -> BatchIterator:
        """A collective among ``ranks``. With ``foresee`` a sampler is asked early, to be sure of its last batch."""

    @abstractmethod
    def catch_up(self, position: Position) -> None:
        """A collective, on a resume. Brings the user's objects to where the passes before this one left them."""

    @abstractmethod
    def generators(self) -> dict[str, Any]:
        """By path, those of the user's whose states a checkpoint holds."""

    def compare_ranks(self, ranks: Ranks) -> None:  # noqa: B027
        """A collective, now and then during a pass."""

    def sources_of(self, batch: Batch) -> Any:
        """For each of its samples, the number of its source in a mix."""
        return batch.sources

    def with_seeds(self, seeds: LoaderSeeds) -> "PreparedLoader":
        return replace(self, seeds=seeds)

    def leaves(self) -> Iterator["PreparedLoader"]:
        """Itself, or the members of a combined loader that iterates them itself."""
        yield self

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

    @property
    def keeps_own_state(self) -> bool:
        """Not a loader such as torchdata's on indexable data, whose state is a position that we can seek."""
        sought = self.copy is not None and is_torch_loader(self.loader) and overrides_get_iterator(self.loader)
        return not sought and has_state(self.loader)

    def load_state(self, holder: Any, end: PassEnd) -> None:
        assert end.state is not None
        try:
            holder.load_state_dict(SavedState.loads(end.state).state)
        except Exception as error:
            add_note(error, f"While giving {self.name} the state that it had in the checkpoint. {RESUME_CURE}")
            raise

    def length(self) -> int | None:
        own = length_of(self.outer)
        return length_of(self.loader) if own is None and self.outer is not self.loader else own

    def waiting_for(self) -> str:
        return "a batch" if self.copy is None else self.copy.waiting_for()

    def stop_workers(self) -> None:
        if self.copy is not None:
            self.copy.stop_workers()
        for loader in (self.loader, self.outer):
            # Where a loader keeps persistent workers. Lightning resets it in the same way.
            if getattr(loader, "_iterator", None) is not None:
                stop_workers(loader._iterator)
                loader._iterator = None

    def release(self) -> None:
        self.stop_workers()
        self.listeners.release()
        if self.copy is not None:
            self.copy.release()
