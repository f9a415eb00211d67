"""Describes and opens a DataLoader whose dataset is made of `FileStream`, `pack` and `mix` alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_data.loaders.batch import BatchIterator, ReadOptions
from lightning_data.loaders.choosing_seeds import fixed_seeds
from lightning_data.loaders.context import Context
from lightning_data.loaders.epoch_calls import EpochListeners
from lightning_data.loaders.fixed_seeds import FixedSeeds
from lightning_data.loaders.passes import Passes
from lightning_data.loaders.position import Position
from lightning_data.loaders.prepared import PreparedLoader, SavedShape, Shape, step_size, whole_numbers
from lightning_data.loaders.reading import is_plain_loader
from lightning_data.loaders.seeds import EpochSeeds, LoaderSeeds
from lightning_data.loaders.streams.sharding import splitters_of, stream_of
from lightning_data.loaders.worker_setup import files_config
from lightning_data.objects.parts import datasets_in, generators_in, has_state
from lightning_data.options import TRAINER
from lightning_data.order.keys import derive_seed
from lightning_data.pretraining.files.file_stream import FileStream
from lightning_data.pretraining.reading import stored
from lightning_data.pretraining.reading.iterator import FilesIterator
from lightning_data.pretraining.reading.server import FilesCopy
from lightning_data.pretraining.reading.stages import Readers, Stage, counted_mix, file_stages, stages_of, transforms_in
from lightning_data.pretraining.reading.states import completed
from lightning_data.randomness import generators
from lightning_data.ranks.base import Ranks
from lightning_data.report.stats import Split
from lightning_data.workers.config import LoaderPass, PassSettings


def describe_files(loader: Any, context: Context) -> PreparedLoader | None:
    """Returns the description of a plain DataLoader over such a dataset, and None for any other. A collective."""
    _check_ranks_agree(loader, context)
    root = stages_of(loader.dataset) if is_plain_loader(loader) and not has_state(loader) else None
    if root is None:
        return None
    context.stats.stream = context.stats.sharded = True
    if context.replicas > 1:
        context.stats.split = Split.FILES
    if (mix := counted_mix(root)) is not None:
        context.stats.mixes(mix.sizes)
    listeners, seed = EpochListeners(context.epoch_calls), derive_seed(context.seeds.shared, context.salt)
    return FilesLoader(
        original=loader,
        context=context,
        seeds=LoaderSeeds(seed, seed),
        listeners=listeners,
        copy=FilesCopy(loader, files_config(loader, context), Passes(listeners)),
        root=root,
    )


def _check_ranks_agree(loader: Any, context: Context) -> None:
    """Raises if this rank would deal files otherwise than rank 0, whoever iterates them. A collective."""
    parts = datasets_in(stream_of(loader), *(splitter.source for splitter in splitters_of(loader)), sampled=True)
    if not (lists := [part._source.files for part in parts if isinstance(part, FileStream)]):
        return
    workers = max(context.stats.workers, 1)
    first_workers, first_lists = context.ranks.broadcast((workers, [(len(files), files.digests) for files in lists]))
    differences = (files.difference(*first) for files, first in zip(lists, first_lists, strict=False))
    if (where := next(filter(None, differences), None)) is not None:
        context.ranks.setting_up(f"preparing {context.name}")
        raise RuntimeError(
            f"A `FileStream` in {context.name} has other files on rank {context.ranks.rank} than on rank 0: the lists"
            f" differ {where}. It splits them itself, so give every rank all files in one order, as from"
            " `sorted(glob(...))`."
        )
    if workers != first_workers:
        context.ranks.setting_up(f"preparing {context.name}")
        raise RuntimeError(
            f"A `FileStream` deals its files to the workers of all ranks, and {context.name} has another number of them"
            f" on rank {context.ranks.rank} than on rank 0. Give every rank the same `num_workers`."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class FilesLoader(PreparedLoader):
    root: Stage

    @property
    def _readers(self) -> Readers:
        return Readers.of(self.context.rank, self.context.replicas, self.loader.num_workers)

    def set_epoch(self, epoch: int, datasets: bool = True) -> None:
        assert self.copy is not None
        self.copy.follow_original()

    def seed_epoch(self, position: Position) -> Position:
        assert self.copy is not None
        self.copy.follow_original()
        digests = {path: generators.digest(each) for path, each in self.generators().items()}
        position = position._replace(seeds=EpochSeeds(self.seeds.shared, dataset_digests=digests))
        self.copy.passes.model_extra_passes_on(LoaderPass(self._settings(position._replace(readers=None))))
        return position

    def _settings(self, position: Position) -> PassSettings:
        seed = derive_seed(position.seeds.seed, 0 if self.context.overfit else position.epoch, position.cycle)
        if position.readers is not None and len(position.readers.workers) != len(self._readers.own):
            raise RuntimeError(
                f"The `FileStream` in {self.name} goes on from the last epoch, and its `num_workers` has changed since."
                " Keep that number, or change it in a reload or when you resume from a checkpoint."
            )
        return PassSettings(
            seed=derive_seed(seed, "workers", self.context.rank),
            lasting_seed=derive_seed(position.seeds.seed, "workers", self.context.rank),
            generator_keys=position.seeds.dataset_digests,
            readers=completed(position.readers, self.root, seed, self._readers),
        )

    def open(self, position: Position, options: ReadOptions) -> BatchIterator:
        context = self.context
        if self.is_endless and context.stage != "train" and context.caller is TRAINER and options.most is None:
            context.warn(
                "endless",
                f"{self.name} has `repeat=True`, so its evaluation never ends by itself. Leave that out, or set"
                f" `limit_{context.stage}_batches`.",
            )
        shares_files = any(len(stage.source.files) < self._readers.total for stage in file_stages(self.root))
        sharing = options.ranks if shares_files else Ranks()
        return FilesIterator(self, self.root, position, self._settings(position), sharing)

    # For checkpoints.

    def describe(self) -> dict[str, Any]:
        return {"kind": "files"}  # the rest is compared with the states, which may outlast an epoch

    def shape(self) -> Shape:
        return whole_numbers(
            number_of_ranks=self.context.replicas,
            batch_size=self.loader.batch_size,
            number_of_workers=self.loader.num_workers,
        )

    def generators(self) -> dict[str, Any]:
        return generators_in((transforms_in(self.root), self.loader.collate_fn)) if self.context.seeds_datasets else {}

    def as_in_version_1(self) -> FixedSeeds:
        return fixed_seeds(self.original, None, self.context)

    def adapted(self, position: Position, saved: SavedShape) -> Position:
        return position

    def rescaled(self, position: Position, saved: SavedShape) -> Position:
        batches = position.batches * step_size(saved.shape) // step_size(self.shape())
        return position._replace(batches=max(batches, min(position.batches, 1)))

    def catch_up(self, position: Position) -> None:
        pass

    @property
    def runs_on(self) -> bool:
        return any(stage.is_endless for stage in self.root.all_stages())

    @property
    def is_endless(self) -> bool:
        return self.root.is_endless

    def readers_record(self, position: Position) -> dict[str, Any] | None:
        return position.readers and stored.encode(position.readers, self.root, self.context)

    def with_stored_readers(self, position: Position, records: Sequence[Mapping[str, Any]], reloaded: bool) -> Position:
        if reloaded:
            records = [stored.of_unchanged_stages(record, self.root) for record in records]
        return position._replace(readers=stored.decode(records, self.root, self.context, self._readers))

    def start_after_reload(self, record: Mapping[str, Any]) -> Position:
        is_alike = len(record["workers"]) == len(self._readers.own)
        return self.with_stored_readers(Position(), [record] if is_alike else self.context.ranks.gather(record), True)
