"""Makes the record of a run. Saving uses no collective, so it adds no way to hang."""

import inspect
import signal
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from lightning_data.checkpoint import envelope
from lightning_data.checkpoint.format import RankRecord, ResumePhase, RunRecord
from lightning_data.checkpoint.tracker import ResumePoint, Tracker
from lightning_data.loaders.context import Stage
from lightning_data.randomness.run_seeds import RunSeeds
from lightning_data.trainer.adapter import Adapter

_PATIENCE = 15.0  # seconds that rank 0 waits for the other ranks' states
_STAGES: tuple[Stage, ...] = ("train", "val")


def state_of(adapter: Adapter, tracker: Tracker, gather: bool = False) -> dict[str, Any]:
    """With ``gather`` it is a collective, and every rank gets the whole."""
    trainer, run, point = adapter.trainer, adapter.run, tracker.now()
    seeds = {str(stage): run.seeds.settled.get(stage) or run.seeds.latest() for stage in _STAGES}
    own, counters = _rank_record(adapter, tracker, point, seeds), point.counters
    cause = "exception" if trainer.interrupted else "signal" if _in_signal_handler() else None
    records: Sequence[RankRecord | None]
    if gather:
        records = run.ranks.gather(own)
    elif adapter.running:
        # Ranks may differ on whether a validation by the clock is due, and must still find each other's records.
        by_clock = adapter.validates_by_time and point.phase is ResumePhase.VALIDATION
        key = f"state/{(ResumePhase.STEP_END if by_clock else point.phase).value}/{counters.epoch}/{counters.total_batches}"
        records = run.ranks.collect(key, own, 0.0 if cause else _PATIENCE)
    else:
        records = [own if rank == trainer.global_rank else None for rank in range(trainer.world_size)]
    if None in records and not cause and adapter.running and run.ranks.rank == 0:
        warnings.warn(
            f"Ranks {absent_ranks(records)} did not save this checkpoint with rank 0, so it lacks their random states."
            " Call `trainer.save_checkpoint` on every rank.",
            stacklevel=1,
        )
    reloaded = adapter.reloaded_in().items()
    record = RunRecord(
        next=point.phase.value,
        epoch=counters.epoch,
        batch=counters.batch,
        finished=point.finished,
        total_batches=counters.total_batches,
        logged_steps=counters.logged_steps,
        accumulation=int(trainer.accumulate_grad_batches),
        built_in_epoch={stage: int(max(epoch, -1)) if adapter.reloads_every else -1 for stage, epoch in reloaded},
        before_build={stage: {"own_state": changes} for stage, changes in trainer._loader_hooks.before_build.items()},
        interrupted_by=cause,
        seeds={stage: each.shared for stage, each in seeds.items()},
        seeds_version=seeds["train"].version,
        buffers=tracker.buffers.changed(point.buffers) if point.rewinds else {},
        ranks=list(records),
    )
    if unapplied := adapter.unapplied_batches(counters.total_batches):
        record["unapplied_batches"] = unapplied
    return envelope.seal(record)


def _rank_record(adapter: Adapter, tracker: Tracker, point: ResumePoint, seeds: dict[str, RunSeeds]) -> RankRecord:
    runner, device, epoch = adapter.run.runners.get("train"), adapter.device, point.counters.epoch
    start = tracker.epoch_start if point.phase.inside_epoch else None
    between = point.finished or not point.phase.inside_epoch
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
        loaders=runner.records(point.positions, epoch + point.finished if between else None) if runner else [],
    )


def absent_ranks(records: Sequence[object]) -> list[int]:
    return [rank for rank, record in enumerate(records) if record is None]


def _in_signal_handler() -> bool:
    handlers = filter(callable, map(signal.getsignal, signal.valid_signals()))
    functions = (getattr(handler, "func", handler) for handler in handlers)
    codes = {getattr(f, "__code__", None) or getattr(type(f).__call__, "__code__", None) for f in functions}
    frame = inspect.currentframe()
    while frame is not None and frame.f_code not in codes:
        frame = frame.f_back
    return frame is not None
