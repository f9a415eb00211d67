"""`DataConnector`: owns the loaders of a Trainer's four stages, and the report on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol, get_args

from lightning_data.connector.checks import check_iterable
from lightning_data.connector.prepare import prepare_dataloader
from lightning_data.connector.run import Placement, Run
from lightning_data.loaders.context import Stage
from lightning_data.loaders.position import Position
from lightning_data.options import DataOptions
from lightning_data.ranks.base import Ranks
from lightning_data.report.table import Report


class Host(Protocol):
    """What the connector needs from a Trainer."""

    @property
    def current_epoch(self) -> int: ...

    def placement(self) -> Placement: ...

    def process(self, loader: Any) -> Any:
        """The strategy's last word on a loader."""


class DataConnector:
    """Made by the Trainer, and reached as ``trainer.data_connector``."""

    def __init__(self, options: DataOptions, host: Host) -> None:
        self._options, self._host = options, host
        self._run, self._running, self._reported = Run(options), False, False
        self._rows: dict[tuple[str, int], dict[str, Any]] = {}

    @property
    def options(self) -> DataOptions:
        return self._options

    def prepare_dataloader(self, dataloader: Any, stage: Stage = "train") -> Any:
        """This rank's share of a loader, for a loop of your own in a hook or callback. Every rank must call it.

        Args:
            dataloader: A loader, as the Trainer would take it.
            stage: "train" pads the ranks to equal length. "val", "test" and "predict" give each sample once.

        Example:
            >>> for batch in trainer.data_connector.prepare_dataloader(loader, "val"): ...
        """
        if stage not in get_args(Stage):
            raise ValueError(f"`stage={stage!r}` is not one of {', '.join(map(repr, get_args(Stage)))}.")
        run, epoch, name = self._run, self._host.current_epoch, "the loader passed to `prepare_dataloader`"
        seeds = run.seeds.of("train" if "train" in run.seeds.settled else stage, run.ranks)
        place, pad = self._host.placement(), stage == "train"
        context = run.context(stage, name, -1, place, pad=pad, own_loop=True, epoch=epoch, seeds=seeds)
        check_iterable(dataloader, context, "passed to `prepare_dataloader`")
        loader = prepare_dataloader(dataloader, context, self._host.process)
        loader.set_epoch(epoch)
        loader.seed_epoch(Position(epoch))
        loader.listeners.release()
        return loader.outer

    @contextmanager
    def _during(self, run: Run) -> Iterator[None]:
        outer = self._run, self._running, self._reported  # a hook may start a run within the run
        self._run, self._running, self._reported = run, True, False
        try:
            with run.scope:
                yield
        except BaseException:
            if not self._reported:
                self._report_run(Ranks())
            raise
        finally:
            run.ranks = Ranks()
            self._run, self._running, self._reported = outer if outer[1] else (run, False, True)

    def _report_run(self, ranks: Ranks) -> list[dict[str, Any]]:
        """A collective among ``ranks``."""
        rows = self._run.report(ranks, self._host.placement().rank if self._run.stats else 0)
        self._reported |= ranks is self._run.ranks
        self._record(rows)
        return rows

    def _record(self, rows: list[dict[str, Any]]) -> None:
        """A stage's rows replace those of its earlier runs."""
        stages = {row["stage"] for row in rows}
        kept = {key: row for key, row in self._rows.items() if key[0] not in stages}
        self._rows = kept | {(row["stage"], row["loader"]): row for row in rows}

    def _report(self) -> Report:
        if self._running and not self._reported:
            self._report_run(Ranks())
        order = sorted(self._rows, key=lambda key: (get_args(Stage).index(key[0]), key[1]))
        return Report(dict(self._rows[key]) for key in order)
