"""Defines `IndexedLoader`, which starts epochs, opens passes and returns to a saved position in indexable data."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DistributedSampler

from lightning_data.loaders.batch import BatchIterator, ReadOptions
from lightning_data.loaders.choosing_seeds import fixed_seeds, note_unsearched
from lightning_data.loaders.fixed_seeds import FixedSeeds
from lightning_data.loaders.indexed.description import IndexedDescription
from lightning_data.loaders.indexed.digests import digests_of
from lightning_data.loaders.indexed.iterator import IndexedIterator
from lightning_data.loaders.indexed.subclass_iterator import SubclassIterator
from lightning_data.loaders.position import Position
from lightning_data.loaders.prepared import PreparedLoader, SavedShape, Shape, whole_numbers
from lightning_data.loaders.reading import progress_bar
from lightning_data.loaders.seeds import EpochSeeds, LoaderSeeds
from lightning_data.objects.parts import epoch_listeners_in, generators_in, length_of
from lightning_data.order.keys import derive_seed
from lightning_data.randomness import generators

_CHUNK = 2**16  # entries drawn at a time, where an earlier pass is repeated


@dataclass(frozen=True, eq=False, kw_only=True)
class IndexedLoader(IndexedDescription):
    subsets: int | None = None  # a digest of the indices of every `Subset` in it
    earlier: Sequence[PreparedLoader] = ()  # the stage's loaders before this one

    def set_epoch(self, epoch: int, datasets: bool = True) -> None:
        self.copy.follow_original()
        self.passes.read_seeds(self.seeds)
        self.passes.start_epoch(epoch)
        if datasets:
            self.listeners.watch(epoch_listeners_in(self.dataset))
            self.listeners.call_set_epoch(epoch, derive_seed(self.seeds.seed, "set_epoch", epoch))

    def seed_epoch(self, position: Position) -> Position:
        self.copy.follow_original()
        self.passes.use_seeds(replace(self.seeds.read(), dataset_digests=self._dataset_digests()))
        self.seeds.move_on()
        for sampler in self.order.our_samplers:
            sampler._look_again()
        position = position._replace(seeds=self.passes.take_seeds())
        self.order.begin_mix(position, counted=False)
        return position

    def open(self, position: Position, options: ReadOptions) -> BatchIterator:
        if position.batches and self.order.depends_on_past:  # a resume
            self._repeat_passes(position.seeds, position.cycle)
        self.copy.rewind()
        self.order.begin_mix(position, counted=True)
        if self.predictable and position.entries is not None:
            return IndexedIterator(self, position, options)
        return SubclassIterator(self, position, options)

    # The generators that it holds.

    def generators(self) -> dict[str, Any]:
        given = generators_in([self.seeds.current_generator, *self.seeds.held])
        return given | {f"data{path}": each for path, each in self.dataset_generators().items()}

    def dataset_generators(self) -> dict[str, Any]:
        if not self.context.seeds_datasets:
            return {}
        unsearched: list[str] = []
        found = generators_in((self.dataset, self.loader.collate_fn), unsearched=unsearched)
        note_unsearched(self.context, unsearched, "dataset", "collate_fn")
        return found

    def _dataset_digests(self) -> dict[str, int]:
        """Digests each generator's state. As in torch, two in one state draw alike, but one in two loaders does not."""
        own = self.dataset_generators()
        taken = {id(each) for other in self.earlier if own for each in other.dataset_generators().values()}
        digests = {path: generators.digest(each) for path, each in own.items()}
        salt = self.context.salt
        return {path: derive_seed(each, salt) if id(own[path]) in taken else each for path, each in digests.items()}

    # For checkpoints.

    def describe(self) -> dict[str, Any]:
        sampler = self.order.sampler
        facts: dict[str, Any] = {"kind": "indexable", "subset_indices": self.subsets}
        facts.update(dataset_length=length_of(self.dataset), sampler=type(sampler).__name__)
        facts.update(sampler_length=self.passes.entries())
        if type(sampler) is DistributedSampler:
            seed = int(sampler.seed)
            facts.update(sampler_length=length_of(sampler.dataset), shuffle=bool(sampler.shuffle), sampler_seed=seed)
        elif self.order.is_computed:
            facts.update(replacement=getattr(sampler, "replacement", False))
        for part in self.order.our_samplers:
            facts.update(part._settings())
        return facts

    def shape(self) -> Shape:
        layout = self.order.layout
        size = layout.width if layout.batching else self.loader.batch_size
        return whole_numbers(number_of_ranks=self.context.replicas, batch_size=size)

    @property
    def is_global(self) -> bool:
        return self.dealt or self.context.replicas == 1

    @property
    def length_may_vary(self) -> bool:
        return not self.order.is_computed and type(self.order.sampler) is not DistributedSampler

    def steps_left(self, position: Position) -> int:
        return 0 if position.cycle else self.passes.order_steps(position.entries or 0) or 0

    @property
    def may_change(self) -> tuple[str, ...]:
        follows = self.order.progress is not None and self.order.is_computed
        return ("mix_weights", "group_size", "num_samples", "sampler_length") if follows else ()

    def as_in_version_1(self) -> FixedSeeds:
        return fixed_seeds(self.original, self.order, self.context)

    def with_seeds(self, seeds: LoaderSeeds) -> PreparedLoader:
        digests = {} if type(seeds) is type(self.seeds) else digests_of(self.dataset, seeds)
        return replace(self, seeds=seeds, **digests)

    def adapted(self, position: Position, saved: SavedShape) -> Position:
        return position if saved.own else position._replace(head=None, previous=None)

    def rescaled(self, position: Position, saved: SavedShape) -> Position | None:
        before, now = saved.shape["number_of_ranks"] or 1, self.context.replicas
        if position.entries is None:
            return None
        if before == now or (saved.is_global and self.is_global and self.order.distributed_sampler is None):
            return position
        if type(self.order.sampler) is DistributedSampler and position.entries * before % now == 0:
            return position._replace(entries=position.entries * before // now, head=None)  # it also deals in turns
        return None

    def catch_up(self, position: Position) -> None:
        if position.restored_by_user:
            return
        earlier = [run for run in position.past if run.first < position.epoch] if self.order.depends_on_past else []
        for generator, state in zip(self.seeds.held, self.seeds.states if earlier else (), strict=False):
            generators.set_state(generator, state)
        with progress_bar(self.context, sum(run.epochs for run in earlier), "epoch") as bar:
            for run in earlier:
                for epoch in range(run.first, run.first + run.epochs):
                    self.passes.read_seeds(self.seeds)
                    self.passes.start_epoch(epoch)
                    self.seeds.move_on()
                    self._repeat_passes(self.passes.take_seeds(), run.passes, run.asked)
                    bar.update()
        if position.previous is not None and position.previous.state is not None and self.keeps_own_state:
            self.load_state(self.loader, position.previous)

    def _repeat_passes(self, seeds: EpochSeeds, passes: int, last_asked: int | None = None) -> None:
        """Runs the sampler as an epoch's first passes did, without loading anything."""
        for cycle in range(passes):
            run = self.order.run_of(seeds, cycle)
            deque(run.entries(_CHUNK, last_asked if cycle == passes - 1 else None), maxlen=0)
            if run.finished and not cycle:
                self.seeds.after_sampler(seeds, run.held.states or ())
