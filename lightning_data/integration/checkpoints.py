"""Writes our state into checkpoints and reads it back. Saving uses no collective, so it adds no way to hang."""

import inspect
import signal
import warnings
from typing import Any

import torch

from lightning_data.connector import state as envelope
from lightning_data.integration.host import run_of
from lightning_data.integration.metric_states import encode_states
from lightning_data.integration.progress import Mark, Next, Progress
from lightning_data.integration.resuming import Resume
from lightning_data.loaders import stored

_PATIENCE = 15.0  # seconds that rank 0 waits for the other ranks' states
_DISCARD = (
    f'To go on without the position in the data, load the file, `del checkpoint["loops"]["{envelope.KEY}"]`, and save'
    " it under another name."
)


def state_of(trainer: Any, gather: bool = False) -> dict[str, Any]:
    """With ``gather`` it is a collective, and every rank gets the whole."""
    progress: Progress = trainer.fit_loop.progress
    run, mark = run_of(trainer), progress.now()
    own = _rank_record(trainer, progress, mark)
    cause = "exception" if trainer.interrupted else "signal" if _in_signal_handler() else None
    if gather:
        records: list[Any] = run.ranks.gather(own)
    elif trainer.data_connector._running:
        key = f"state/{mark.next.value}/{mark.epoch}/{mark.total_batches}"
        records = run.ranks.collect(key, own, 0.0 if cause else _PATIENCE)
    else:
        records = [own if rank == trainer.global_rank else None for rank in range(trainer.world_size)]
    if None in records and not cause and trainer.data_connector._running and run.ranks.rank == 0:
        warnings.warn(
            f"Ranks {_absent(records)} did not save this checkpoint with rank 0, so it lacks their random states. Call"
            " `trainer.save_checkpoint` on every rank.",
            stacklevel=1,
        )
    fit = trainer.fit_loop
    built = fit._last_train_dl_reload_epoch, fit.epoch_loop.val_loop._last_val_dl_reload_epoch
    if not trainer.reload_dataloaders_every_n_epochs:
        built = -1, -1
    return envelope.seal(
        {
            "next": mark.next.value,
            "epoch": mark.epoch,
            "batch": mark.batch,
            "finished": mark.finished,
            "total_batches": mark.total_batches,
            "logged_steps": mark.logged_steps,
            "built_in_epoch": {stage: max(epoch, -1) for stage, epoch in zip(("train", "val"), built, strict=True)},
            "interrupted_by": cause,
            "seed": run.seeds and run.seeds[0],
            "buffers": mark.buffers.changed() if mark.buffers else {},
            "ranks": records,
        }
    )


def _rank_record(trainer: Any, progress: Progress, mark: Mark) -> dict[str, Any]:
    run, device = run_of(trainer), trainer.strategy.root_device
    feeds = run.feeds.get("train", [])
    metrics = trainer._logger_connector._callback_metrics  # the public property would compute, which is a collective
    inside = mark.next not in (Next.EPOCH, Next.EPOCH_END)
    randoms = {
        "random": mark.random,
        "epoch_random": progress.epoch_random if inside else None,
        "build_random": progress.build_random,
    }
    return {
        "seed": run.seeds and run.seeds[1],
        **{name: random and random.encode(device) for name, random in randoms.items()},
        "metrics": {
            name: float(value) for name, value in metrics.items() if torch.is_tensor(value) and value.numel() == 1
        },
        "sums": [each.encode() for each in mark.sums],
        "metric_states": encode_states(mark.metric_states or {}),
        "loaders": [
            stored.store(feed, position, mark.epoch + mark.finished)
            for feed, position in zip(feeds, mark.positions, strict=False)
        ],
    }


def _absent(records: list[Any]) -> list[int]:
    return [rank for rank, record in enumerate(records) if record is None]


def _in_signal_handler() -> bool:
    handlers = filter(callable, map(signal.getsignal, signal.valid_signals()))
    functions = (getattr(handler, "func", handler) for handler in handlers)
    codes = {getattr(f, "__code__", None) or getattr(type(f).__call__, "__code__", None) for f in functions}
    frame = inspect.currentframe()
    while frame is not None and frame.f_code not in codes:
        frame = frame.f_back
    return frame is not None


class CheckpointsMixin:
    trainer: Any
    _loaded_checkpoint: dict[str, Any]
    _for_tuner = False

    def dump_checkpoint(self, weights_only: bool | None = None) -> dict[str, Any]:
        fit = self.trainer.fit_loop
        if weights_only:
            state = None
        elif fit.resume is not None:  # nothing has happened since it was loaded
            state = envelope.seal(fit.resume.state)
        else:
            state = fit.progress.final or (state_of(self.trainer) if fit.fitting else None)
        checkpoint: dict[str, Any] = super().dump_checkpoint(weights_only)  # type: ignore[misc]
        if state is None and not weights_only and self.trainer._launching_fit:
            state = envelope.seal({"next": None})
        if state is not None and "loops" in checkpoint:
            checkpoint["loops"][envelope.KEY] = state
        return checkpoint

    def restore(self, *args: Any, **kwargs: Any) -> None:
        """The Tuner's way back from its trials, which is no resume."""
        self._for_tuner = True
        try:
            super().restore(*args, **kwargs)  # type: ignore[misc]
        finally:
            self._for_tuner = False

    def _restore_modules_and_callbacks(self, *args: Any, **kwargs: Any) -> None:
        trainer, run = self.trainer, run_of(self.trainer)
        run.ranks.setting_up(None)
        super()._restore_modules_and_callbacks(*args, **kwargs)  # type: ignore[misc]
        overrides = trainer._api.is_overridden
        if self._loaded_checkpoint and (
            overrides("load_state_dict", trainer.datamodule)
            or overrides("on_load_checkpoint", trainer.lightning_module)
        ):
            for memory in run.hooks.values():  # what `setup` asked for was built before this state came back
                memory.forget()

    def restore_loops(self) -> None:
        super().restore_loops()  # type: ignore[misc]
        trainer, loops = self.trainer, self._loaded_checkpoint.get("loops")
        if self._for_tuner or trainer.state.fn != "fit" or not loops or not trainer.data_connector._running:
            return
        if envelope.KEY not in loops:
            _warn_of_stock(trainer)
            return
        state = envelope.unseal(loops[envelope.KEY], _DISCARD)
        if state["next"] is None:
            trainer._api.warn(
                "This checkpoint was saved by the process that launched the ranks, which knows nothing of their"
                " progress: it holds no position in the data, and training starts from the beginning. Save from inside"
                ' the ranks, with `ModelCheckpoint(every_n_train_steps=...)`, or use `strategy="ddp"`.'
            )
            return
        if trainer.fit_loop.epoch_progress.current.processed - state["epoch"] not in (0, 1):
            return  # the user has set Lightning's epoch anew, so our position is that of another run
        _warn_of_losses(trainer, state)
        trainer.fit_loop.resume = Resume(trainer, state)


def _warn_of_stock(trainer: Any) -> None:
    fit = trainer.fit_loop
    batches, epochs = fit.epoch_loop.batch_progress, fit.epoch_progress.current
    if batches.current.ready and not batches.is_last_batch and epochs.started > epochs.processed:
        if not fit._combined_loader_states_to_load:  # else the loaders know their position themselves
            trainer._api.warn(
                f"This checkpoint was saved by stock Lightning after {batches.current.processed} batches of an epoch,"
                " and its position in the data is unknown. The rest of the epoch starts from the loader's first batch,"
                " so some samples repeat and others are missed. Resume from an epoch's end to avoid that."
            )


def _warn_of_losses(trainer: Any, state: dict[str, Any]) -> None:
    lost = []
    if state["interrupted_by"]:
        lost.append("the work of a step that was under way, which is run again and may already have changed the model")
    if absent := _absent(state["ranks"]):
        lost.append(f"the random states and loader states of ranks {absent}, so dropout will differ there")
    if lost:
        how = {"exception": "on an exception", "signal": "on a signal", None: "by only some of the ranks"}[
            state["interrupted_by"]
        ]
        trainer._api.warn(
            f"This checkpoint was saved {how}. It keeps the position in the data, but could not keep"
            f" {', nor '.join(lost)}. For an exact resume, use one that every rank saved from a hook or"
            " `ModelCheckpoint`."
        )
