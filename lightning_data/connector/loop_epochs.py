"""Counts the epochs of a hand-written loop, and saves and restores how far it has come."""

from collections.abc import Generator
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any

import torch

from lightning_data.checkpoint import envelope, version_1
from lightning_data.checkpoint.format import FabricRecord
from lightning_data.connector.runner import SavedStage, StageRunner
from lightning_data.iteration.combined import CombinedIterator, StepBatch
from lightning_data.iteration.evaluation import timed
from lightning_data.iteration.opener import Opener
from lightning_data.loaders.position import Position
from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.loaders.reading import may_read_ahead
from lightning_data.order.keys import derive_seed
from lightning_data.randomness import generators
from lightning_data.ranks.base import Ranks

_PATIENCE = 15.0  # seconds in which no state arrives, after which rank 0 of a small job stops waiting


@dataclass
class _Iteration:
    """Notes how far one iteration over the loader has come."""

    epoch: int
    position: Position
    generators: dict[str, Any]  # as they were when it began
    batches: int = 0
    finished: bool = False


def ranks_that_may_differ(loader: PreparedLoader) -> Ranks:
    """Returns this rank alone if the steps follow from the order, so that a rank may iterate by itself."""
    return Ranks() if loader.dealt and loader.predictable else loader.context.ranks


class LoopEpochs:
    """Drives a runner that has one loader. Each iteration is an epoch, also one that the loop leaves early."""

    def __init__(self, runner: StageRunner, rank: int) -> None:
        self._runner, self._rank = runner, rank
        self._open: _Iteration | None = None  # the latest, until it has ended or another epoch is chosen
        self._stepping: _Iteration | None = None  # that gave the latest batch; one may run inside another
        self._loaded: tuple[FabricRecord, SavedStage] | None = None  # until an iteration has gone on from it
        self._chosen = False  # the loop sets its epochs itself
        self._common_epoch = -1  # the latest that was chosen or loaded, which all ranks are sure to have read
        self._compared: set[str] = set()  # the epochs whose mix it has shown to the other ranks
        self._latest_save = "", 0  # where `state_dict` was last called, and how often

    @property
    def _loader(self) -> PreparedLoader:
        return self._runner.loaders[0]

    def choose(self, epoch: int) -> None:
        if self._loader.dealt and (progress := self._loader.context.mix_progress) is not None:
            progress.forget_after(self._common_epoch)  # this rank may have looked at a batch by itself
        self._common_epoch = epoch
        self._runner.choose_epoch(epoch)
        self._open, self._stepping, self._chosen = None, None, True

    def train(self) -> Generator[StepBatch, None, None]:
        """Yields the steps of the next epoch, or the rest of a loaded one."""
        runner, stats, trains = self._runner, self._loader.context.stats, torch.is_grad_enabled()
        if self._open is not None:
            self._move_on("all" if self._open.finished else "a part")
        ranks, dropped = ranks_that_may_differ(self._loader) if trains else Ranks(), stats.dropped
        current, steps = self._begin(Opener(ranks))
        self._open = self._stepping = current
        if steps is not None:
            self._compare_mix(current.epoch)
            try:
                for step in timed(steps, runner.loaders):
                    current.position, current.batches, current.finished = step.positions[0], steps.number, step.last
                    self._stepping = current
                    yield step
            finally:
                runner.end_epoch(steps.close())
        self._stepping = None
        if self._open is current:
            self._move_on("all" if trains else "all, without gradients")
        if ranks.size > 1 and stats.dropped > dropped and not getattr(self._loader.loader, "drop_last", False):
            self._loader.context.warn(
                "dropped",
                f"Rank {ranks.rank} left at least {stats.dropped - dropped} samples of {self._loader.name} unread, to"
                ' end the epoch with the other ranks. To read everything, as in evaluation, pass `stage="val"`.',
                everywhere=True,
            )

    def _move_on(self, read: str) -> None:
        """Counts an epoch, and warns if another rank has ``read`` that one in another way. It waits for no rank."""
        context, epoch = self._loader.context, self._runner.epoch
        self._runner.choose_epoch(epoch + 1)
        self._open = None
        if not self._chosen and (context.ranks.tally(f"read/{context.salt}/{epoch}", read) or 1) > 1:
            context.warn(
                "epochs",
                f"Some ranks have iterated {context.name} more often than others, say to look at a batch. Each"
                " iteration is an epoch, so they now split different orders, and samples are repeated or missed. Call"
                " `loader.set_epoch(epoch)` before each epoch, on every rank.",
                everywhere=True,
            )

    def _compare_mix(self, epoch: int) -> None:
        """Warns if another rank has begun this epoch elsewhere in a `MixSampler`. It waits for no rank."""
        context = self._loader.context
        key = f"mix/{context.salt}/{self._chosen}/{epoch}"
        may_be_alone = key in self._compared or (self._chosen and epoch != self._common_epoch)
        if context.mix_progress is None or not self._loader.dealt or may_be_alone:
            return
        self._compared.add(key)
        start = derive_seed(str(context.mix_progress.record((epoch, 0), 0)))
        if (context.ranks.tally(key, str(start)) or 1) > 1:
            context.warn(
                "mix",
                f"The ranks have left an epoch of {context.name} at different steps, so its `MixSampler` now gives"
                " them different orders, and samples are repeated or missed. Let all ranks `break` at the same step."
                " If one rank looks at a batch, let it do so right before all call `set_epoch`.",
                everywhere=True,
            )

    def _begin(self, opener: Opener) -> tuple[_Iteration, CombinedIterator | None]:
        runner, epoch = self._runner, self._runner.epoch
        if self._loaded is None:
            return self._open_epoch(opener)
        record, saved = self._loaded
        goes_on = saved.inside_epoch and not saved.ends_epoch
        runner.catch_up()
        if goes_on and saved.epoch == epoch:
            begun = self._open_loaded_epoch(record, opener)
        elif goes_on and saved.epoch < epoch and self._loader.runs_on:
            # The loop left the saved epoch early, and this one starts where that left the stream.
            runner.choose_epoch(saved.epoch)
            alone = Opener(opener.ranks, together=False, look_ahead=False)
            back = 0 if record.get("read_ahead", True) else 1
            _, steps = self._open_loaded_epoch(record, alone, back)
            if steps.positions[0].readers is None or not (back or self._loader.is_endless):  # their states are exact
                next(steps, None)  # the last batch that that loop had read
            runner.end_epoch(steps.close())
            runner.choose_epoch(epoch)
            begun = self._open_epoch(opener)
        else:
            self._restore_generators(record["generators"])
            if saved.inside_epoch and saved.epoch == epoch:  # none of its batches is left
                runner.end_epoch(runner.start_positions())
                self._loaded = None
                return _Iteration(epoch, runner.starts[0], {}, record["batch"], finished=True), None
            begun = self._open_epoch(opener)
        self._loaded = None
        return begun

    def _open_epoch(self, opener: Opener, done: int = 0, back: int = 0) -> tuple[_Iteration, CombinedIterator]:
        runner, at_start = self._runner, generators.encode_all(self._loader.generators())
        runner.start_epoch(runner.epoch)
        positions = [at._replace(batches=max(at.batches - back, 0)) for at in runner.start_positions()]
        steps = runner.train(positions, opener, done=done)
        return _Iteration(runner.epoch, steps.positions[0], at_start, done), steps

    def _open_loaded_epoch(
        self, record: FabricRecord, opener: Opener, back: int = 0
    ) -> tuple[_Iteration, CombinedIterator]:
        """Opens the saved epoch, ``back`` batches before its position."""
        self._restore_generators(record["epoch_generators"])
        begun = self._open_epoch(opener, record["batch"], back)
        self._restore_generators(record["generators"])
        return begun

    def before_evaluation(self) -> None:
        """Takes from a loaded state what an evaluation pass needs, and tells the datasets an epoch that was chosen."""
        if self._loaded is not None:
            self._restore_generators(self._loaded[0]["generators"])
            self._loaded = None
        self._runner.start_epoch(self._runner.epoch, datasets=self._chosen)

    def state_dict(self) -> dict[str, Any]:
        loader, runner = self._loader, self._runner
        if self._loaded is not None:
            return envelope.seal({**self._loaded[0], "chosen_epoch": runner.epoch})
        now = self._stepping or _Iteration(runner.epoch, runner.starts[0].in_epoch(runner.epoch), {})
        (record,) = runner.records([now.position], now.epoch + 1 if now.finished else None)
        ranks: list[Any] = [(record, generators.encode_all(loader.generators()), now.generators)]
        if loader.context.stage == "train" and not record["is_global"]:
            ranks = self._collect(ranks[0], f"{loader.context.salt}/{now.epoch}/{now.batches}")
        loaders, states, at_start = map(list, zip(*(each or (None, None, None) for each in ranks), strict=True))
        progress = {"epoch": now.epoch, "batch": now.batches, "finished": now.finished}
        if loader.runs_on and not may_read_ahead(loader):
            progress["read_ahead"] = False
        return envelope.seal({**progress, "loaders": loaders, "generators": states, "epoch_generators": at_start})

    def _collect(self, own: Any, where: str) -> list[Any]:
        """Gives rank 0 each rank's part of the state. A loop may save several times at one step."""
        context, (before, count) = self._loader.context, self._latest_save
        self._latest_save = where, count + 1 if where == before else 1
        ranks = context.ranks.collect(f"{where}/{self._latest_save[1]}", own, _PATIENCE)
        if None in ranks and context.ranks.rank == 0:
            context.warn(
                "absent",
                f"Some ranks did not ask for the state of {context.name} with rank 0, so it lacks their places in the"
                " data. Call `state_dict()` on every rank, even if only rank 0 saves it.",
            )
        return ranks

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not isinstance(state, dict) or "loaders" not in state:
            raise ValueError(f"`load_state_dict` takes what a loader's `state_dict` has returned, not {brief(state)}.")
        stored: Any = envelope.unseal(state, "To start afresh, leave the loader out of the state that you load.")
        record = version_1.fabric_record(stored) if stored["version"] == 1 else stored
        own = self._own(record["loaders"])
        saved = SavedStage(
            records=[own or next(filter(None, record["loaders"]))],
            epoch=record["epoch"],
            inside_epoch=record["batch"] > 0,
            finished=record["finished"],
            borrowed=own is None,
            from_next_epoch=self._loader.context.options.resume_from_next_epoch,
            of_all_ranks=[[each] for each in record["loaders"] if each is not None],
        )
        self._runner.load(saved)
        self._common_epoch = saved.epoch
        self._runner.choose_epoch(record.get("chosen_epoch", saved.epoch))
        self._loaded, self._open, self._stepping = (record, saved), None, None

    def _own(self, by_rank: list[Any]) -> Any:
        return by_rank[self._rank] if self._rank < len(by_rank) else None

    def _restore_generators(self, by_rank: list[Any]) -> None:
        states: dict[str, Any] = self._own(by_rank) or next(filter(None, by_rank), {})
        self._loader.context.draws.restore(self._loader.generators(), states)
