"""Tells which ranks share this machine. `share` asks here, since users call it without a Trainer."""

import os
import secrets
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache

import torch.distributed as dist

from lightning_data.ranks.distributed import is_initialized
from lightning_data.ranks.store import default_store
from lightning_data.ranks.topology import node_index


@dataclass
class Node:
    """One rank's view of its node."""

    name: str = ""  # the same on all local ranks, and on no other node or job
    ranks: int = 1
    rank: int = 0  # global, for messages
    calls: Counter[str] = field(default_factory=Counter)  # how often this rank has made each call of `share`
    over: threading.Event = field(default_factory=threading.Event)  # set when the run ends


# A context variable, because ranks can be threads of one process.
_node: ContextVar[Node | None] = ContextVar("node", default=None)


@contextmanager
def on_node(node: Node) -> Iterator[None]:
    token = _node.set(node)
    try:
        yield
    finally:
        _node.reset(token)
        node.over.set()


def current_node() -> Node:
    if node := _node.get():
        return node
    if is_initialized():
        return _launched_node(default_store().compare_set("lightning_data/job", "", secrets.token_hex(8)).decode())
    return Node()


def ranks_on_this_node(world_size: int) -> int:
    """Returns their number as the launcher gives it. Without its word, every rank may be on this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size))


@cache
def _launched_node(job: str) -> Node:
    """Describes the node outside a Trainer."""
    return Node(f"{job}/{node_index()}", ranks_on_this_node(dist.get_world_size()), dist.get_rank())
