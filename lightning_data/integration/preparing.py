"""`prepare_data`, the first point of a run at which its ranks exist."""

from typing import Any

from lightning_data.ranks.base import Ranks
from lightning_data.ranks.node import Node, on_node


class ConnectorMixin:
    """Over Lightning's connector, which still attaches the sources."""

    trainer: Any

    def prepare_data(self) -> None:
        """As Lightning's, whose barrier would hold a failing rank until the slowest is done."""
        trainer, api = self.trainer, self.trainer._api
        ranks = trainer._host.open().ranks if trainer.data_connector._running else Ranks()
        for owner, call in ((trainer.datamodule, api.call_datamodule), (trainer.lightning_module, api.call_module)):
            if owner is not None and api.is_overridden("prepare_data", owner):
                with ranks.together("`prepare_data`"):
                    if trainer.local_rank == 0 and (owner.prepare_data_per_node or trainer.node_rank == 0):
                        with on_node(Node()):
                            call(trainer, "prepare_data")
        if trainer.data_connector._running:
            trainer._host.remember_hooks()
            trainer._host.guard_setup()
            ranks.setting_up("`setup`")
