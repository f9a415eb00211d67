"""Refuses input that cannot work, and says what to type instead."""

from itertools import takewhile
from numbers import Number
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from lightning_data.loaders.context import Context
from lightning_data.loaders.cycle_iterator import CycleIterator
from lightning_data.loaders.indexed.digests import subset_digest
from lightning_data.loaders.indexed.rank_order import RankOrder
from lightning_data.loaders.samplers.base import is_stateless
from lightning_data.loaders.samplers.length_batch_sampler import LengthBatchSampler
from lightning_data.loaders.samplers.mix_sampler import MixSampler
from lightning_data.objects.containers import children
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.parts import datasets_in, is_torch_loader, length_of, samplers_in

_ROWS = 4


def check_iterable(loader: Any, context: Context, origin: str) -> None:
    """Without calling ``iter``, which may start work."""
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
    """Whether an iterable holds an indexable DataLoader that nothing splits."""
    inner = filter(is_torch_loader, getattr(wrapper, "__dict__", {}).values())
    return any(not isinstance(loader.dataset, IterableDataset) and not _is_distributed(loader) for loader in inner)


def _is_distributed(loader: DataLoader[Any]) -> bool:
    samplers = samplers_in(loader.sampler, loader.batch_sampler)
    return any(isinstance(sampler, DistributedSampler) or hasattr(sampler, "rank") for sampler in samplers)


def same_kinds(loader: object, indexable: bool, context: Context) -> bool:
    """A collective."""
    kinds = context.ranks.gather((indexable, type(loader).__name__))
    if len(set(kinds)) > 1 and context.split and context.replicas > 1 and any(indexable for indexable, _ in kinds):
        found = ", ".join(sorted({f"{'an indexable' if kind[0] else 'a streaming'} `{kind[1]}`" for kind in kinds}))
        raise RuntimeError(
            f"The ranks hold different kinds of loader as {context.name}: {found}. Give all the same, or pass"
            " `use_distributed_sampler=False` if each rank is meant to have its own."
        )
    return len(set(kinds)) == 1


def check_same_dataset(dataset: object, context: Context) -> None:
    """A collective."""
    parts = datasets_in(dataset)
    # Hugging Face has no public digest. Its own also differs by chance, so then a few stored rows decide.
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
        " another rank's validation samples. If the difference is by chance, call `seed_everything(...)` before a"
        " random split. If each rank is meant to have its own data, pass `use_distributed_sampler=False`."
    )


def check_our_samplers(order: RankOrder, dataset: Any, context: Context) -> MixSampler | None:
    """Returns the mix that the indices come from. Not those inside one of the user's, which may change indices."""
    parts = takewhile(is_stateless, reversed(samplers_in(order.sampler))) if order.seeded else ()
    mix_sampler = None
    for part in filter(order.seeded.__contains__, parts):
        if length_of(dataset) is not None:
            part._check_dataset(dataset, context.name)
        if isinstance(part, MixSampler):
            context.stats.mixes(dict(enumerate(part._mix.sizes)))
            mix_sampler = part
    if isinstance(order.sampler, LengthBatchSampler) and order.layout.batching:
        raise TypeError(
            f"{context.name} has a `LengthBatchSampler` as its `sampler`, and that yields whole batches. Pass it as"
            " `batch_sampler`, with no `batch_size`."
        )
    return mix_sampler


def _first_unlike(values: Any) -> int | None:
    return next((rank for rank, value in enumerate(values) if value != values[0]), None)


def _some_rows(table: Any) -> int:
    stored = table.with_format("arrow")  # without the user's transforms, and without decoding
    rows = np.linspace(0, len(table) - 1, min(_ROWS, len(table)), dtype=int).tolist()
    return fingerprint([stored[row].to_pylist() for row in rows])
