"""Writes what a checkpoint holds for ``skip_steps`` and `batches_at`."""

import math
from numbers import Integral
from typing import Any

from lightning_data.checkpoint.format import DrawsRecord, RankStepsRecord, ResumePhase, StepsRecord
from lightning_data.checkpoint.tracker import ResumePoint, Tracker
from lightning_data.loaders.indexed.loader import IndexedLoader
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.loaders.seeds import EpochSeeds
from lightning_data.trainer.adapter import Adapter
from lightning_data.trainer.steps.numbers import dataset_numbers, numbers_in, sampler_digest, samplers_of
from lightning_data.trainer.steps.skipping import chooses_own_steps

_OPTIONS = ("threads", "max_bad_samples", "seed_dataset_generators")  # those that bear on what a batch holds


def steps_record(adapter: Adapter, tracker: Tracker, point: ResumePoint) -> StepsRecord:
    trainer, run, log = adapter.trainer, adapter.run, tracker.steps
    runner, begun = run.runners.get("train"), point.phase.inside_epoch and not point.finished
    epoch = point.counters.epoch + (1 if point.finished else 0)
    limit = trainer.fit_loop.max_batches
    if isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches == 1.0:
        limit = math.inf  # the next epoch may be longer
    elif isinstance(trainer.limit_train_batches, int):
        limit = trainer.limit_train_batches
    return StepsRecord(
        step=point.counters.optimizer_steps,
        skips=log.encode_skips(),
        planned_skips=list(map(list, run.options.skip_steps.items())),
        origin=log.origin.encode() if begun and log.origin else None,
        accumulation=None if chooses_own_steps(adapter) else _accumulation(adapter, epoch, begun),
        limit=None if limit == math.inf else int(limit),
        mode=runner.mode.name if runner else "",
        split=bool(adapter.placement().split),
        overfit=any(loader.context.overfit for loader in runner.loaders) if runner else False,
        options={name: getattr(run.options, name) for name in _OPTIONS},
        unseen=[] if begun else _still_to_run(adapter, point, epoch),
    )


def _accumulation(adapter: Adapter, epoch: int, begun: bool) -> int:
    schedulers = [each for each in adapter.callbacks if isinstance(each, adapter.lightning.AccumulationScheduler)]
    if schedulers and not begun:
        return int(schedulers[-1].get_accumulate_grad_batches(epoch))
    return int(adapter.trainer.accumulate_grad_batches)


def _still_to_run(adapter: Adapter, point: ResumePoint, epoch: int) -> list[str]:
    """Names what may change the data between a point and the first batch of the epoch that has yet to begin."""
    hooks = ["on_train_epoch_start"]
    if point.phase is not ResumePhase.EPOCH:
        hooks.append("on_train_epoch_end")
    found = [f"`{type(owner).__name__}.{hook}`" for hook in hooks for owner in adapter.users_owners(hook)]
    if 0 < adapter.reloads_every <= epoch - adapter.trainer.fit_loop._last_train_dl_reload_epoch:
        found.append("a reload of the loaders")
    runners = adapter.run.runners
    if point.phase is ResumePhase.VALIDATION and "train" in runners and "val" in runners:
        training = set(map(id, runners["train"].generators().values()))
        if not training.isdisjoint(map(id, runners["val"].generators().values())):
            found.append("a validation that shares a random generator with training")
    return found


def rank_steps_record(adapter: Adapter, point: ResumePoint) -> RankStepsRecord:
    loaders = runner.loaders if (runner := adapter.run.runners.get("train")) else []
    draws = [_draws(loader, at.seeds) for loader, at in zip(loaders, point.positions, strict=False)]
    return RankStepsRecord(replica=adapter.placement().rank, loaders=draws)


def _draws(loader: PreparedLoader, seeds: EpochSeeds) -> DrawsRecord | None:
    if not isinstance(loader, IndexedLoader) or not loader.predictable:
        return None
    watch = loader.context.epoch_calls
    calls = map(watch.of_user, [loader.passes, *samplers_of(loader)])
    given: list[Any] = [next(iter([*call[0], *call[1].values()]), None) if call else None for call in calls]
    return DrawsRecord(
        length=loader.length(),
        seed=seeds.seed,
        dataset_digests=dict(seeds.dataset_digests),
        sampler_digest=sampler_digest(seeds),
        sampler_epochs=[int(each) if isinstance(each, Integral) else None for each in given],
        sampler_numbers=numbers_in(samplers_of(loader)),
        dataset_numbers=dataset_numbers(loader),
        own_epochs=sum(bool(watch.of_user(part) or watch.is_left_alone(part)) for part in loader.listeners.parts),
    )
