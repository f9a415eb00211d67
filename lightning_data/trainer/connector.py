"""Defines a Trainer's `DataConnector`, which begins and ends its runs, and keeps the report on each stage's latest."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, get_args

from lightning_data.connector.checks import check_iterable, check_stage
from lightning_data.connector.connector import DataConnector
from lightning_data.connector.prepare import prepare_dataloader
from lightning_data.connector.runner import StageRunner
from lightning_data.loaders.context import Stage
from lightning_data.ranks.base import Ranks
from lightning_data.ranks.connect import connect
from lightning_data.report.table import Report
from lightning_data.trainer.adapter import Adapter
from lightning_data.trainer.run import Run


class TrainerConnector(DataConnector):
    """The class of ``trainer.data_connector``. Its ranks, seeds and epoch are the Trainer's."""

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(adapter.run.options)
        self._adapter, self._reported = adapter, False
        self._rows: dict[tuple[str, int], dict[str, Any]] = {}

    @property
    def _run(self) -> Run:
        return self._adapter.run

    def prepare_dataloader(self, dataloader: Any, stage: Stage = "train") -> Any:
        """Returns this rank's share of a loader, for a loop of your own in a hook or callback. Every rank must call it.

        The result is a copy of your loader, in the Trainer's current epoch.

        Args:
            dataloader: A loader, as the Trainer would take it.
            stage: "train" pads the ranks to equal length. "val", "test" and "predict" give each sample once.

        Example:
            >>> for batch in trainer.data_connector.prepare_dataloader(loader, "val"): ...
        """
        check_stage(stage)
        adapter, run = self._adapter, self._run
        epoch, name = adapter.trainer.current_epoch, "the loader passed to `prepare_dataloader`"
        seeds = run.seeds.of("train" if "train" in run.seeds.settled else stage, run.ranks)
        context = run.context(stage, name, -1, adapter.placement(), stage == "train", own_loop=True, seeds=seeds)
        check_iterable(dataloader, context, "passed to `prepare_dataloader`")
        runner = StageRunner([prepare_dataloader(dataloader, context, adapter.process, epoch=epoch)])
        runner.start_epoch(epoch)
        runner.seed_epoch(runner.start_positions())
        if not self._adapter.running:
            run.epoch_calls.close()
        return runner.loaders[0].outer

    def _gather_outputs(self, outputs: Any, dataloader_idx: int) -> Any:
        if (runner := self._run.evaluated) is None:
            raise RuntimeError(
                "`gather_outputs` needs a validation, test or prediction that has run in this process. Call it in a"
                " hook such as `on_validation_epoch_end`."
            )
        if self._adapter.running:
            return runner.gather_outputs(outputs, dataloader_idx, self._run.ranks)
        with closing(connect(self._adapter.trainer.strategy)) as ranks:  # the run's own have been closed
            if ranks.size < runner.loaders[0].context.replicas:
                raise RuntimeError(
                    "`gather_outputs` cannot reach the other ranks any more. Call it in a hook such as"
                    " `on_validation_epoch_end`."
                )
            return runner.gather_outputs(outputs, dataloader_idx, ranks)

    @contextmanager
    def _during(self, run: Run) -> Iterator[None]:
        adapter = self._adapter
        outer = adapter.run, adapter.running, self._reported  # a hook may start a run within the run
        adapter.run, adapter.running, self._reported = run, True, False
        try:
            with run.scope:
                yield
        except BaseException:
            if not self._reported:
                self._report_run(Ranks())
            raise
        finally:
            run.ranks = Ranks()
            adapter.run, adapter.running, self._reported = outer if outer[1] else (run, False, True)

    def _report_run(self, ranks: Ranks) -> list[dict[str, Any]]:
        """Makes and keeps the run's rows of the report. A collective among ``ranks``."""
        rows = self._run.report(ranks, self._adapter.placement().rank if self._run.stats else 0)
        self._reported |= ranks is self._run.ranks
        self._record(rows)
        return rows

    def _record(self, rows: list[dict[str, Any]]) -> None:
        """Keeps rows of the report, in place of those of their stages' earlier runs."""
        stages = {row["stage"] for row in rows}
        kept = {key: row for key, row in self._rows.items() if key[0] not in stages}
        self._rows = kept | {(row["stage"], row["loader"]): row for row in rows}

    def _report(self) -> Report:
        if self._adapter.running and not self._reported:
            self._report_run(Ranks())
        order = sorted(self._rows, key=lambda key: (get_args(Stage).index(key[0]), key[1]))
        return Report(dict(self._rows[key]) for key in order)
