"""Draws a tree of `FileStream`, `mix` and `pack`, and the runs into which its training is broken."""

import random
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader

from lightning_data import FileStream, mix, pack, shard

SOURCE = 100_000  # a token's source is its quotient by this


class Shape(NamedTuple):
    ranks: int
    workers: int
    batch_size: int


class Source(NamedTuple):
    number: int
    sizes: list[int]  # the items of each file
    shuffle: bool
    buffer_size: int
    repeat: bool

    def read(self, file):
        """Each item is a document of one to five tokens, which no other has."""
        starts = (self.number * SOURCE + 1000 * file + 10 * item + 1 for item in range(self.sizes[file]))
        return [list(range(start, start + 1 + start // 10 * 3 % 5)) for start in starts]

    def documents(self):
        return [document for file in range(len(self.sizes)) for document in self.read(file)]

    def tokens(self):
        return [token for document in self.documents() for token in document]

    def stream(self):
        settings = {"shuffle": self.shuffle, "buffer_size": self.buffer_size, "repeat": self.repeat}
        return FileStream(range(len(self.sizes)), self.read, transform=augment, **settings)


def augment(tokens):
    return {"input_ids": tokens, "drawn": [random.randrange(1000) for _ in tokens]}


def collate(samples):
    """Returns each token with what was drawn for it. Padding is 0."""
    rows = torch.cat(
        [torch.stack([torch.as_tensor(each[key]) for key in ("input_ids", "drawn")], 1) for each in samples]
    )
    return rows[rows[:, 0] > 0]


@dataclass
class Program:
    seed: int
    tree: str
    sources: list[Source]
    weights: list[int]
    split: bool
    sharded: bool
    persistent: bool
    reloads: bool
    flags: dict
    ends: list[int]  # the step up to which each run trains
    shapes: list[Shape]  # of each run

    @property
    def is_endless(self):
        return self.tree != "indexable pack" and all(source.repeat for source in self.sources)

    def dataset(self):
        packed = partial(pack, length=6, split=self.split)
        if self.tree == "indexable pack":
            return packed([{"input_ids": each, "drawn": each} for each in self.sources[0].documents()])
        streams = [source.stream() for source in self.sources]
        if self.tree in ("pack", "mix of packs"):
            streams = list(map(packed, streams))
        if self.tree == "nested mix":
            streams = [mix(streams[:2], [1, 1]), streams[2]]
        stream = mix(streams, self.weights[: len(streams)]) if "mix" in self.tree else streams[0]
        stream = packed(stream) if self.tree == "pack of a mix" else stream
        return shard(stream) if self.sharded else stream

    def loader(self, shape):
        settings = {"num_workers": shape.workers, "persistent_workers": self.persistent and shape.workers > 0}
        shuffle = self.tree == "indexable pack"
        return DataLoader(self.dataset(), shape.batch_size, shuffle, collate_fn=collate, **settings)


def draw_program(seed):
    draw = random.Random(seed)
    tree = draw.choice(["files", "pack", "mix", "nested mix", "mix of packs", "pack of a mix", "indexable pack"])
    endless = draw.random() < 0.5
    count = 3 if tree == "nested mix" else draw.choice([2, 3]) if "mix" in tree else 1
    # The last source of a finite mix may be endless, so that it goes on across epochs while the others begin anew.
    repeats = [endless or (0 < number == count - 1 and draw.random() < 0.5) for number in range(count)]
    sources = [_draw_source(draw, number, repeat) for number, repeat in enumerate(repeats)]
    flags = {"accumulate_grad_batches": draw.choice([1, 1, 2])}
    if endless and tree != "indexable pack" and draw.random() < 0.6:
        flags["limit_train_batches"] = draw.choice([2, 4, 6])
    if draw.random() < 0.3:
        flags |= {"val_check_interval": 2, "check_val_every_n_epoch": None}
    ends = [*sorted(draw.sample(range(1, 12), draw.choice([1, 2, 3]))), 13]
    shapes = [Shape(draw.choice([1, 2, 2, 3]), draw.choice([0, 0, 1, 2]), draw.choice([1, 2, 3])) for _ in ends]
    if draw.random() < 0.45:
        shapes = shapes[:1] * len(ends)
    weights, switches = [draw.randrange(1, 4) for _ in sources], [draw.random() < odds for odds in (0.6, 0.3, 0.4, 0.3)]
    return Program(seed, tree, sources, weights, *switches, flags, ends, shapes)


def _draw_source(draw, number, repeat):
    files = draw.choice([1, 2, 5, 9])
    # Every file has some items for each of the most readers, or an epoch could end before its first step.
    sizes = [draw.randrange(14, 20) if files < 9 else draw.randrange(3, 9) for _ in range(files)]
    return Source(number, sizes, draw.random() < 0.7, draw.choice([1, 4, 100]), repeat)
