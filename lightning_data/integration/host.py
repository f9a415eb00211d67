"""Opens and closes a run inside a rank, and answers the connector's questions about the Trainer."""

import secrets
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from lightning_data.connector.run import Run
from lightning_data.connector.slow import watching_waits
from lightning_data.connector.sources import HookMemory
from lightning_data.loaders.context import Context, Stage
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.overrides import override_method
from lightning_data.ranks.base import Ranks
from lightning_data.ranks.distributed import DistributedRanks, is_initialized
from lightning_data.ranks.node import Node, on_node
from lightning_data.ranks.through_strategy import StrategyRanks

_HOOKS = ("train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader")


def run_of(trainer: Any) -> Run:
    run: Run = trainer.data_connector._run
    return run


def connect(strategy: Any) -> Ranks:
    """A collective."""
    size = getattr(strategy, "world_size", 1)
    if size == 1:
        return Ranks()
    if is_initialized() and torch.distributed.get_world_size() == size:
        return DistributedRanks(getattr(strategy, "_timeout", None))  # the user's choice has no public name
    if strategy.all_gather(torch.zeros(1, dtype=torch.int32)).numel() < size:
        return Ranks()  # the other ranks were never started, as in a test of a strategy
    return StrategyRanks(strategy.global_rank, size, strategy.all_gather)


def data_parallel_place(strategy: Any, distributed: bool) -> tuple[int, int]:
    """Rank and number of replicas. A strategy that drives several devices from one process splits nothing."""
    kwargs = getattr(strategy, "distributed_sampler_kwargs", None)
    size = getattr(strategy, "world_size", 1)
    if not kwargs or not (distributed or size > 1):
        return (strategy.global_rank, size) if size > 1 else (0, 1)
    return kwargs.get("rank", strategy.global_rank), kwargs.get("num_replicas", size)


_last_fit: list[int] = []  # the seed and a digest of the generator's state when it began


def _note_fit() -> None:
    """Seeds are read and never drawn, so a second Trainer repeats the first one's draws. Stock's would go on."""
    before, _last_fit[:] = list(_last_fit), (torch.initial_seed(), fingerprint(torch.get_rng_state()))
    if before and before[0] == _last_fit[0] and before != _last_fit:
        warnings.warn(
            "This `fit` has the seed of the one before it, so its loaders shuffle and augment in the same way."
            " For new draws in each round, call `seed_everything(...)` with a new number before it.",
            stacklevel=1,
        )


class Host:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._repeat = 0
        self._launch_seed: int | None = None
        self._reset_seed: int | None = None
        self.processing = True

    def before_launch(self, method: str, resuming: bool) -> None:
        # Test-time augmentation calls these again for new draws. Before the launch, a draw is the same on any devices.
        self._repeat = int(torch.randint(2**31, (), device="cpu")) if method in ("test", "predict") else 0
        first, self._launch_seed = self._launch_seed is None, torch.initial_seed()
        if method == "fit" and first and not resuming:
            _note_fit()

    def open(self) -> Run:
        """Once the ranks exist. What it sets up ends with the run's scope."""
        trainer, run = self._trainer, run_of(self._trainer)
        self._reset_seed = torch.initial_seed()
        ranks = run.ranks = connect(trainer.strategy)
        run.scope.callback(ranks.close)
        run.scope.callback(run.release)
        run.scope.enter_context(ranks.watching())
        run.local_ranks = max(ranks.size // max(trainer.num_nodes, 1), 1)
        job, run.repeat = ranks.broadcast((secrets.token_hex(8), self._repeat))
        run.scope.enter_context(on_node(Node(f"{job}/{trainer.node_rank}", run.local_ranks, ranks.rank)))
        timeout = getattr(trainer.strategy, "_timeout", None)
        run.scope.enter_context(watching_waits(run.all_feeds, timeout and timeout.total_seconds()))
        return run

    def remember_hooks(self) -> None:
        trainer, run = self._trainer, run_of(self._trainer)
        owner = trainer.lightning_module if trainer.datamodule is None else trainer.datamodule
        running: list[str] = []
        for name in _HOOKS:
            if trainer._api.is_overridden(name, owner):
                run.hooks[name] = HookMemory(owner, name, running)
                run.scope.enter_context(override_method(owner, name, run.hooks[name]))

    def guard_setup(self) -> None:
        """Ranks without a store learn of a failure only in a collective, so each `setup` ends with one."""
        trainer, run = self._trainer, run_of(self._trainer)

        def together(guard: ExitStack, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            guard.close()  # a later call is the user's own, maybe on one rank alone
            with run.ranks.together("`setup`"):
                return hook(*args, **kwargs)

        for owner in (trainer.datamodule, trainer.lightning_module):
            if isinstance(run.ranks, StrategyRanks) and trainer._api.is_overridden("setup", owner):
                guard = run.scope.enter_context(ExitStack())
                guard.enter_context(override_method(owner, "setup", partial(together, guard)))

    def ready(self) -> Run:
        """A collective, before a loader is prepared."""
        trainer, run = self._trainer, run_of(self._trainer)
        chosen = trainer._accelerator_connector  # holds `use_distributed_sampler`
        run.rank, run.replicas = data_parallel_place(trainer.strategy, chosen.is_distributed)
        run.split = chosen.use_distributed_sampler and (run.replicas == 1 or bool(trainer.distributed_sampler_kwargs))
        if run.seeds is None:
            own = self.own_seed()
            run.seeds = run.ranks.broadcast(own), own
        return run

    def own_seed(self) -> int:
        """The latest that the user set, ignoring DDP's reset, which one device does not make."""
        seed = torch.initial_seed()
        return self._launch_seed if seed == self._reset_seed and self._launch_seed is not None else seed

    def loose_context(self, stage: Stage) -> Context:
        epoch = self._trainer.current_epoch
        return self.ready().context(
            stage, "the loader passed to `prepare_dataloader`", -1, pad=stage == "train", epoch=epoch
        )

    def process(self, loader: Any) -> Any:
        if not self.processing:
            return loader
        self._trainer._api.seed_workers(loader, self._trainer.global_rank)
        return self._trainer.strategy.process_dataloader(loader)
