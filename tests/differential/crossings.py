"""Draws programs in which our own features meet: mixes of unlike sources, batch types, held generators and breaks.

A sample is a pair. Its id is `1000 * source + index`, and its draw is a random number, or 0 if the source draws none.
"""

import dataclasses
import functools
import random
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset

from lightning_data import MixSampler, mix, shard
from tests.differential.programs import Dice

GENERATORS = {
    "numpy": (np.random.default_rng, lambda rng: rng.random()),
    "legacy": (np.random.RandomState, lambda rng: rng.rand()),
    "legacy over philox": (lambda seed: np.random.RandomState(np.random.Philox(seed)), lambda rng: rng.rand()),
    "python": (random.Random, lambda rng: rng.random()),
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda rng: float(torch.rand((), generator=rng))),
}


@dataclass(frozen=True)
class Source:
    kind: str
    number: int
    size: int
    generator: str

    @property
    def ids(self):
        return range(1000 * self.number, 1000 * self.number + self.size)

    def new_generator(self):
        return GENERATORS[self.generator][0](self.number + 1)

    def draw(self, rng):
        return GENERATORS[self.generator][1](rng)

    def table(self, rng):
        return [self.draw(rng) for _ in self.ids]


class Indexable:
    def __init__(self, source):
        self.source = source

    def __len__(self):
        return self.source.size

    def __getitem__(self, index):
        return self.source.ids[index], self.draw(index)

    def draw(self, index):
        return 0.0


class DrawsGlobally(Indexable):
    def draw(self, index):
        return random.random() + np.random.rand() + float(torch.rand(()))


class HoldsGenerator(Indexable):
    def __init__(self, source):
        self.source, self.rng = source, source.new_generator()

    def draw(self, index):
        return self.source.draw(self.rng)


class DrawsOnce(HoldsGenerator):
    @functools.cached_property
    def table(self):
        return self.source.table(self.rng)

    def draw(self, index):
        return self.table[index]


class Stream(IterableDataset):
    def __init__(self, source):
        self.source, self.ids = source, source.ids

    def __iter__(self):
        return ((each, 0.0) for each in self.ids)


class ShufflesGlobally(Stream):
    def __iter__(self):
        return ((each, random.random()) for each in random.sample(self.ids, len(self.ids)))


class ShufflesItself(Stream):
    def __init__(self, source):
        super().__init__(source)
        self.rng = source.new_generator()

    def __iter__(self):
        order = sorted(self.ids, key=lambda _: self.source.draw(self.rng))
        return ((each, self.source.draw(self.rng)) for each in order)


class HasState(Stream):
    position = 0

    def __iter__(self):
        start, self.position = getattr(self, "start", 0), 0
        self.start = 0
        for self.position, each in enumerate(self.ids[start:], start + 1):  # noqa: B020
            yield each, 0.0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


class HasStateAndShards(HasState):
    def shard(self, num_shards, index):
        part = HasStateAndShards(self.source)
        part.ids = self.ids[index::num_shards]
        return part


class ForgetsItsBuffer(HasState):
    """Its state leaves out the items that wait in its buffer."""

    def __iter__(self):
        buffer = []
        for item in super().__iter__():
            buffer.append(item)
            if len(buffer) > 3:
                yield buffer.pop(item[0] * 7 % 4)
        yield from buffer


INDEXABLE = {kind.__name__: kind for kind in (Indexable, DrawsGlobally, HoldsGenerator, DrawsOnce)}
STREAMS = {
    kind.__name__: kind
    for kind in (Stream, ShufflesGlobally, ShufflesItself, HasState, HasStateAndShards, ForgetsItsBuffer)
}


class Slotted:
    __slots__ = ("rows",)

    def __init__(self, rows):
        self.rows = rows


@dataclasses.dataclass
class Fields:
    rows: torch.Tensor


def as_tensor(samples):
    return torch.tensor(samples, dtype=torch.float64)


BATCH_TYPES = {
    "tensor": as_tensor,
    "array": np.array,
    "list": list,
    "dict": lambda samples: {"rows": as_tensor(samples)},
    "slots": Slotted,
    "dataclass": lambda samples: Fields(as_tensor(samples)),
}


def collate(batch_type, samples):
    return BATCH_TYPES[batch_type](samples)


def rows_of(batch):
    rows = batch["rows"] if isinstance(batch, dict) else getattr(batch, "rows", batch)
    return [[int(each), float(drawn)] for each, drawn in rows]


class RefillsABuffer(DataLoader):
    def __iter__(self):
        buffer = torch.zeros(self.batch_size, 2, dtype=torch.float64)
        for batch in super().__iter__():
            yield buffer[: len(batch)].copy_(batch)


@dataclass
class Crossing:
    seed: int
    order: str  # "shuffle" or "MixSampler" over indexable sources, and "stream" or "mix" over streams
    sources: list[Source]
    weights: list[list[int]]  # for each run
    breaks: list[int]  # the steps after which a run ends
    steps: int
    ranks: int
    workers: int
    persistent: bool
    batch_size: int
    batch_type: str
    refills: bool
    flags: dict
    options: dict

    @property
    def reweighs(self):
        return any(weights != self.weights[0] for weights in self.weights)

    def loader(self, run):
        datasets = [(INDEXABLE | STREAMS)[source.kind](source) for source in self.sources]
        settings = {"num_workers": self.workers, "persistent_workers": self.persistent}
        if self.order in ("stream", "mix"):
            dataset = shard(mix(datasets, self.weights[run]) if self.order == "mix" else datasets[0])
        else:
            dataset = ConcatDataset(datasets)
            if self.order == "MixSampler":
                length = 7 * self.ranks * self.batch_size
                settings["sampler"] = MixSampler(dataset, self.weights[run], num_samples=length)
            else:
                settings["shuffle"] = True
        kind = RefillsABuffer if self.refills else DataLoader
        return kind(dataset, self.batch_size, collate_fn=functools.partial(collate, self.batch_type), **settings)

    def __str__(self):
        return "\n".join(f"{name:12}{value}" for name, value in vars(self).items())


def draw_crossing(seed):
    dice = Dice(f"crossing {seed}")
    order = dice.pick("shuffle", "MixSampler", "MixSampler", "stream", "mix", "mix", "mix")
    ranks, workers, batch_size = dice.pick(1, 1, 1, 2), dice.pick(0, 0, 1, 2), dice.pick(2, 3, 4)
    kinds, readers = list(STREAMS if order in ("stream", "mix") else INDEXABLE), ranks * max(workers, 1)
    sources = [
        Source(dice.choice(kinds), number, readers * dice.randint(6, 14), dice.choice(list(GENERATORS)))
        for number in range(1 if order == "stream" else dice.pick(2, 3))
    ]
    flags = {"accumulate_grad_batches": dice.pick(1, 1, 1, 2), "limit_train_batches": dice.pick(None, None, None, 4)}
    steps = dice.randint(10, 18)
    breaks = sorted(dice.sample(range(1, steps), dice.pick(1, 2, 3)))
    weights = [[dice.pick(1, 1, 2, 3, 10) for _ in sources] for _ in range(len(breaks) + 1)]
    if order in ("shuffle", "stream") or dice.chance(0.6):
        weights = [weights[0]] * len(weights)
    batch_type = dice.choice(list(BATCH_TYPES))
    return Crossing(
        seed=seed,
        order=order,
        sources=sources,
        weights=weights,
        breaks=breaks,
        steps=steps,
        ranks=ranks,
        workers=workers,
        persistent=bool(workers) and dice.chance(0.3),
        batch_size=batch_size,
        batch_type=batch_type,
        # Stock Lightning reads a loader without a length ahead, so a stream cannot reuse a buffer there either.
        refills=batch_type == "tensor" and dice.chance(0.5) and order in ("shuffle", "MixSampler"),
        flags=flags,
        options={"static_datasets": dice.chance(0.15), "max_bad_samples": dice.pick(0, 0, 0, 3)},
    )
