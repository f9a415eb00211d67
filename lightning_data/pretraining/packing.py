"""Defines `pack`, and checks its arguments."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from lightning_data.loaders.samplers.base import whole_number
from lightning_data.loaders.samplers.length_batch_sampler import as_lengths
from lightning_data.objects.parts import length_of
from lightning_data.order.packed import Numbers, SplitLayout, WholeLayout
from lightning_data.pretraining.packed_dataset import PackedDataset, measure
from lightning_data.pretraining.packed_stream import RowSettings, packed_stream


def pack(
    documents: Any, length: int, *, lengths: Sequence[int] | Any = None, split: bool = True, pad_value: int = 0
) -> Dataset[dict[str, torch.Tensor]]:
    """Packs documents into rows of exactly ``length`` tokens.

    Indexable documents give an indexable dataset, whose rows are the same in every epoch. A stream gives a stream.

    A row is a dict of tensors, with int64 for integers. It has the documents' keys, which are ``input_ids`` and
    ``labels`` for a bare sequence. It also has ``position_ids``, which restart with each document and row, and
    ``document_ids``, which count the row's documents from 1. ``attention_mask`` is dropped. ``labels`` are not shifted,
    and are -100 in padding and where a position is 0. No separator is added.

    Args:
        documents: Each is a sequence of tokens, or a dict of equally long ones. Empty ones are left out.
        length: The number of tokens in a row.
        lengths: The number of tokens in each indexable document. Without it, all are read once now.
        split: Joins the documents and cuts them into rows, so that only a last row is padded. If False, each document
            stays whole, and one that is longer than a row is an error.
        pad_value: Pads ``input_ids``. Other keys than that and ``labels`` are padded with 0.

    Example:
        >>> loader = DataLoader(pack(tokenised, 2048), batch_size=8, shuffle=True)
    """
    length = whole_number(length, "length", "pack")
    if not isinstance(pad_value, Integral):
        raise TypeError(f"`pack` takes a token's number as `pad_value`, not {pad_value!r}.")
    if _is_stream(documents):
        if lengths is not None:
            raise TypeError("`pack` takes `lengths` only for indexable documents. Leave it out for a stream.")
        return packed_stream(documents, RowSettings(length, bool(split), int(pad_value)))
    sizes = measure(documents) if lengths is None else _checked_lengths(lengths, len(documents))
    if not split:
        _refuse_long(sizes, length)
    layout = SplitLayout(sizes, length) if split else WholeLayout(sizes, length)
    return PackedDataset(documents, layout, length, int(pad_value))


def _is_stream(documents: Any) -> bool:
    """Returns False for indexable documents, and raises for what is neither."""
    kind = type(documents)
    if isinstance(documents, IterableDataset):
        return True
    if isinstance(documents, Mapping) and 0 not in documents:
        cure = 'Pass one of its values, as in `documents["train"]` or `documents["input_ids"]`.'
    elif hasattr(kind, "__getitem__") and length_of(documents) is not None:
        return False
    elif isinstance(documents, Iterable):
        return True
    else:
        cure = "It needs `__getitem__` and `__len__`, or `__iter__`."
    raise TypeError(f"`pack` takes a dataset, list or stream of documents, not a `{kind.__name__}`. {cure}")


def _checked_lengths(lengths: Any, documents: int) -> Numbers:
    sizes = np.zeros(0, np.int64) if length_of(lengths) == 0 else as_lengths(lengths, "pack")
    if len(sizes) != documents:
        raise ValueError(
            f"`pack` got {len(sizes)} `lengths` for {documents} documents. Give one for each, in the documents' order."
        )
    if sizes.dtype.kind == "f" and not (whole := np.isfinite(sizes) & (sizes == np.floor(sizes))).all():
        number = int(whole.argmin())
        raise ValueError(f"`pack` counts whole tokens, and got the length {sizes[number]} for document {number}.")
    return sizes


def _refuse_long(sizes: Numbers, length: int) -> None:
    if int(sizes.max(initial=0)) > length:
        long = np.flatnonzero(sizes > length)
        raise ValueError(
            f"Document {long[0]} has {int(sizes[long[0]])} tokens, and `split=False` keeps it whole in a row of"
            f" {length}. {len(long)} document(s) are too long, up to {int(sizes.max())}. Raise `length`, cut them,"
            " leave them out, or use `split=True`."
        )
