"""Cuts the last step of a pass, which may have too few entries to give all ranks equal batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle, groupby, islice
from typing import Any

from lightning_data.order.layout import BatchPlan, Layout, Tail

Parts = Sequence[Sequence[Any]]  # each rank's entries of one step
Cut = Callable[[Parts, Layout, int], list[BatchPlan]]  # turns such parts, and their `end`, into this rank's steps


def last_steps(
    group: list[Any], padding: list[Any], layout: Layout, tail: Tail, start: int, dropped: int
) -> list[BatchPlan]:
    """Returns this rank's steps over the final ``group`` of entries. `Tail.PAD` fills them up from ``padding``."""
    end = start + len(group)
    steps: list[BatchPlan] = []
    if tail is Tail.PAD:
        mine = layout.slice(layout.rank, full=len(group) == layout.span)
        own = group[mine]
        missing = -len(group) % (layout.span if layout.blocks else layout.replicas)
        part = (group + padding[:missing])[mine]
        steps.append(layout.step(part, end, repeats=layout.samples(part[len(own) :])))
    elif start and len(group) > layout.span:
        # Ranks without an entry of the last step keep one back from the step before.
        own = group[layout.slice(layout.rank)]
        steps += [
            step_from_group(group, layout, end)._replace(indices=own[:-1], samples=len(own) - 1),
            layout.step(own[-1:], end, offset=len(own) - 1),
        ]
    else:
        size = layout.width - 1 if len(group) > layout.span else opening_size(len(group), layout, tail)
        if opening := 0 if start else size * layout.replicas:
            steps.append(layout.step(group[:opening][layout.slice(layout.rank)], end))
        steps.append(step_from_group(group[opening:], layout, end)._replace(offset=opening // layout.replicas))
    steps[-1] = steps[-1]._replace(last=True, dropped=dropped)
    return steps


def opening_size(entries: int, layout: Layout, tail: Tail) -> int:
    """Returns the batch size of the opening step, or 0 for none. Only a pass of one uneven step can have one."""
    each, odd = divmod(entries, layout.replicas)
    if tail is not Tail.EQUAL_STEPS or not odd or entries > layout.span or layout.blocks or not layout.batching:
        return 0
    return max(each - 2, min(each, 2))  # avoids batches of one sample, which break users' `squeeze()`


def step_from_group(group: list[Any], layout: Layout, end: int) -> BatchPlan:
    parts = [group[layout.slice(rank)] for rank in range(layout.replicas)]
    if len({layout.samples(part) if layout.divisible else len(part) for part in parts}) == 1:
        return layout.step(parts[layout.rank], end)
    return layout.step(parts[layout.rank], end, uneven=True, parts=parts)


def equal_cuts(sizes: Sequence[int]) -> Iterator[slice]:
    """Yields consecutive slices, such that a batch of any of these sizes either fills a slice or is absent from it."""
    done = 0
    for size in sorted(set(sizes) - {0}):
        yield slice(done, size)
        done = size


def cut_again(steps: Iterable[BatchPlan], layout: Layout, cut: Cut) -> Iterator[BatchPlan]:
    """Replaces each uneven step, and the later steps with the same ``end``, by those that ``cut`` makes."""
    for _, alike in groupby(steps, key=lambda step: step.end):
        old = list(alike)
        first = next((i for i, step in enumerate(old) if step.parts), None)
        new = old
        if first is not None:
            pieces = cut(old[first].parts, layout, old[first].end)
            new = old[:first] + [piece._replace(offset=old[first].offset + piece.offset) for piece in pieces]
        yield from new[:-1]
        yield new[-1]._replace(last=old[-1].last, dropped=old[-1].dropped)


def align(parts: Parts, layout: Layout, end: int) -> list[BatchPlan]:
    """Cuts an uneven step into steps with equal batches. A rank that has run out of samples replays another's."""
    if layout.divisible:
        parts = [part[0] if part else [] for part in parts]
    sizes = [len(part) for part in parts]
    longest = max(parts, key=len)
    steps = []
    for cut in equal_cuts(sizes):
        replay = sizes[layout.rank] < cut.stop
        piece = (longest if replay else parts[layout.rank])[cut]
        entries, uneven = [piece] if layout.divisible else piece, min(sizes) < cut.stop
        steps.append(layout.step(entries, end, uneven=uneven, replay=replay, offset=cut.start))
    return steps


def fill(parts: Parts, layout: Layout, end: int) -> list[BatchPlan]:
    """Returns this rank's steps, after filling its part up to the longest with repeats from that one."""
    own, longest = parts[layout.rank], max(parts, key=len)
    full = [*own, *islice(cycle(longest), len(longest) - len(own))]
    steps = []
    for at in range(0, len(full), layout.width):
        repeats = layout.samples(full[max(at, len(own)) : at + layout.width])
        steps.append(layout.step(full[at : at + layout.width], end, repeats=repeats, offset=at))
    return steps
