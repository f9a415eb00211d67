"""Brings a Trainer to the point in training at which a checkpoint was saved.

Lightning's restart logic changes in most releases, so it is bypassed: the counters are set to the start of the
epoch, its flags are cleared, and the position is applied once the epoch has started.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from lightning_data.checkpoint.buffers import restore_buffers
from lightning_data.checkpoint.format import ResumePhase, RunRecord
from lightning_data.checkpoint.kept_state import checkpointed_state_kept
from lightning_data.checkpoint.loaders import StoredLoader
from lightning_data.checkpoint.step_log import StepLog
from lightning_data.checkpoint.step_outputs import empty_attributes
from lightning_data.connector.runner import StageRunner
from lightning_data.loaders.context import FIT_STAGES, Stage
from lightning_data.loaders.position import Position
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.parts import is_dataset, is_generator, is_sampler, is_torch_loader, may_hold_data
from lightning_data.objects.walk import find
from lightning_data.trainer.adapter import Adapter
from lightning_data.trainer.checkpoint_reader import CheckpointReader
from lightning_data.trainer.combined_loader import is_combined
from lightning_data.trainer.loops.results import training_results_of
from lightning_data.workers.stream_states import SavedState

if TYPE_CHECKING:
    from lightning_data.trainer.loops.fit_loop import FitLoopMixin


class LoadedDataModule(NamedTuple):
    state: Any  # from the checkpoint
    before: dict[str, Any]  # its attributes before that was loaded


class TrainerRestorer:
    def __init__(self, fit: "FitLoopMixin", record: RunRecord, datamodule: LoadedDataModule | None) -> None:
        adapter = self._adapter = fit.adapter
        self._fit, self.record, self._datamodule = fit, record, datamodule
        run, loop = adapter.run, adapter.epoch_loop
        reader = self._reader = CheckpointReader(record, run.ranks, adapter.device, run.options.resume_from_next_epoch)
        self.phase, self.finished, self._epoch = reader.phase, reader.training.ends_epoch, reader.epoch
        self.counts_step_twice = reader.training.skips_rest and reader.phase is ResumePhase.BATCH
        if reader.training.skips_rest:
            self.phase = ResumePhase.VALIDATION if adapter.validation_interval == 1.0 else ResumePhase.BATCH
        self._random = reader.random()
        self._kept: dict[str, set[int]] = {}  # for a stage that is due for a reload, the ids of parts that outlive it
        self._lost_metrics: list[str] = []
        run.seeds.settled.update(reader.seeds({stage: run.seeds.of(stage, run.ranks) for stage in FIT_STAGES}))
        adapter.set_counters(reader.epoch, record["total_batches"], record["logged_steps"])
        fit._combined_loader_states_to_load = []
        # Lightning resets these at an epoch's start.
        self._counters = [
            loop.scheduler_progress,
            loop.automatic_optimization.optim_progress,
            loop.val_loop.batch_progress,
        ]
        self._counts = copy.deepcopy([each.state_dict() for each in self._counters])

    def _built_in(self, stage: Stage) -> int | None:
        """Returns the epoch in which the stage's loaders were built, or None if a reload is due."""
        built, every = self.record["built_in_epoch"][stage], self._adapter.reloads_every
        if not every:
            return self._epoch
        inside = self._reader.phase.inside_epoch and stage == "train"
        return built if built >= 0 and (self._epoch - built < every or inside) else None

    def build_as_before(self, stage: Stage, build: Callable[[], None]) -> int | None:
        """Builds a stage's loaders as the saved run did. Returns the epoch of that build, or None for a reload."""
        adapter, epoch = self._adapter, self._built_in(stage)
        if epoch is None:
            self._kept[stage] = _parts_in_sources(adapter)
            build()
            return None
        changes, loaded = self.record["before_build"].get(stage, {"own_state": {}})["own_state"], self._datamodule
        with adapter.as_in_epoch(epoch):
            if changes and loaded is not None:  # its hook moves on with each call
                adapter.datamodule.load_state_dict({**copy.deepcopy(loaded.state), **changes})
            build()
            if loaded is not None and changes is None and self._has_moved(loaded):  # it had no state before this build
                vars(adapter.datamodule).clear()
                vars(adapter.datamodule).update(loaded.before)
                build()
            if loaded is not None and changes != {}:
                adapter.datamodule.load_state_dict(copy.deepcopy(loaded.state))
        return epoch

    def _has_moved(self, loaded: LoadedDataModule) -> bool:
        moved = fingerprint(self._adapter.datamodule.state_dict()) != fingerprint(loaded.state)
        return bool(self._adapter.run.ranks.all_reduce_max([moved])[0])

    def before_run(self) -> None:
        adapter, fit, stored = self._adapter, self._fit, self._reader.rank
        assert fit.tracker is not None
        fit.tracker.steps = StepLog.of(self.record.get("steps"))
        for loop in (fit, fit.epoch_loop, fit.epoch_loop.val_loop):  # the `restarting` setter may refuse False
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False
        values = {name: torch.tensor(value, device=adapter.device) for name, value in stored["metrics"].items()}
        adapter.monitored_values.update(values)
        if self.phase is ResumePhase.EPOCH_END and not fit.done:
            configs = [config for config in adapter.trainer.lr_scheduler_configs if config.reduce_on_plateau]
            if all(config.monitor in values for config in configs):
                with adapter.as_in_epoch(self._epoch - 1):
                    adapter.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        self._build()
        validates = adapter.trainer.enable_validation and self._built_in("val") is not None
        if validates and (adapter.reloads_every or stored["generators"].get("val")):
            fit.epoch_loop.val_loop.setup_data()  # now, while it can be built as it was
        if fit.loaders is not None:
            user_loads = bool(adapter.users_owners("on_load_checkpoint", "load_state_dict", datamodule=True))
            with adapter.run.ranks.together("resuming the training data"):
                kept, runner = self._kept.get("train"), fit.loaders.runner
                is_old_source = None if kept is None else lambda source: id(source) in kept
                runner.load(replace(self._reader.training, user_loads=user_loads), is_old_source)
                runner.catch_up()
                if kept is not None and any(loader.context.overfit for loader in runner.loaders):
                    # Such a loader took its seed when it was built, from a generator that was not yet restored.
                    self._reader.restore_generators({"train": runner}, adapter.run.draws, self._kept, at_start=True)
                    runner.loaders[:] = [each.with_seeds(each.seeds.as_if_built_now()) for each in runner.loaders]

    def _build(self) -> None:
        adapter, fit, built = self._adapter, self._fit, self._built_in("train")
        assert fit.tracker is not None
        random = self._reader.random("build_random") if built is not None else self._random
        if fit.loaders is not None:  # built early, for an estimate
            if not adapter.reloads_every and (random is None or random.same_as(fit.tracker.build_random)):
                return
            if self._datamodule is not None and self.record["before_build"]:
                adapter.datamodule.load_state_dict(copy.deepcopy(self._datamodule.state))

        def build() -> None:
            fit.forget_loaders()
            if random is not None:
                random.restore(adapter.device)
            fit.setup_data()

        if self.build_as_before("train", build) is None:
            self._random = self._random and fit.tracker.random()

    @contextmanager
    def starting_epoch(self) -> Iterator[None]:
        """Lets ``set_epoch`` and ``on_train_epoch_start`` run again for the data, and keeps what was checkpointed."""
        adapter, trainer, inside = self._adapter, self._adapter.trainer, self._reader.phase.inside_epoch
        self._reader.restore_generators(adapter.run.runners, adapter.run.draws, self._kept, at_start=True)
        if (random := self._reader.random("epoch_random") if inside else self._random) is not None:
            random.restore(adapter.device)
        if not inside:
            yield
            return
        with checkpointed_state_kept(
            adapter.module,
            lambda: trainer.optimizers,
            lambda: [config.scheduler for config in trainer.lr_scheduler_configs],
            [each for each in adapter.callbacks if adapter.lightning.is_overridden("on_train_epoch_start", each)],
            tensors=bool(adapter.users_owners("on_train_epoch_start")),  # Lightning's own hooks change none
        ):
            yield

    def positions(self, runner: StageRunner) -> list[Position]:
        """Returns the loaders' stored positions, and sets the loop's counts of batches to match. A collective."""
        adapter, reader, fit = self._adapter, self._reader, self._fit
        with adapter.run.ranks.together("resuming the training data"):
            positions = runner.start_positions()
        if self._changes_order(runner, positions) and fit.tracker is not None:
            fit.tracker.steps.origin = None
        batch, total, spans = self.record["batch"], self.record["total_batches"], reader.reshaping(runner)
        if spans and not self.finished:
            batch = runner.steps_done(positions, fit.length.full, stored=batch)
        then, now = self.record["accumulation"], adapter.trainer.accumulate_grad_batches
        if spans and then and spans[0] * then == spans[1] * now:  # so that validation comes at the same steps
            total = total * now // then
        if reader.phase.inside_epoch:
            for counter, counts in zip(self._counters, self._counts, strict=True):
                counter.load_state_dict(counts)
        adapter.set_batch(batch, total, self.finished)
        if not self.finished and any(position.restored_by_user for position in positions):
            fit.length.make_room(batch + 1)  # the loader's length may be that of the rest
        return positions

    def _changes_order(self, runner: StageRunner, positions: list[Position]) -> bool:
        """Returns whether the loaders, as they are now, would not give the epoch's earlier steps again."""
        stored = (StoredLoader(record, self._epoch) for record in self._reader.rank["loaders"])
        changed = any(old.differences(new) for old, new in zip(stored, runner.loaders, strict=False))
        options = self.record["steps"]["options"] if "steps" in self.record else {}
        changed |= any(getattr(self._adapter.run.options, name, then) != then for name, then in options.items())
        return changed or any(position.restored_by_user for position in positions)

    def after_opening(self) -> None:
        adapter, reader, tracker = self._adapter, self._reader, self._fit.tracker
        assert tracker is not None
        if not reader.phase.inside_epoch:
            return
        if reader.training.skips_rest:
            adapter.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        else:
            records, mine = reader.old_ranks()
            sums = [each for rank in mine for each in records[rank]["sums"]]
            training_results_of(adapter).restore_sums(sums, reshaped=len(records) != adapter.run.ranks.size)
            lost = tracker.metrics.restore([each["metric_states"] for each in records], mine)
            self._lost_metrics = sorted({name for each in adapter.run.ranks.gather(lost) for name in each})
            restore_buffers(adapter.module, self.record["buffers"])
        if self._lost_metrics:
            adapter.lightning.warn(
                f"The training metrics {self._lost_metrics} cover only the batches since the resume in this epoch:"
                " their states are over 64 MiB, hold more than tensors, or cannot be merged over ranks. For a whole"
                " epoch's values, resume from an epoch's end."
            )
        reader.restore_generators(adapter.run.runners, adapter.run.draws, self._kept, at_start=False)
        if self._random is not None:
            self._random.restore(adapter.device)

    def after_empty_epoch(self) -> None:
        """Skips the end of an epoch that ran no batch here, if its hooks would miss their inputs. A collective."""
        adapter, reader = self._adapter, self._reader
        outputs = empty_attributes(adapter.epoch_end_owners()).intersection(reader.rank["outputs"])
        missing = sorted({name for each in adapter.run.ranks.gather(outputs) for name in each}) + self._lost_metrics
        if missing or reader.training.skips_rest:
            training_results_of(adapter).restore_sums((), reshaped=False)
            self._fit.skips_epoch_end = True
        if missing and not reader.training.skips_rest:
            adapter.lightning.warn(
                f"All batches of epoch {self._epoch} ran before the checkpoint, which does not hold what they left in"
                f" {missing}. So `on_train_epoch_end` is skipped for this epoch, as on stock Lightning. To have it run,"
                " keep those in the checkpoint with `on_save_checkpoint`, or save at the epoch's end."
            )

    def __reduce__(self) -> Any:
        return type(None), ()


def _parts_in_sources(adapter: Adapter) -> set[int]:
    """Returns the ids of the loaders, samplers, datasets and generators that exist before a loader hook is called.

    They are those that the hook can reach: through its owner, its closure, or the global variables of its module.
    """
    sources = adapter.loader_sources()
    hooks = [getattr(source, name, source) for source in sources for name in ("train_dataloader", "val_dataloader")]
    known = [each for hook in hooks for each in getattr(hook, "__globals__", {}).values()]

    def is_part(value: object) -> bool:
        return is_generator(value) or is_sampler(value) or is_dataset(value) or is_torch_loader(value)

    def enter(value: object) -> bool:
        kind: type = type(value)
        return any(value is source for source in sources) or may_hold_data(kind) or is_combined(value)

    roots = [*sources, *hooks, *filter(is_part, known)]
    return {id(part) for root in roots for part in find(root, is_part, enter).values()}


def stock_positions(adapter: Adapter, runner: StageRunner, starts: list[Position]) -> list[Position]:
    """Returns the positions for a checkpoint of stock Lightning, which holds rank 0's state of each stateful loader."""
    fit, done = adapter.trainer.fit_loop, adapter.epoch_loop.batch_progress.current.ready
    states, fit._combined_loader_states_to_load = fit._combined_loader_states_to_load, []
    keepers = [at for at, loader in enumerate(runner.loaders) if loader.keeps_own_state]
    if states and len(states) != len(keepers):
        adapter.lightning.warn(
            f"This checkpoint was saved by stock Lightning with the states of {len(states)} loader(s), which do not"
            " apply here, so its position in the data is unknown. Resume from an epoch's end to repeat no samples."
        )
        return starts
    positions = list(starts)
    for at, state in zip(keepers, states, strict=False):
        positions[at] = runner.loaders[at].from_stock_state(
            starts[at]._replace(batches=done), SavedState(state).dumps()
        )
    return positions
