"""`MixSampler`: draws from several datasets in fixed proportions."""

from collections.abc import Iterator, Sequence, Sized
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from lightning_data.loaders.indexed.orders import ComputedSampler, chunks_of
from lightning_data.loaders.samplers.base import SeededSampler, whole_number
from lightning_data.loaders.weights import shares_of
from lightning_data.order.computed import Indices, Order
from lightning_data.order.keys import derive_seed
from lightning_data.order.mixed import Mix, Mixed

_LISTED = 16  # sources whose shares a checkpoint lists; of more it holds a digest


class MixSampler(SeededSampler[int], ComputedSampler):
    """Draws from the members of a ``ConcatDataset`` in fixed proportions.

    After any number of samples, each source has given its share, off by less than one group. Each is walked in shuffled
    order, goes on in the next epoch where it was left, and is shuffled anew when it runs out.

    Args:
        dataset: A ``ConcatDataset``, whose members are the sources.
        weights: One for each source: its share of the samples, whatever its size. They need not add up to 1.
        num_samples: The length of an epoch. By default that of the dataset.
        group_size: So many samples in a row come from one source. The batch size gives batches of one source.

    Example:
        >>> dataset = ConcatDataset([web, books, code])
        >>> loader = DataLoader(dataset, 32, sampler=MixSampler(dataset, [0.7, 0.2, 0.1]))
    """

    in_runs = True

    _placed: Mix | None = None  # in training, where the pass at hand begins
    _format_2 = False  # the run began under that checkpoint format

    def __init__(
        self,
        dataset: ConcatDataset[Any],
        weights: Sequence[float] | Any,
        *,
        num_samples: int | None = None,
        group_size: int = 1,
    ) -> None:
        super().__init__()
        if not isinstance(dataset, ConcatDataset):
            raise TypeError(
                f"`MixSampler` takes a `ConcatDataset`, not a `{type(dataset).__name__}`. Give it and the loader"
                " `ConcatDataset([first, second, ...])`. To mix streams, use `lightning_data.mix`."
            )
        sizes = np.diff(np.array(dataset.cumulative_sizes, np.int64), prepend=0).tolist()
        self._mix = Mix(
            tuple(sizes),
            shares_of(weights, dict(enumerate(sizes)), "MixSampler"),
            whole_number(len(dataset) if num_samples is None else num_samples, "num_samples", "MixSampler"),
            whole_number(group_size, "group_size", "MixSampler"),
        )

    @property
    def in_groups(self) -> bool:
        return self._mix.group_size > 1

    def __len__(self) -> int:
        return self._mix.length

    def __iter__(self) -> Iterator[int]:
        return (index for chunk in chunks_of(self.order(self._draw.seed, self.epoch, 0)) for index in chunk.tolist())

    def order(self, seed: int, epoch: int, cycle: int) -> Order:
        return Mixed(self._placed or self._mix, derive_seed(seed, "mix", cycle), epoch)

    def _place(self, mix: Mix | None, format_2: bool) -> None:
        self._placed, self._format_2 = mix, format_2

    def _source_sizes(self) -> dict[Any, int]:
        return dict(enumerate(self._mix.sizes))

    def _sources_of(self, indices: Any) -> Indices:
        return self._mix.starts.searchsorted(indices, "right") - 1

    def _check_dataset(self, dataset: Sized, name: str) -> None:
        if (own := sum(self._mix.sizes)) != len(dataset):
            raise ValueError(
                f"The `MixSampler` of {name} is for a dataset of {own} samples, and there are {len(dataset)}. Build"
                " both on the same `ConcatDataset`."
            )

    def _settings(self) -> dict[str, Any]:
        lists = {"mix_weights": list(self._mix.shares), "source_lengths": list(self._mix.sizes)}
        brief = {name: each if len(each) <= _LISTED else derive_seed(*each) for name, each in lists.items()}
        return {**brief, "group_size": self._mix.group_size, "num_samples": self._mix.length}
