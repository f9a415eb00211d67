"""Connects the ranks of a process group, or of a Lightning or Fabric strategy."""

import secrets
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_data.order.keys import derive_seed
from lightning_data.ranks.base import Ranks
from lightning_data.ranks.distributed import DistributedRanks, is_initialized
from lightning_data.ranks.polling import poll
from lightning_data.ranks.store import default_store
from lightning_data.ranks.through_strategy import StrategyRanks
from lightning_data.ranks.topology import children_of


def timeout_of(strategy: Any) -> timedelta | None:
    return getattr(strategy, "_timeout", None)  # the user's choice has no public name


def connect(strategy: Any) -> Ranks:
    """Returns the ranks that a strategy has started. A collective."""
    size = getattr(strategy, "world_size", 1)
    if size == 1:
        return Ranks()
    if is_initialized() and dist.get_world_size() == size:
        return DistributedRanks(strategy.broadcast(secrets.token_hex(8)), timeout_of(strategy))
    if strategy.all_gather(torch.zeros(1, dtype=torch.int32)).numel() < size:
        return Ranks()  # the other ranks were never started, as in a test of a strategy
    return StrategyRanks(strategy.global_rank, size, strategy.all_gather)


def connect_group(process_group: "dist.ProcessGroup | None") -> Ranks:
    """Returns the ranks of a process group, by default of the world if there is one. A collective of its members."""
    if process_group is None and not is_initialized():
        return Ranks()
    if dist.get_rank(process_group) < 0:
        raise ValueError(
            f"Rank {dist.get_rank()} is not a member of the `process_group` that it passed."
            " On each rank, pass the group that this rank belongs to."
        )
    if dist.get_world_size(process_group) == 1:
        return Ranks()
    members = dist.get_process_group_ranks(process_group or dist.group.WORLD)
    return DistributedRanks(_agree_on_name(members), group=process_group)


def _agree_on_name(members: list[int]) -> str:
    """Returns a random name that the first member makes, and that is handed down a tree through the store.

    Each asks under a random key, so nothing that an earlier call or a restarted job left there passes for the answer.
    """
    store = dist.PrefixStore(f"lightning_data/naming/{derive_seed(*members)}", default_store())
    token, patience = secrets.token_hex(8), dist.default_pg_timeout.total_seconds()
    own, name = members.index(dist.get_rank()), token
    children = children_of(own, len(members))

    def wait_until(ready: Callable[[], bool]) -> None:
        if not poll(ready, patience, len(members)):
            raise TimeoutError(f"Not all of the ranks {members} came to prepare their loaders within {patience:.0f} s.")

    def answer_children() -> bool:
        for child in children:
            if store.check([f"question/{child}"]):
                store.set(store.get(f"question/{child}").decode(), name)
        return store.check([f"{name}/{child}" for child in children])

    if own:
        store.set(f"question/{own}", token)
        wait_until(lambda: store.check([token]))
        name = store.get(token).decode()
        store.set(f"{name}/{own}", "")
    if children:
        wait_until(answer_children)
    return name


def data_parallel_place(strategy: Any, distributed: bool) -> tuple[int, int]:
    """Returns the data-parallel rank and size. They are 0 and 1 if one process drives all of the devices."""
    kwargs = getattr(strategy, "distributed_sampler_kwargs", None)
    size = getattr(strategy, "world_size", 1)
    if not kwargs or not (distributed or size > 1):
        return (strategy.global_rank, size) if size > 1 else (0, 1)
    return kwargs.get("rank", strategy.global_rank), kwargs.get("num_replicas", size)
