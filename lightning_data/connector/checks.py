"""Refuses input that cannot work, and says what to type instead."""

from itertools import takewhile
from numbers import Number
from typing import Any, get_args

import numpy as np
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from lightning_data.loaders.context import Context, Stage
from lightning_data.loaders.cycle_iterator import CycleIterator
from lightning_data.loaders.indexed.digests import subset_digest
from lightning_data.loaders.indexed.rank_order import RankOrder
from lightning_data.loaders.samplers.base import SeededSampler, is_stateless
from lightning_data.loaders.samplers.length_batch_sampler import LengthBatchSampler
from lightning_data.loaders.samplers.mix_sampler import MixSampler
from lightning_data.objects.containers import children
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.parts import datasets_in, is_torch_loader, length_of, samplers_in

_ROWS_COMPARED = 4
_NEVER_SPLIT = SequentialSampler, RandomSampler, WeightedRandomSampler, BatchSampler


def check_stage(stage: object) -> None:
    if stage not in get_args(Stage):
        raise ValueError(f"`stage={stage!r}` is not one of {', '.join(map(repr, get_args(Stage)))}.")


def check_iterable(loader: Any, context: Context, origin: str) -> None:
    """Refuses what is no iterable of batches. It does not call ``iter``, which may start work."""
    loader = loader.loader if isinstance(loader, CycleIterator) else loader
    kind = type(loader)
    if getattr(kind, "__iter__", None) is not None:
        return
    if not hasattr(kind, "__getitem__") or isinstance(loader, type):
        cure = "Use a `DataLoader` or another iterable of batches."
        if loader is None and origin.startswith("returned"):
            cure = "Add the missing `return`."
        elif hasattr(loader, "train_dataloader"):
            cure = "Pass a DataModule as an instance: `datamodule=MyDataModule()`."
        raise TypeError(f"An invalid dataloader was {origin}. Found {loader!r}. {cure}")
    if isinstance(loader, Dataset) or hasattr(kind, "__getitems__"):
        cure = "Wrap it: `DataLoader(dataset, batch_size=...)`."
        if not length_of(loader) or _is_one_sample(loader[0]):
            raise TypeError(f"An invalid dataloader was {origin}. Found a Dataset (`{kind.__name__}`). {cure}")
        context.warn(
            "unsplit",
            f"A Dataset (`{kind.__name__}`) was {origin}, so each of its items is taken as a batch, and it is neither"
            f" shuffled nor split. {cure} If its items are batches, use `batch_size=None`.",
        )


def _is_one_sample(item: Any) -> bool:
    if (contents := children(item)) is not None:
        return all(map(_is_one_sample, contents))
    return isinstance(item, Number) or getattr(item, "ndim", None) == 0


def hides_unsplit_loader(wrapper: object) -> bool:
    """Returns whether an iterable holds an indexable DataLoader that is known to yield all indices on each rank.

    Any other sampler may split the data itself, so for those the ranks' first batches are compared instead.
    """
    inner = filter(is_torch_loader, getattr(wrapper, "__dict__", {}).values())
    return any(not isinstance(loader.dataset, IterableDataset) and _is_never_split(loader) for loader in inner)


def _is_never_split(loader: DataLoader[Any]) -> bool:
    samplers = samplers_in(loader.sampler, loader.batch_sampler)
    return all(type(sampler) in _NEVER_SPLIT or isinstance(sampler, SeededSampler) for sampler in samplers)


def same_kinds(loader: object, indexable: bool, context: Context) -> bool:
    """Returns whether all ranks have the same kind of loader, and raises if a split needs that. A collective."""
    kinds = context.ranks.gather((indexable, type(loader).__name__))
    if len(set(kinds)) > 1 and context.split and context.replicas > 1 and any(indexable for indexable, _ in kinds):
        found = ", ".join(sorted({f"{'an indexable' if kind[0] else 'a streaming'} `{kind[1]}`" for kind in kinds}))
        raise RuntimeError(
            f"The ranks hold different kinds of loader as {context.name}: {found}. Give all the same, or"
            f" {context.caller.leaves_whole} if each rank is meant to have its own."
        )
    return len(set(kinds)) == 1


def check_same_dataset(dataset: object, context: Context) -> None:
    """Raises if the ranks are seen to hold different datasets. A collective."""
    parts = datasets_in(dataset)
    # Hugging Face has only a private digest. It can differ for equal data, so a few rows are compared if it does.
    tables = [part for part in parts if hasattr(part, "_fingerprint") and hasattr(part, "with_format")]
    facts = context.ranks.gather(
        (length_of(dataset), subset_digest(parts, sampled=False), [table._fingerprint for table in tables])
    )
    lengths, digests, marks = zip(*facts, strict=True)
    if (rank := _first_unlike(lengths)) is not None:
        found = f"rank 0 has {lengths[0]} samples and rank {rank} has {lengths[rank]}"
    elif (rank := _first_unlike(digests)) is not None:
        found = f"the `Subset` indices on rank {rank} are not those on rank 0"
    elif _first_unlike(marks) and (rank := _first_unlike(context.ranks.gather(list(map(_some_rows, tables))))):
        found = f"the rows on rank {rank} are not those on rank 0"
    else:
        return
    raise RuntimeError(
        f"The ranks hold different datasets in {context.name}: {found}. Splitting them would lose samples, or train on"
        f" another rank's validation samples. If the difference is by chance, call {context.caller.seeds} before a"
        f" random split. If each rank is meant to have its own data, {context.caller.leaves_whole}."
    )


def check_our_samplers(order: RankOrder, context: Context) -> list[SeededSampler[Any]]:
    """Checks our samplers against the dataset, and returns them. Those inside a user's sampler are left out."""
    parts = takewhile(is_stateless, reversed(samplers_in(order.sampler))) if order.our_samplers else ()
    ours = [part for part in parts if isinstance(part, SeededSampler)]
    for part in ours if length_of(order.dataset) is not None else ():
        part._check_dataset(order.dataset, context.name)
    if isinstance(order.sampler, LengthBatchSampler) and order.layout.batching:
        raise TypeError(
            f"{context.name} has a `LengthBatchSampler` as its `sampler`, and that yields whole batches. Pass it as"
            " `batch_sampler`, with no `batch_size`."
        )
    if isinstance(order.sampler, MixSampler) and ours and order.layout.divisible:
        raise TypeError(
            f"{context.name} has a `MixSampler` as its `batch_sampler`, and that yields single indices. Pass it as"
            " `sampler`, with a `batch_size`."
        )
    return ours


def _first_unlike(values: Any) -> int | None:
    return next((rank for rank, value in enumerate(values) if value != values[0]), None)


def _some_rows(table: Any) -> int:
    stored = table.with_format("arrow")  # without the user's transforms, and without decoding
    rows = np.linspace(0, len(table) - 1, min(_ROWS_COMPARED, len(table)), dtype=int).tolist()
    return fingerprint([stored[row].to_pylist() for row in rows])
