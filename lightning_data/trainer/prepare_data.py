"""Opens a run in ``prepare_data``, the first point at which its ranks exist."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning_data.objects.overrides import override_method
from lightning_data.ranks.base import Ranks
from lightning_data.ranks.connect import connect, timeout_of
from lightning_data.ranks.node import Node, on_node
from lightning_data.ranks.through_strategy import StrategyRanks
from lightning_data.trainer.adapter import Adapter, adapter_of
from lightning_data.trainer.loader_hooks import loader_hooks_of
from lightning_data.trainer.names import ConnectorBase
from lightning_data.trainer.preemption import preemption_of
from lightning_data.trainer.transfer import open_feed


class PrepareDataMixin(ConnectorBase):
    """Extends Lightning's data connector, which still attaches the loaders' sources."""

    def prepare_data(self) -> None:
        """Calls the user's hooks as Lightning does, without the barrier that would hold a failing rank."""
        trainer, adapter = self.trainer, adapter_of(self.trainer)
        lightning, run = adapter.lightning, adapter.run
        if adapter.running:
            timeout = timeout_of(trainer.strategy)
            seconds = timeout.total_seconds() if timeout else None
            run.open(connect(trainer.strategy), trainer.num_nodes, trainer.node_rank, seconds)
            preemption_of(adapter).open()
            run.feed = open_feed(adapter)
            adapter.setup_scope.enter_context(run.seeds.noting())
            if trainer.state.fn == "fit":
                loader_hooks_of(adapter).watch_datasets()
        ranks = run.ranks if adapter.running else Ranks()
        for owner, call in ((adapter.datamodule, lightning.call_datamodule), (adapter.module, lightning.call_module)):
            if owner is not None and lightning.is_overridden("prepare_data", owner):
                with ranks.together("`prepare_data`"):
                    if trainer.local_rank == 0 and (owner.prepare_data_per_node or trainer.node_rank == 0):
                        with on_node(Node()):
                            call(trainer, "prepare_data")
        if isinstance(ranks, StrategyRanks):
            _guard_setup(adapter)
        ranks.setting_up("`setup`")


def _guard_setup(adapter: Adapter) -> None:
    """Ends each `setup` hook with a collective, since ranks without a store learn of a failure only in one."""

    def together(guard: ExitStack, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        guard.close()  # a later call is the user's own, maybe on one rank alone
        with adapter.run.ranks.together("`setup`"):
            return hook(*args, **kwargs)

    for owner in (adapter.datamodule, adapter.module):
        if adapter.lightning.is_overridden("setup", owner):
            guard = adapter.run.scope.enter_context(ExitStack())
            guard.enter_context(override_method(owner, "setup", partial(together, guard)))
