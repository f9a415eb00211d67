"""`LengthBatchSampler`: makes batches of samples of similar length within a budget of tokens."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence, Sized, ValuesView
from itertools import chain, count, islice
from numbers import Real
from reprlib import repr as brief
from typing import Any

import numpy as np

from lightning_data.loaders.indexed.orders import chunks_of, computed_order, order_key
from lightning_data.loaders.indexed.sampler_run import SamplerRun
from lightning_data.loaders.samplers.base import SeededSampler, whole_number
from lightning_data.loaders.samplers.mix_sampler import MixSampler
from lightning_data.objects.copies import trial_copy
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.objects.parts import follows_epochs, generators_in, is_dataset, length_of
from lightning_data.order.by_length import CHUNK, Buckets, Numbers, starts_in_order
from lightning_data.order.computed import Computed, Order
from lightning_data.order.keys import derive_seed
from lightning_data.randomness.generators import BorrowedGenerators, digest

_NAME = "LengthBatchSampler"


class LengthBatchSampler(SeededSampler[list[int]]):
    """Makes batches of samples of similar length, each as large as a budget of tokens allows.

    Its length is exact. Over a shuffle it is the same in every epoch, while the batches are new.

    Args:
        lengths: The length of each sample of the dataset, in tokens or any other unit.
        max_tokens: The most that a batch may cost.
        sampler: Chooses the samples of an epoch, and roughly their order. By default a shuffle of all.
        max_batch_size: The most samples in a batch.
        padded: A batch costs its longest sample times their number. If False it costs the sum of their lengths, as
            for a collate function that joins them into one row. Over a `MixSampler`, each batch then takes the next
            samples, whatever their lengths, and so has the mix.

    Example:
        >>> loader = DataLoader(dataset, batch_sampler=LengthBatchSampler(lengths, max_tokens=8192), collate_fn=pad)
    """

    sampler: Any
    _buckets: Buckets
    _too_long: Numbers  # the indices of samples that exceed the budget
    _their_lengths: Numbers
    _lengths: Numbers | None = None  # if batches may be cut in the sampler's order
    _cut: tuple[object, Numbers] | None = None  # the latest answer of `_starts`

    def __init__(
        self,
        lengths: Sequence[float] | Any,
        *,
        max_tokens: float,
        sampler: Iterable[int] | None = None,
        max_batch_size: int | None = None,
        padded: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(max_tokens, Real) or not 0 < max_tokens < math.inf:
            raise ValueError(f"`{_NAME}` takes a positive number as `max_tokens`, not {max_tokens!r}.")
        most = 2**62 if max_batch_size is None else whole_number(max_batch_size, "max_batch_size", _NAME)
        values, self.sampler = as_lengths(lengths, _NAME), sampler
        self._buckets = Buckets.of(values, float(max_tokens), most, bool(padded))
        self._sums_lengths = not padded
        self._too_long = np.flatnonzero(self._buckets.of_sample == 0)
        self._their_lengths = values[self._too_long]
        self._counted: tuple[object, int] | None = None
        if sampler is None:
            self._refuse_long(self._too_long)
        elif isinstance(sampler, MixSampler):
            sampler._check_dataset(values, f"a `{_NAME}` with {len(values)} lengths")
            self._lengths = (
                None
                if padded
                else values.astype(np.min_scalar_type(values.max()) if values.dtype.kind != "f" else values.dtype)
            )

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if follows_epochs(self.sampler):
            self.sampler.set_epoch(epoch)
        self._look_again()

    def __iter__(self) -> Iterator[list[int]]:
        if (order := self._kept_order()) is not None:
            yield from self._in_order(order, self._starts(order))
        elif self._groups_a_mix and (placed := self.sampler._placed) is not None and placed.batches:
            yield from islice(self._grouped_for_ever(), placed.batches, placed.batches + len(self))
        else:
            yield from self._grouped(self.sampler)

    def _grouped(self, sampler: Any) -> Iterator[list[int]]:
        for drawn in self._pools(sampler):
            yield from self._buckets.batches(drawn)

    def _grouped_for_ever(self) -> Iterator[list[int]]:
        """Yields the batches of the mix's epoch, and then those of each later one."""
        mixer = copy.copy(self.sampler)
        for epoch in count(mixer.epoch):
            mixer._draw = mixer._draw._replace(epoch=epoch)
            yield from self._grouped(mixer)

    @property
    def _groups_a_mix(self) -> bool:
        return type(self.sampler) is MixSampler and self._lengths is None

    def __len__(self) -> int:
        """Counts the batches by running a copy of the sampler, under the random state that the epoch will have."""
        if self.sampler is not None and length_of(self.sampler) is None:
            raise TypeError(f"This `{_NAME}` has no length, since its `{type(self.sampler).__name__}` has none.")
        if (order := self._kept_order()) is not None:
            return len(self._starts(order))
        draw = self._length_key()
        if self._counted is None or self._counted[0] != draw:
            pools = [None] if self.sampler is None else self._pools(trial_copy(self.sampler, None))
            recipes = (each for drawn in pools for each in self._buckets.recipes(self._buckets.count(drawn)))
            self._counted = draw, sum(recipe.times for recipe in recipes)
        return self._counted[1]

    def _kept_order(self) -> Order | None:
        """Returns the order of a mix, if the batches are runs of it. They are where grouping would save no padding."""
        keeps = self._lengths is not None and isinstance(self.sampler, MixSampler) and not self.sampler._format_2
        return self._computed(self.sampler) if keeps else None

    def _starts(self, order: Order) -> Numbers:
        """Returns the position in the kept order at which each batch begins."""
        assert self._lengths is not None
        if self._cut is None or self._cut[0] != self._length_key():
            lengths = (self._lengths[self._checked(chunk)] for chunk in chunks_of(order, CHUNK))
            self._cut = self._length_key(), starts_in_order(lengths, self._buckets.budget, self._buckets.most)
        return self._cut[1]

    def _in_order(self, order: Order, starts: Numbers) -> Iterator[list[int]]:
        """Yields the batches of the kept order, each with longer samples first."""
        assert self._lengths is not None
        indices = chain.from_iterable(chunk.tolist() for chunk in chunks_of(order, CHUNK))
        for size in np.diff(starts, append=order.length):
            batch = np.fromiter(indices, np.int64, size)
            yield batch[np.argsort(-self._lengths[batch].astype(np.float64), kind="stable")].tolist()

    def _length_key(self) -> object:
        if isinstance(self.sampler, MixSampler):
            return self.sampler._draw, self.sampler._placed
        return None if self.sampler is None else (self._draw, self._generators_and_seeds(self.sampler)[1])

    def _look_again(self) -> None:
        if self.sampler is not None and type(self.sampler) is not MixSampler:
            self._counted = self._cut = None

    def _generators_and_seeds(self, sampler: Any) -> tuple[list[Any], list[int]]:
        """Returns the sampler's random generators, and their seeds for this epoch."""
        held, start = list(generators_in(sampler, skip=is_dataset).values()), self._draw.held
        return held, [
            derive_seed(digest(each) if start is None else start, at, self.epoch) for at, each in enumerate(held)
        ]

    def _pools(self, sampler: Any) -> Iterator[Numbers]:
        """Yields the sampler's indices in parts that are as large as the dataset, since it may be endless."""
        size, chunks = len(self._buckets.of_sample), self._chunks(sampler)
        kind = np.min_scalar_type(size)
        while pool := [self._checked(each).astype(kind) for each in islice(chunks, -(-size // CHUNK))]:
            drawn, pool = np.concatenate(pool), []
            yield drawn

    def _chunks(self, sampler: Any) -> Iterator[Numbers]:
        held, seeds = self._generators_and_seeds(sampler)
        if not held and (order := self._computed(sampler)) is not None:
            yield from chunks_of(order, CHUNK)
            return
        key = order_key(self._draw.seed, self.epoch, 0)
        entries = SamplerRun(sampler, key, BorrowedGenerators(held, None, seeds)).entries(CHUNK)
        while chunk := list(islice(entries, CHUNK)):
            yield np.asarray(chunk)

    def _computed(self, sampler: Any) -> Order | None:
        seed, epoch, _ = (sampler if isinstance(sampler, MixSampler) else self)._draw
        if sampler is None:
            return Computed(size := len(self._buckets.of_sample), size, order_key(seed, epoch, 0))
        return computed_order(sampler, seed, epoch)

    def _checked(self, indices: Numbers) -> Numbers:
        size = len(self._buckets.of_sample)
        if indices.ndim != 1 or indices.dtype.kind not in "iu":
            raise TypeError(
                f"The `sampler` of a `{_NAME}` must yield indices one by one, not {brief(indices[0].tolist())}."
            )
        if (outside := indices[(indices < 0) | (indices >= size)]).size:
            raise ValueError(
                f"The `sampler` of a `{_NAME}` drew index {outside[0]}, and there are {size} lengths. Give one length"
                " for each sample of the dataset."
            )
        if self._too_long.size:
            self._refuse_long(indices[self._buckets.of_sample[indices] == 0])
        return indices

    def _refuse_long(self, indices: Numbers) -> None:
        if indices.size:
            length = self._their_lengths[self._too_long.searchsorted(indices[0])]
            raise ValueError(
                f"Sample {indices[0]} has length {length}, which is more than `max_tokens={self._buckets.budget:.15g}`."
                f" {len(self._too_long)} sample(s) are too long, up to {self._their_lengths.max()}. Raise `max_tokens`,"
                " cut them, or leave them out."
            )

    def _check_dataset(self, dataset: Sized, name: str) -> None:
        if (own := len(self._buckets.of_sample)) != len(dataset):
            raise ValueError(
                f"The `{_NAME}` of {name} has {own} lengths, and the dataset has {len(dataset)} samples. Give one"
                " length for each sample, in the dataset's order."
            )

    def _settings(self) -> dict[str, Any]:
        buckets = self._buckets
        limits = {"max_tokens": buckets.budget, "max_batch_size": buckets.most, "padded": buckets.padded}
        if self._lengths is not None:
            limits["digest_of_exact_lengths"] = fingerprint(self._lengths, sampled=True)
        return {**limits, "digest_of_lengths": fingerprint(buckets.of_sample, sampled=True)}


def as_lengths(lengths: Any, caller: str) -> Numbers:
    """Returns the argument ``lengths`` as an array with a number of 0 or more for each sample, or raises."""
    if isinstance(lengths, Iterator | ValuesView):
        lengths = list(lengths)
    elif type(lengths).__module__.startswith("datasets."):  # a column is otherwise read row by row
        lengths = lengths[:]
    try:
        values = np.asarray(lengths)
    except ValueError:  # its members have unequal shapes
        values = np.empty((0, 0))
    if values.ndim > 1 or (values.ndim and values.size and isinstance(values[0], Sized)):
        raise ValueError(
            f"`{caller}` takes one number for each sample as `lengths`, and got sequences: {brief(lengths)}. Pass their"
            " lengths, as in `[len(each) for each in samples]`."
        )
    if values.ndim != 1 or values.dtype.kind not in "iuf" or not values.size:
        raise ValueError(f"`{caller}` takes one number for each sample as `lengths`, not {brief(lengths)}.")
    if not values.min() >= 0:
        index = int(np.argmin(values))
        raise ValueError(f"`{caller}` got the length {values[index]} for sample {index}. It must be 0 or more.")
    return values
