"""`DataConnector`: owns the loaders of a Trainer's four stages."""

from typing import Any, Protocol, get_args

from lightning_data.connector.checks import check_iterable
from lightning_data.connector.prepare import prepare_dataloader
from lightning_data.connector.report import Report
from lightning_data.connector.run import Run
from lightning_data.loaders.context import Context, Stage
from lightning_data.loaders.feed import Feed
from lightning_data.options import DataOptions
from lightning_data.ranks.base import Ranks


class Host(Protocol):
    """What the connector needs from a Trainer."""

    def loose_context(self, stage: Stage) -> Context:
        """For a loader that the Trainer's loops will not read."""

    def process(self, loader: Any) -> Any:
        """The strategy's last word on a loader."""


class DataConnector:
    """Made by the Trainer, and reached as ``trainer.data_connector``."""

    def __init__(self, options: DataOptions, host: Host) -> None:
        self._options, self._host = options, host
        self._run = Run(options)
        self._running = False
        self._rows: dict[tuple[str, int], dict[str, Any]] = {}

    @property
    def options(self) -> DataOptions:
        return self._options

    def prepare_dataloader(self, dataloader: Any, stage: Stage = "train") -> Any:
        """This rank's share of a loader, for a loop of your own in a hook or callback. Every rank must call it.

        ``stage`` is "train", "val", "test" or "predict". For "train", ranks are padded to equal length; otherwise
        they get each sample once.
        """
        if stage not in get_args(Stage):
            raise ValueError(f"`stage={stage!r}` is not one of {', '.join(map(repr, get_args(Stage)))}.")
        context = self._host.loose_context(stage)
        check_iterable(dataloader, context, "passed to `prepare_dataloader`")
        feed = self._feed(dataloader, context)
        feed.set_epoch(context.epoch)
        feed.prepare_pass(0)
        return feed.outer

    def _feed(self, loader: Any, context: Context) -> Feed:
        return prepare_dataloader(loader, context, self._host.process)

    def _record(self, rows: list[dict[str, Any]]) -> None:
        """A stage's rows replace those of its earlier runs."""
        stages = {row["stage"] for row in rows}
        kept = {key: row for key, row in self._rows.items() if key[0] not in stages}
        self._rows = kept | {(row["stage"], row["loader"]): row for row in rows}

    def _report(self) -> Report:
        if self._running and self._run.rows is None:
            self._record(self._run.report(Ranks()))
        return Report(
            dict(self._rows[key]) for key in sorted(self._rows, key=lambda k: (get_args(Stage).index(k[0]), k[1]))
        )
