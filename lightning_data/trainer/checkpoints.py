"""Puts our state into Lightning's checkpoints, and takes it out again."""

import copy
from itertools import islice
from typing import Any

from lightning_data.checkpoint import envelope, version_1
from lightning_data.checkpoint.format import RunRecord
from lightning_data.checkpoint.loaders import stored_mix
from lightning_data.loaders.samplers.mix_progress import is_format_2
from lightning_data.trainer.adapter import Adapter, adapter_of
from lightning_data.trainer.loops.epoch_loop import epoch_loop_of
from lightning_data.trainer.loops.fit_loop import fit_loop_of
from lightning_data.trainer.names import CheckpointsBase
from lightning_data.trainer.restorer import LoadedDataModule, TrainerRestorer
from lightning_data.trainer.saving import absent_ranks, state_of

_DISCARD = (
    f'To go on without the position in the data, load the file, `del checkpoint["loops"]["{envelope.KEY}"]`, and save'
    " it under another name."
)


class CheckpointsMixin(CheckpointsBase):
    _for_tuner = False
    _datamodule: LoadedDataModule | None = None

    def dump_checkpoint(self, weights_only: bool | None = None) -> dict[str, Any]:
        adapter = adapter_of(self.trainer)
        fit, stopper_states, state = fit_loop_of(adapter), epoch_loop_of(adapter).stopper_states, None
        if not weights_only and fit.restorer is not None:  # nothing has happened since it was loaded
            state = envelope.seal(fit.restorer.record)
        elif not weights_only and adapter.launching_fit:
            state = envelope.seal({"next": None})
        elif not weights_only:
            state = fit.final_state or (None if fit.tracker is None else state_of(adapter, fit.tracker))
        checkpoint = super().dump_checkpoint(weights_only)
        if state is not None and "loops" in checkpoint:
            checkpoint["loops"][envelope.KEY] = state
            if stopper_states and fit.tracker is not None and fit.tracker.inside_window():
                checkpoint["callbacks"].update(stopper_states)  # those validations will run again
        return checkpoint

    def restore(self, *args: Any, **kwargs: Any) -> None:
        """Restores the state from before the Tuner's trials, which does not count as a resume."""
        self._for_tuner = True
        try:
            super().restore(*args, **kwargs)
        finally:
            self._for_tuner = False

    def _restore_modules_and_callbacks(self, *args: Any, **kwargs: Any) -> None:
        adapter_of(self.trainer).run.ranks.setting_up(None)
        super()._restore_modules_and_callbacks(*args, **kwargs)
        if self.trainer.state.fn == "fit" and envelope.KEY in (loops := self._loaded_checkpoint.get("loops") or {}):
            _expect_old_mixes(adapter_of(self.trainer), envelope.unseal(loops[envelope.KEY], _DISCARD))

    def restore_datamodule(self) -> None:
        datamodule = adapter_of(self.trainer).datamodule
        state = self._loaded_checkpoint.get(type(datamodule).__qualname__) if datamodule is not None else None
        self._datamodule = None if state is None else LoadedDataModule(copy.deepcopy(state), dict(vars(datamodule)))
        super().restore_datamodule()

    def restore_loops(self) -> None:
        super().restore_loops()
        adapter, loops = adapter_of(self.trainer), self._loaded_checkpoint.get("loops")
        datamodule, self._datamodule = self._datamodule, None
        if self._for_tuner or self.trainer.state.fn != "fit" or not loops or not adapter.running:
            return
        if envelope.KEY not in loops:
            _warn_of_stock(adapter)
            return
        state: Any = envelope.unseal(loops[envelope.KEY], _DISCARD)
        if state["next"] is None:
            adapter.lightning.warn(
                "This checkpoint was saved by the process that launched the ranks, which knows nothing of their"
                " progress: it holds no position in the data, and training starts from the beginning. Save from inside"
                ' the ranks, with `ModelCheckpoint(every_n_train_steps=...)`, or use `strategy="ddp"`.'
            )
        elif adapter.epoch - state["epoch"] in (0, 1):  # or the user has set Lightning's epoch anew, for another run
            if state["version"] == 1:
                batches = adapter.epoch_loop.batch_progress.current
                validated = state["next"] == "step end" and batches.completed == state["batch"]
                state = version_1.run_record(state, after_validation=validated)
            _warn_of_losses(adapter, state)
            _warn_of_deepspeed(adapter, state)
            fit = fit_loop_of(adapter)
            fit.restorer = TrainerRestorer(fit, state, datamodule)


def _expect_old_mixes(adapter: Adapter, state: dict[str, Any]) -> None:
    """Gives mixes of format 2 their old lengths from the start, as ``configure_optimizers`` may plan on those."""
    for rank in islice(filter(None, state.get("ranks", ())), 1):
        for index, record in enumerate(rank["loaders"]):
            if is_format_2(stored_mix(record)):
                adapter.run.expect_format_2(index)


def _warn_of_stock(adapter: Adapter) -> None:
    batches: Any = adapter.epoch_loop.batch_progress
    epochs: Any = adapter.trainer.fit_loop.epoch_progress.current
    inside = batches.current.ready and not batches.is_last_batch and epochs.started > epochs.processed
    if inside and not adapter.trainer.fit_loop._combined_loader_states_to_load:  # else the loaders know their position
        adapter.lightning.warn(
            f"This checkpoint was saved by stock Lightning after {batches.current.processed} batches of an epoch, and"
            " its position in the data is unknown. The rest of the epoch starts from the loader's first batch, so some"
            " samples repeat and others are missed. Resume from an epoch's end to avoid that."
        )


def _warn_of_losses(adapter: Adapter, record: RunRecord) -> None:
    lost, cause = [], record["interrupted_by"]
    if cause:
        lost.append("the work of a step that was under way, which is run again and may already have changed the model")
    if absent := absent_ranks(record["ranks"]):
        lost.append(f"the random states and loader states of ranks {absent}, so dropout will differ there")
    if lost:
        signal = "on a signal, or during a weight update"
        how = {"exception": "on an exception", "signal": signal, None: "by only some of the ranks"}[cause]
        adapter.lightning.warn(
            f"This checkpoint was saved {how}. It keeps the position in the data, but could not keep"
            f" {', nor '.join(lost)}. For an exact resume, use one that every rank saved from a hook or"
            " `ModelCheckpoint`."
        )


def _warn_of_deepspeed(adapter: Adapter, record: RunRecord) -> None:
    if unapplied := record.get("unapplied_batches"):
        size = record["accumulation"]
        adapter.lightning.warn(
            f"This checkpoint was saved {unapplied} of {size} batches into one of DeepSpeed's accumulation windows,"
            " which run on from one epoch into the next. It keeps the position in the data, but not those gradients,"
            " so the weights will differ from those of an unbroken run. For exact resumes, make the number of batches"
            f" in an epoch a multiple of `accumulate_grad_batches={size}`, for example with `limit_train_batches`."
        )
