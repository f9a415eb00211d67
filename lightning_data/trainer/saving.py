"""Makes the record of a run. Saving uses no collective, so it adds no way to hang."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from lightning_data.checkpoint import envelope
from lightning_data.checkpoint.format import RankRecord, ResumePhase, RunRecord
from lightning_data.checkpoint.tracker import ResumePoint, Tracker
from lightning_data.loaders.context import FIT_STAGES
from lightning_data.randomness.run_seeds import RunSeeds
from lightning_data.trainer.adapter import Adapter
from lightning_data.trainer.loader_hooks import loader_hooks_of
from lightning_data.trainer.steps.records import rank_steps_record, steps_record

_PATIENCE = 15.0  # seconds in which no state arrives, after which rank 0 of a small job stops waiting


def state_of(adapter: Adapter, tracker: Tracker, gather: bool = False) -> dict[str, Any]:
    """Returns our part of a checkpoint. With ``gather`` it is a collective, and rank 0 waits for every rank."""
    trainer, run, point = adapter.trainer, adapter.run, tracker.now()
    seeds = {str(stage): run.seeds.settled.get(stage) or run.seeds.latest() for stage in FIT_STAGES}
    own, counters = _rank_record(adapter, tracker, point, seeds), point.counters
    cause = "exception" if trainer.interrupted else None
    if not (cause or gather) and adapter.running and point.phase.inside_epoch and _interrupts_step(adapter):
        cause = "signal"
    records: Sequence[RankRecord | None]
    if gather:
        records = run.ranks.gather_on_first(own)
    elif adapter.running:
        # Ranks may differ on whether a validation by the clock is due, and must still find each other's records.
        by_clock = adapter.validates_by_time and point.phase is ResumePhase.VALIDATION
        phase = ResumePhase.STEP_END if by_clock else point.phase
        key = f"state/{phase.value}/{counters.epoch}/{counters.total_batches}"
        records = run.ranks.collect(key, own, 0.0 if trainer.interrupted else _PATIENCE)
    else:
        records = [own if rank == trainer.global_rank else None for rank in range(trainer.world_size)]
    _share_equal_states(records)
    if None in records and not trainer.interrupted and adapter.running and run.ranks.rank == 0:
        warnings.warn(
            f"Ranks {absent_ranks(records)} did not save this checkpoint with rank 0, so it lacks their random states."
            " Call `trainer.save_checkpoint` on every rank.",
            stacklevel=1,
        )
    fit = trainer.fit_loop
    reloaded = ("train", fit._last_train_dl_reload_epoch), ("val", fit.epoch_loop.val_loop._last_val_dl_reload_epoch)
    before_build = loader_hooks_of(adapter).before_build
    record = RunRecord(
        next=point.phase.value,
        epoch=counters.epoch,
        batch=counters.batch,
        finished=point.finished,
        total_batches=counters.total_batches,
        logged_steps=counters.logged_steps,
        accumulation=int(trainer.accumulate_grad_batches),
        built_in_epoch={stage: int(max(epoch, -1)) if adapter.reloads_every else -1 for stage, epoch in reloaded},
        before_build={stage: {"own_state": changes} for stage, changes in before_build.items()},
        interrupted_by=cause,
        seeds={stage: each.shared for stage, each in seeds.items()},
        seeds_version=seeds["train"].version,
        buffers=tracker.buffers.changed(point.buffers) if point.rewinds else {},
        ranks=list(records),
        steps=steps_record(adapter, tracker, point),
    )
    if unapplied := _unapplied_batches(adapter, counters.total_batches):
        record["unapplied_batches"] = unapplied
    return envelope.seal(record)


def _rank_record(adapter: Adapter, tracker: Tracker, point: ResumePoint, seeds: dict[str, RunSeeds]) -> RankRecord:
    runner, device, epoch = adapter.run.runners.get("train"), adapter.device, point.counters.epoch
    start = tracker.epoch_start if point.phase.inside_epoch else None
    next_epoch = None if point.phase.inside_epoch else epoch
    if point.finished:
        next_epoch = epoch + 1
    values = adapter.monitored_values.items()
    return RankRecord(
        seeds={stage: each.own for stage, each in seeds.items()},
        random=point.random.encode(device),
        epoch_random=start.random.encode(device) if start and tracker.epoch_drew else None,
        build_random=tracker.build_random and tracker.build_random.encode(device),
        generators=tracker.generators() if point.generators is None else point.generators,
        epoch_generators=(start and start.generators) or {},
        metrics={name: float(value) for name, value in values if torch.is_tensor(value) and value.numel() == 1},
        sums=[each.encode() for each in point.sums],
        metric_states={name: each.encode() for name, each in point.metrics.items()},
        outputs=tracker.filled_outputs() if start else [],
        loaders=runner.records(point.positions, next_epoch) if runner else [],
        steps=rank_steps_record(adapter, point),
    )


def _share_equal_states(records: Sequence[RankRecord | None]) -> None:
    """Makes equal random states one object, which a pickle holds once. Most ranks never draw from most generators."""
    known: dict[str, str] = {}
    for record in filter(None, records):
        for state in filter(None, (record["random"], record["epoch_random"], record["build_random"])):
            state["python"][1] = known.setdefault(state["python"][1], state["python"][1])
            state.update({name: known.setdefault(text, text) for name, text in state.items() if isinstance(text, str)})


def absent_ranks(records: Sequence[object]) -> list[int]:
    return [rank for rank, record in enumerate(records) if record is None]


def _interrupts_step(adapter: Adapter) -> bool:
    """Returns whether a training step is between two hooks or updating the weights, where only a signal can save."""
    batches = adapter.epoch_loop.batch_progress.current
    if adapter.running_hook == "training_step":
        manual_steps = adapter.epoch_loop.manual_optimization.optim_step_progress.total
        return manual_steps.ready > manual_steps.completed
    return batches.ready > batches.completed and adapter.running_hook in (None, "optimizer_step")


def _unapplied_batches(adapter: Adapter, total_batches: int) -> int:
    """Counts the batches whose gradients DeepSpeed held at that point. Its windows run on over epochs."""
    strategy = adapter.trainer.strategy
    if not isinstance(strategy, adapter.lightning.strategies.DeepSpeedStrategy):
        return 0
    since = adapter.counters().total_batches - total_batches
    return (getattr(strategy.model, "micro_steps", since) - since) % adapter.trainer.accumulate_grad_batches
