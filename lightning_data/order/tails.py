"""The last step of a pass, where the entries may not go round."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any

from lightning_data.order.layout import Layout, Step, Tail

Parts = Sequence[Sequence[Any]]


def last_steps(group: list[Any], spare: list[Any], layout: Layout, tail: Tail, start: int, dropped: int) -> list[Step]:
    """This rank's steps over the final ``group`` of entries. Padding comes from ``spare``."""
    end = start + len(group)
    steps: list[Step] = []
    if tail is Tail.PAD:
        own = group[layout.slice(layout.rank)]
        missing = -len(group) % (layout.span if layout.blocks else layout.replicas)
        part = (group + spare[:missing])[layout.slice(layout.rank)]
        steps.append(layout.step(part, end, repeats=layout.samples(part[len(own) :])))
    else:
        each, odd = divmod(len(group), layout.replicas)
        if tail is Tail.PROBING and not start and odd and each > 2 and not layout.blocks:
            start = max(each - 2, 2) * layout.replicas  # batches of one trip users' `squeeze()`
            steps.append(layout.step(group[:start][layout.slice(layout.rank)], start))
            group = group[start:]
        parts = [group[layout.slice(rank)] for rank in range(layout.replicas)]
        if len({layout.samples(part) if layout.divisible else len(part) for part in parts}) == 1:
            steps.append(layout.step(parts[layout.rank], end))
        elif tail is Tail.ALIGNED:
            steps.extend(align(parts, layout, end))
        else:
            steps.append(layout.step(parts[layout.rank], end, uneven=True, parts=parts))
    steps[-1] = steps[-1]._replace(last=True, dropped=dropped)
    return steps


def equal_cuts(sizes: Sequence[int]) -> Iterator[slice]:
    """Slices that cut batches of these sizes so that each is either whole or empty in every slice."""
    done = 0
    for size in sorted(set(sizes) - {0}):
        yield slice(done, size)
        done = size


def align(parts: Parts, layout: Layout, end: int) -> list[Step]:
    """Steps with equal batches on all ranks, in which each sample counts once."""
    if layout.divisible:
        parts = [part[0] if part else [] for part in parts]
    sizes = [len(part) for part in parts]
    longest = max(parts, key=len)
    steps = []
    for cut in equal_cuts(sizes):
        replay = sizes[layout.rank] < cut.stop
        piece = (longest if replay else parts[layout.rank])[cut]
        step = layout.step([piece] if layout.divisible else piece, end, uneven=min(sizes) < cut.stop, replay=replay)
        steps.append(step._replace(last=cut.stop == len(longest)))
    return steps


def fill(parts: Parts, layout: Layout, end: int) -> list[Step]:
    """One step in which short parts are filled up with repeats."""
    own, longest = parts[layout.rank], max(parts, key=len)
    padding = list(islice(cycle(longest), len(longest) - len(own)))
    return [layout.step([*own, *padding], end, repeats=layout.samples(padding), last=True)]
