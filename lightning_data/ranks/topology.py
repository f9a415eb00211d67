"""Builds the ranks' tree, and keeps it for the next run. Each rank asks the store a fixed number of questions.

One rank of each node is its hub, to which the node's other ranks link. The hubs are numbered from rank 0's, and each
links to its parent and its children, which follow from its number.
"""

import os
import socket
import sys
from collections.abc import Hashable
from contextlib import ExitStack

import torch.distributed as dist

from lightning_data.ranks.gloo_link import GlooLink
from lightning_data.ranks.local_link import accept_locally, connect_locally, listen_locally
from lightning_data.ranks.network import reachable_interface
from lightning_data.ranks.store_exchange import StoreExchange
from lightning_data.ranks.tree import Tree

_BRANCHES = 4

_kept: dict[Hashable, Tree] = {}  # for each group, a tree that no run is using


def parent_of(number: int) -> int:
    return (number - 1) // _BRANCHES


def children_of(number: int, count: int) -> range:
    return range(number * _BRANCHES + 1, min((number + 1) * _BRANCHES + 1, count))


def node_index() -> str:
    """Returns the number that the launcher has given this node."""
    return os.environ.get("GROUP_RANK", os.environ.get("NODE_RANK", "0"))


def keep_tree(group: Hashable, tree: Tree) -> None:
    """Offers a tree that is in no collective to the next `take_tree` for that group."""
    if not tree.closed:
        if group in _kept:
            _kept[group].close()
        _kept[group] = tree


def take_tree(group: Hashable, name: str, store: "dist.Store", exchange: StoreExchange, timeout: float) -> Tree:
    """Returns the tree that all ranks have kept, or else a new one of this name. A collective."""
    kept, tree = _kept.pop(group, None), Tree(name, exchange.rank, timeout)
    with ExitStack() as on_failure, ExitStack() as stack:
        on_failure.callback(lambda: tree.close())
        listener = stack.enter_context(listen_locally(exchange.size)) if sys.platform == "linux" else None
        if listener is not None and tree.rank == 0:  # before the others can, so that rank 0 is a hub
            _hub_of_node(store, listener)
        if len(exchange.gather("kept", kept and kept.name)) == 1 and kept is not None:
            tree = kept
        else:
            if kept is not None:
                kept.close()
            _link(tree, listener, store, exchange)
        tree.all_reduce_max([])  # the store's rank must not leave while others still ask it
        on_failure.pop_all()
    return tree


def _hub_of_node(store: "dist.Store", listener: socket.socket) -> bytes:
    """Returns the address of the first rank on this node that has asked."""
    own = listener.getsockname().hex()
    return bytes.fromhex(store.compare_set(f"node/{socket.gethostname()}/{node_index()}", "", own).decode())


def _link(tree: Tree, listener: socket.socket | None, store: "dist.Store", exchange: StoreExchange) -> None:
    if listener is not None and (hub := _hub_of_node(store, listener)) != listener.getsockname():
        tree.parent = connect_locally(hub)
        store.add(f"members/{hub.hex()}", int(tree.parent is not None))
    number = store.add("hubs", 1) if tree.rank and tree.parent is None else 0
    exchange.gather("placed", None)
    hubs, is_hub = store.add("hubs", 0) + 1, tree.parent is None
    if listener is not None and is_hub:
        members = store.add(f"members/{listener.getsockname().hex()}", 0)
        tree.children.extend(accept_locally(listener, tree.timeout) for _ in range(members))
    if hubs == 1:
        return
    parents, children = [parent_of(number)] if number else [], children_of(number, hubs) if is_hub else ()
    with reachable_interface(store, exchange, number if is_hub else None, [*parents, *children]):
        for child in reversed(children):  # a result goes first to the ranks from which it has furthest to go
            tree.children.insert(0, GlooLink(dist.PrefixStore(f"gloo/{child}", store), True, tree.timeout))
        if parents:
            tree.parent = GlooLink(dist.PrefixStore(f"gloo/{number}", store), False, tree.timeout)
