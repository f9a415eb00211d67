"""Finds a Lightning or Fabric strategy's ranks."""

import secrets
from datetime import timedelta
from typing import Any

import torch

from lightning_data.ranks.base import Ranks
from lightning_data.ranks.distributed import DistributedRanks, is_initialized
from lightning_data.ranks.through_strategy import StrategyRanks


def timeout_of(strategy: Any) -> timedelta | None:
    return getattr(strategy, "_timeout", None)  # the user's choice has no public name


def connect(strategy: Any) -> Ranks:
    """A collective."""
    size = getattr(strategy, "world_size", 1)
    if size == 1:
        return Ranks()
    if is_initialized() and torch.distributed.get_world_size() == size:
        return DistributedRanks(strategy.broadcast(secrets.token_hex(8)), timeout_of(strategy))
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
