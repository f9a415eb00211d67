"""Splits Hugging Face streams with their own function, after the ranks have agreed on the order that it splits."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from lightning_data.loaders.context import Context
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.parts import generators_in, leads_to_data
from lightning_data.objects.walk import attributes, find
from lightning_data.randomness import generators


def is_stream(stream: object) -> bool:
    return getattr(sys.modules.get("datasets"), "IterableDataset", None) in type(stream).__mro__


def split(stream: Any, rank: int, replicas: int) -> Any:
    if stream._distributed or replicas == 1:  # Hugging Face does not tell in public whether it has been split
        return stream
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(stream, rank, replicas)


def agree_on_order(stream: Any, context: Context) -> None:
    """Gives all ranks rank 0's generators and order of files, which ``shuffle()`` fixes when called. A collective."""
    held, lists = generators_in(stream), list(_file_lists(stream))
    own = generators.encode_all(held), [list(map(_digest, zip(*same_length, strict=True))) for same_length in lists]
    states, orders = context.ranks.broadcast(own)
    same_files = list(map(sorted, orders)) == list(map(sorted, own[1]))
    if all(context.ranks.all_reduce_max([states != own[0], not same_files])):
        raise RuntimeError(
            f"The stream in {context.name} is shuffled differently on each rank, and its files cannot be brought into"
            " one order, so splitting it would repeat some rows and miss others. Give all ranks the same files and"
            " `shuffle(seed=...)` with one seed."
        )
    generators.restore_all(held, states)
    for same_length, now, wanted in zip(lists, own[1], orders, strict=True) if same_files else ():
        places = defaultdict(list)
        for place, digest in enumerate(now):
            places[digest].append(place)
        order = [places[digest].pop(0) for digest in wanted]
        for files in same_length:
            files[:] = [files[place] for place in order]


def _file_lists(stream: Any) -> Iterator[list[list[Any]]]:
    """Yields the lists among each source's ``kwargs``, by length: those of one length are shuffled together."""

    def is_source(value: object) -> bool:
        return type(value).__module__ == "datasets.iterable_dataset" and "kwargs" in attributes(value)

    seen = set()
    for path, source in find(
        stream, is_source, lambda value: leads_to_data(value) and not is_source(value), depth=256
    ).items():
        if "._interleaved" in path:  # parts of another source, which are cut anew for each pass
            continue
        by_length = defaultdict(list)
        for files in source.kwargs.values():
            if type(files) is list and id(files) not in seen:
                seen.add(id(files))
                by_length[len(files)].append(files)
        yield from by_length.values()


def _digest(files: tuple[Any, ...]) -> int:
    return fingerprint([getattr(file, "_fingerprint", file) for file in files])  # a table has no public digest
