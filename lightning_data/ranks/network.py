"""Finds a network interface for our gloo links that the other hosts can reach.

Left alone, gloo binds to the address of the host's name, which on many clusters is loopback, and then waits for its
time-out. NCCL finds its own way, so jobs on GPUs never show that.
"""

import json
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address

import psutil
import torch.distributed as dist

from lightning_data.objects.notes import add_note
from lightning_data.ranks.store_exchange import StoreExchange

_VARIABLE = "GLOO_SOCKET_IFNAME"
_PATIENCE = 15.0  # seconds for one connection
_CURE = (
    f"On each host, set `{_VARIABLE}` to a network interface that the other hosts can reach (`ip address` lists them),"
    " and allow TCP connections between the hosts."
)


@contextmanager
def reachable_interface(
    store: "dist.Store", exchange: StoreExchange, hub: int | None, neighbours: Sequence[int]
) -> Iterator[None]:
    """Makes gloo use a reachable interface within the block, unless the user has chosen one. A collective.

    A rank that is a ``hub`` gives its number, and the numbers of the hubs that it will link to.
    """
    given, routed = os.environ.get(_VARIABLE), _routed_interface(store, exchange)
    interface = given.split(",")[0] if given else routed
    _check_connections(store, exchange, interface, hub, neighbours)
    try:
        if routed and not given:
            os.environ[_VARIABLE] = routed
        yield
    except RuntimeError as error:
        add_note(error, f"While connecting the ranks. {_CURE}")
        raise
    finally:
        if not given:
            os.environ.pop(_VARIABLE, None)


def _routed_interface(store: "dist.Store", exchange: StoreExchange) -> str | None:
    """Returns the interface that leads to ``MASTER_ADDR``. On the master itself, it is the one to another host."""
    own = _address_towards(os.environ.get("MASTER_ADDR"))
    is_outward = own is not None and not ip_address(own).is_loopback
    first = is_outward and store.add("outward", 1) == 1
    outward = list(filter(None, exchange.gather("addresses", own if first else None)))
    if outward and not is_outward:
        own = _address_towards(outward[0])
    return next(
        (name for name, held in psutil.net_if_addrs().items() if any(each.address == own for each in held)), None
    )


def _address_towards(host: str | None) -> str | None:
    """Returns this host's address on the route to ``host``. Connecting a datagram socket sends nothing."""
    with suppress(OSError):  # the name is unknown
        for family, kind, _, _, address in sorted(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)) if host else ():
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
    return None


def _check_connections(
    store: "dist.Store", exchange: StoreExchange, interface: str | None, hub: int | None, neighbours: Sequence[int]
) -> None:
    """Lets each hub connect to its neighbours, and raises on all ranks if any cannot. A collective."""
    fault, place = "", None
    with ExitStack() as stack:
        if hub is not None:
            try:
                place = None if interface is None else stack.enter_context(_listen(interface)).getsockname()[:2]
            except OSError as error:
                fault = f"rank {exchange.rank} cannot listen on the interface {interface!r} ({error})"
            store.set(f"listening/{hub}", json.dumps([exchange.rank, place]))
        exchange.gather("listening", None)
        for neighbour in neighbours:
            rank, target = json.loads(store.get(f"listening/{neighbour}"))
            try:
                if target and not fault:
                    socket.create_connection(tuple(target), _PATIENCE).close()
            except OSError as error:
                fault = f"rank {exchange.rank} cannot reach rank {rank} at {target[0]} ({error})"
        _raise_together(store, exchange, fault)


def _raise_together(store: "dist.Store", exchange: StoreExchange, fault: str) -> None:
    """Raises on all ranks if any has a fault, and names the first few. A collective."""
    named = fault if fault and store.add("faulty", 1) <= 4 else ""
    if faults := sorted(filter(None, exchange.gather("faults", named))):
        with suppress(RuntimeError):  # the store lives in a process that is about to raise, once all have read it
            exchange.gather("told", None)
        raise ConnectionError(f"The ranks cannot connect to each other: {'; '.join(faults)}. {_CURE}")


def _listen(interface: str) -> socket.socket:
    for each in psutil.net_if_addrs().get(interface, ()):
        if each.family in (socket.AF_INET, socket.AF_INET6):
            return socket.create_server((each.address, 0), family=each.family)
    raise OSError("it does not exist, or has no address")
