"""Deals one global order out to ranks, step by step.

An *entry* is what the order yields: an index, or a whole batch. A step uses the next ``replicas * width`` entries,
so its samples do not depend on how that product is factored. Only the last step can be short: see `tails`.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, cycle, islice
from typing import Any

import numpy as np

from lightning_data.order.computed import Order
from lightning_data.order.layout import BatchPlan, Layout, Tail
from lightning_data.order.tails import last_steps, step_from_group

_CHUNK = 2**13  # indices computed at a time


def deal(
    order: Order | Iterable[Any], layout: Layout, tail: Tail, start: int = 0, length: int | None = None
) -> Iterator[BatchPlan]:
    """Returns this rank's steps from entry ``start`` on. Given the order's ``length``, a lone rank reads lazily."""
    if isinstance(order, Order):
        return _deal_computed(order, layout, tail, start)
    return _deal_drawn(iter(order), layout, tail, start, length if layout.replicas == 1 else None)


def count_steps(entries: int, layout: Layout, tail: Tail) -> int:
    """Counts the steps in which this rank gets a batch, without an opening step."""
    full, rest = divmod(layout.usable(entries, tail), layout.span)
    if not rest:
        return full
    if tail is Tail.PAD or (full and layout.holds_back(rest, tail)):  # every rank gets a last batch
        return full + 1
    return full + 1 if range(rest)[layout.slice(layout.rank, full=True)] else full


def _deal_computed(order: Order, layout: Layout, tail: Tail, start: int) -> Iterator[BatchPlan]:
    span, width = layout.span, layout.width
    stop = start + layout.usable(max(order.length - start, 0), tail)
    if stop == start:
        return
    last = start + (stop - start - 1) // span * span
    if layout.holds_back(stop - last, tail):
        last = max(last - span, start)
    mine = np.arange(*layout.slice(layout.rank, full=True).indices(span))
    stride = span * max(_CHUNK // width, 1)
    for first in range(start, last, stride):
        starts = np.arange(first, min(first + stride, last), span, dtype=np.int64)  # NumPy 1 takes 32 bits on Windows
        rows = order.at((starts[:, None] + mine).ravel()).reshape(-1, width)
        for position, row in zip(starts.tolist(), rows if layout.batching else rows[:, 0].tolist(), strict=True):
            yield BatchPlan(row, width, position + span)
    group = order.at(np.arange(last, stop, dtype=np.int64)).tolist()
    padding = order.at(np.arange(span if layout.blocks else layout.replicas, dtype=np.int64) % order.length).tolist()
    yield from last_steps(group, padding, layout, tail, last, order.length - stop)


def _deal_drawn(
    entries: Iterator[Any], layout: Layout, tail: Tail, start: int, length: int | None
) -> Iterator[BatchPlan]:
    span, mine = layout.span, layout.slice(layout.rank, full=True)
    head = list(islice(entries, span if layout.blocks else layout.replicas))
    rest = islice(chain(head, entries), start, None)
    group = list(islice(rest, span))
    while length is not None and len(group) == span and layout.usable(max(length - start, 0), tail) > span:
        start += span
        yield layout.step(group, start)
        group = list(islice(rest, span))
    following = list(islice(rest, span))
    while layout.usable(len(following), tail):
        if layout.holds_back(len(following), tail):
            group, following = group + following, []
            break
        start += span
        yield (
            step_from_group(group, layout, start)
            if layout.divisible and tail is not Tail.PAD
            else layout.step(group[mine], start)
        )
        group, following = following, list(islice(rest, span))
    usable = layout.usable(len(group), tail)
    if usable:
        padding = list(islice(cycle(head), span))
        yield from last_steps(group[:usable], padding, layout, tail, start, len(group) - usable + len(following))
