"""Warns when the batch size that Lightning infers for ``self.log`` cannot be right."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_data.loaders.prepared import PreparedLoader
from lightning_data.objects.containers import children
from lightning_data.objects.parts import is_torch_loader, overrides_iter
from lightning_data.trainer.fetcher_source import FetcherSource


class BatchSizeCheck:
    """Compares, during one pass, the inferred batch size with the number of samples that the loader has collated.

    The size is right if it is the same multiple of that number in each step, as with two views of each image. A loader
    is left alone once a batch does not show its number of samples, since its ``collate_fn`` drops or packs them.
    """

    def __init__(self, source: FetcherSource, loaders: Sequence[PreparedLoader]) -> None:
        self._source = weakref.ref(source)  # a reload must be able to free the loaders
        self._contexts = {at: each.context for at, each in enumerate(loaders) if _collates(each.original)}
        self._multiples: dict[int, int] = {}  # by loader

    def check(self, name: str, inferred: int, batch: Any) -> None:
        step = None if (source := self._source()) is None else source.current
        if step is None or step.loader not in self._contexts or not step.samples:
            return
        multiple, rest = divmod(inferred, step.samples)
        earlier = self._multiples.get(step.loader)
        if not rest and multiple == earlier:
            return
        if not _shows(batch, step.samples):
            del self._contexts[step.loader]
        elif not rest and earlier is None:
            self._multiples[step.loader] = multiple
        else:
            context = self._contexts.pop(step.loader)
            context.warn(
                "batch size",
                f"Lightning infers a batch size of {inferred} for `self.log({name!r}, ...)`, but this batch of"
                f" {context.name} has {step.samples} samples, so the epoch's mean weighs the batches wrongly. Pass"
                " their number as `batch_size=` to each such call.",
                everywhere=earlier is not None,  # only one rank may have the short batch that shows it
            )

    def __reduce__(self) -> Any:
        return type(None), ()


def _collates(loader: Any) -> bool:
    """Returns whether we know how many samples a batch has. With a batch size of 1, an item may be a ready batch."""
    plain = is_torch_loader(loader) and not overrides_iter(loader)
    return plain and loader.batch_sampler is not None and loader.batch_size != 1


def _shows(value: Any, samples: int) -> bool:
    """Returns whether a list in the batch, or one of the first two dimensions of a tensor, has this length."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return not getattr(value, "is_nested", False) and samples in value.shape[:2]
    if isinstance(value, list | tuple) and len(value) == samples:
        return True
    return any(_shows(child, samples) for child in children(value) or ())
