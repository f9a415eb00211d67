"""Brings a user's loaders to where one rank of a saved run had them, in this process and without the other ranks."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.utils._pytree import keystr, tree_flatten_with_path  # as Lightning nests loaders
from torch.utils.data import DistributedSampler, IterableDataset, get_worker_info

from lightning_data.checkpoint.format import DrawsRecord
from lightning_data.checkpoint.loaders import StoredLoader
from lightning_data.connector.prepare import prepare_dataloader
from lightning_data.connector.runner import SavedStage, StageRunner
from lightning_data.iteration.combined import CombinedIterator
from lightning_data.iteration.modes import epoch_length, modes
from lightning_data.iteration.opener import Opener
from lightning_data.loaders.context import Context
from lightning_data.loaders.cycle_iterator import CycleIterator
from lightning_data.loaders.epoch_calls import EpochCalls
from lightning_data.loaders.indexed.loader import IndexedLoader
from lightning_data.loaders.position import Position
from lightning_data.loaders.rank_copy import original_of
from lightning_data.objects.copies import shallow_copy
from lightning_data.objects.parts import GLOBAL_GENERATORS, generators_in, is_torch_loader, overrides_iter, samplers_in
from lightning_data.options import DataOptions
from lightning_data.randomness import generators
from lightning_data.randomness.draw_log import DrawLog
from lightning_data.randomness.run_seeds import RunSeeds
from lightning_data.trainer.combined_loader import is_combined
from lightning_data.trainer.steps.numbers import dataset_numbers, numbers_in, sampler_digest, samplers_of
from lightning_data.trainer.steps.saved_run import Route, SavedRun, refusal
from lightning_data.workers.static.renewal import only_seeds

_AS_BUILT = "Build it anew as the run did, and make the changes to it that the run's hooks had made."


@dataclass(frozen=True)
class _CheckedInit:
    """A user's ``worker_init_fn``. A generator that it makes runs on from batch to batch, so no seed reproduces it."""

    init: Callable[[int], None]

    def __call__(self, worker: int) -> None:
        dataset = getattr(get_worker_info(), "dataset", None)
        before = generators_in(dataset).keys()
        self.init(worker)
        if made := sorted(generators_in(dataset).keys() - before):
            raise refusal(
                f"`worker_init_fn` makes the generator `dataset{made[0]}`, whose draws depend on all that its worker"
                " had loaded. Make it in the dataset's `__init__`. For the indices alone, pass a loader without that"
                " `worker_init_fn`."
            )


class GivenLoaders:
    """The loaders that the user has passed, as copies that load in this process, or in one worker if they need one."""

    def __init__(self, given: Any) -> None:
        found, self.nesting = tree_flatten_with_path(given.iterables if is_combined(given) else given)
        self.names = [f"the loader{keystr(path) if len(found) > 1 else ''}" for path, _ in found]
        self.members = [member for _, member in found]
        self.loaders = [
            _loading_here(each.loader if isinstance(each, CycleIterator) else each) for each in self.members
        ]

    def as_given(self, at: int) -> Any:
        member = self.members[at]
        return CycleIterator(self.loaders[at], member.length) if isinstance(member, CycleIterator) else self.loaders[at]

    def samplers(self) -> list[Any]:
        return [part for each in self.loaders for part in samplers_in(each.sampler, each.batch_sampler)]

    def parts(self) -> list[Any]:
        return [
            (each.dataset, each.collate_fn, each.sampler, each.batch_sampler, each.generator) for each in self.loaders
        ]


def _loading_here(loader: Any) -> Any:
    loader = original_of(loader)
    if not is_torch_loader(loader) or isinstance(loader.dataset, IterableDataset) or overrides_iter(loader):
        raise refusal(f"it takes plain DataLoaders over indexable data, which this `{type(loader).__name__}` is not.")
    if any(isinstance(each, Iterator) and not hasattr(each, "__dict__") for each in samplers_in(loader.sampler)):
        raise refusal("the sampler is a generator, which can be read only once. Pass a list, or a `Sampler`.")
    twin = shallow_copy(loader)
    vars(twin).update(persistent_workers=False, pin_memory=False)
    if loader.num_workers and loader.worker_init_fn and not only_seeds(loader.worker_init_fn):
        vars(twin).update(num_workers=1, prefetch_factor=1, worker_init_fn=_CheckedInit(loader.worker_init_fn))
    else:
        vars(twin).update(num_workers=0, prefetch_factor=None, timeout=0)
    return twin


class _StrictContext(Context):
    def warn(self, kind: str, message: str, everywhere: bool = False) -> None:
        """Refuses where a resume would go on with a warning."""
        if kind in ("order", "subset"):
            raise refusal(f"{self.name} gives another order than it did in the run. {_AS_BUILT}")
        warnings.warn(message, stacklevel=2)


class SavedRank:
    def __init__(self, run: SavedRun, given: GivenLoaders, rank: int) -> None:
        self._run, self._given, self._rank = run, given, rank
        self._record = run.by_replica.get(rank, run.first)
        self._draws = [each for each in self._record["steps"]["loaders"] if each is not None]
        self._calls, self._log = EpochCalls(), DrawLog()
        self._loaders: list[IndexedLoader] = []
        self._doubts: list[str] = []
        self.length = math.inf  # of the epoch in batches, once it is open
        self._held: list[set[str]] = []  # for each loader, the paths of its dataset's generators before any load

    def open(self, route: Route) -> CombinedIterator:
        """Starts the epoch as a resume does, and opens it at the start of a route."""
        run, records = self._run, self._record["loaders"]
        if len(records) != len(self._given.loaders):
            raise refusal(f"the run had {len(records)} training loader(s), not {len(self._given.loaders)}. Pass all.")
        for at in range(len(records)):
            self._loaders.append(self._prepare(at))
        runner = StageRunner(self._loaders, modes()[run.steps["mode"]]())
        runner.load(SavedStage(records, run.epoch, run.begun, False, borrowed=False, from_next_epoch=False))
        self._loaders = [each for each in runner.loaders if isinstance(each, IndexedLoader)]
        self._catch_up(runner)
        self._check_samplers()
        self._restore_generators(runner)
        runner.start_epoch(run.epoch)
        for at, loader in enumerate(self._loaders):
            if run.begun:
                _repeat_users_epochs(loader, self._draws[at])
            self._check_data(at, loader)
        self._held = [self._generators_in(loader) for loader in self._loaders]
        positions = runner.seed_epoch(runner.start_positions())
        positions = [self._on_route(at, position, route) for at, position in enumerate(positions)]
        limit = math.inf if run.steps["limit"] is None else run.steps["limit"]
        lengths = [each.cycle_to or each.length() or math.inf for each in self._loaders]
        self.length = min(epoch_length(self._loaders, lengths, runner.mode), limit)
        return CombinedIterator(self._loaders, positions, runner.mode, Opener(), limit, route.batch)

    def _prepare(self, at: int) -> IndexedLoader:
        run, record, loader = self._run, self._record, self._given.loaders[at]
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        splits_itself = type(sampler) is DistributedSampler and sampler.num_replicas == run.replicas
        if splits_itself:
            sampler.rank = self._rank
        if not record["loaders"][at]["is_global"] and not splits_itself:
            raise refusal(
                f"each rank had a sampler or data of its own in {self._given.names[at]}. It serves a loader that the"
                f" Trainer splits, or one with a plain `DistributedSampler(dataset, {run.replicas}, rank=0)`."
            )
        if self._rank not in run.by_replica and (splits_itself or generators_in((loader.dataset, loader.collate_fn))):
            raise refusal(
                f"rank {self._rank} did not save this checkpoint, so its generators are unknown. Use one that all"
                " ranks saved, as `ModelCheckpoint(every_n_train_steps=...)` does."
            )
        context = _StrictContext(
            "train",
            self._given.names[at],
            rank=self._rank,
            replicas=run.replicas,
            options=DataOptions(**{**run.steps["options"], "threads": 0}),
            overfit=run.steps["overfit"],
            salt=f"train/{at}",
            seeds=RunSeeds(run.record["seeds"]["train"], record["seeds"]["train"], run.record["seeds_version"]),
            epoch_calls=self._calls,
            draws=self._log,
        )
        prepared = prepare_dataloader(self._given.as_given(at), context, lambda own: own, self._loaders, run.epoch)
        if not isinstance(prepared, IndexedLoader) or not prepared.predictable:
            prepared.release()
            raise refusal(f"{prepared.name} keeps a state of its own. It takes plain DataLoaders over indexable data.")
        return prepared

    def _catch_up(self, runner: StageRunner) -> None:
        """Repeats the earlier epochs of samplers, and the calls of ``set_epoch`` that the run's own code made."""
        held = [
            *GLOBAL_GENERATORS,
            *(each for loader in self._loaders for each in loader.dataset_generators().values()),
        ]
        before = list(map(generators.digest, held))
        runner.catch_up()
        drew = before != list(map(generators.digest, held))
        for loader, record, draws in zip(self._loaders, self._record["loaders"], self._draws, strict=True):
            if draws["own_epochs"] > len(record["user_epochs"]) or (drew and draws["own_epochs"]):
                self._doubts.append(
                    f"the run's own call of `set_epoch` on the dataset of {loader.name} cannot be repeated"
                )

    def _restore_generators(self, runner: StageRunner) -> None:
        """Gives the generators the states of the epoch's start. Where the order is split, it follows rank 0's."""
        run, held = self._run, runner.generators()
        when: Any = "epoch_generators" if run.begun else "generators"
        own, first = (dict[str, Any](each)[when].get("train", {}) for each in (self._record, run.first))
        if own.keys() != generators.encode_all(held).keys() and run.record["seeds_version"] > 1:
            raise refusal(f"the loader holds other random generators than it did in the run. {_AS_BUILT}")
        common = {path: state for path, state in first.items() if not path.partition("/")[2].startswith("data")}
        self._log.restore(held, own | common if run.steps["split"] else own)

    def _check_samplers(self) -> None:
        """Compares each sampler that may keep a state with the run's, where no beginning of a pass can be compared."""
        for loader, draws in zip(self._loaders, self._draws, strict=True):
            if not (self._run.begun and self._run.record["batch"]) and loader.order.depends_on_past:
                if numbers_in(samplers_of(loader)) != draws["sampler_numbers"]:
                    self._doubts.append(f"the sampler of {loader.name} holds other numbers than it did in the run")

    def _check_data(self, at: int, loader: IndexedLoader) -> None:
        run, draws = self._run, self._draws[at]
        changed = StoredLoader(self._record["loaders"][at], run.epoch).differences(loader)
        if not run.begun and loader.length_may_vary:
            changed.pop("sampler_length", None)
        elif not changed and draws["length"] != loader.length():
            changed["length"] = f"its length was {draws['length']} and is now {loader.length()}"
        if changed:
            raise refusal(f"{loader.name} is not that of the run: {'; '.join(changed.values())}. {_AS_BUILT}")
        if run.begun and dataset_numbers(loader) != draws["dataset_numbers"]:
            self._doubts.append(f"the dataset of {loader.name} holds other numbers than it did in the run")

    def _on_route(self, at: int, position: Position, route: Route) -> Position:
        """Returns the position at the route's start, with the seeds that the run's hooks had left."""
        if self._run.begun:
            draws = self._draws[at]
            if sampler_digest(position.seeds) != draws["sampler_digest"]:
                raise refusal(
                    f"a hook of the run changed the generators of the sampler of {self._loaders[at].name} when the"
                    " epoch began. It serves samplers that are seeded once, or in their `set_epoch`."
                )
            seeds = replace(position.seeds, seed=draws["seed"], dataset_digests=draws["dataset_digests"])
            position = position._replace(seeds=seeds)
        cycle, batches, entries = route.points[at]
        head = position.head if cycle == position.cycle else None
        return position._replace(cycle=cycle, batches=batches, entries=entries, head=head)

    @staticmethod
    def _generators_in(loader: IndexedLoader) -> set[str]:
        return set(generators_in((loader.dataset, loader.loader.collate_fn)))

    def doubts(self) -> Iterator[str]:
        """Yields the reasons, known after loading, for which the batches may differ from the run's."""
        steps, options = self._run.steps, self._run.steps["options"]
        yield from self._doubts
        if steps["unseen"]:
            yield (
                f"epoch {self._run.epoch} had not begun at the checkpoint, and {' or '.join(steps['unseen'])} may have"
                " changed its data, which a checkpoint from inside that epoch would show"
            )
        if options["threads"]:
            yield "the run loaded on `threads`, so random augmentation differs"
        for loader, held in zip(self._loaders, self._held, strict=True):
            if self._generators_in(loader) - (held if options["seed_dataset_generators"] else set()):
                yield f"the dataset of {loader.name} has a generator that the run did not seed for each batch"

    def close(self) -> None:
        for loader in self._loaders:
            loader.release()
        self._calls.close()


def _repeat_users_epochs(loader: IndexedLoader, draws: DrawsRecord) -> None:
    """Makes the calls of ``set_epoch`` that the run's hooks made on the loader's samplers."""
    on_loader, *on_parts = draws["sampler_epochs"]
    if on_loader is not None:
        loader.passes.set_users_epoch(on_loader)
    for sampler, epoch in zip(samplers_of(loader), on_parts, strict=False):
        if epoch is not None:
            sampler.set_epoch(epoch)
