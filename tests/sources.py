"""Samplers, streams and loaders that are awkward to split or resume."""

import random

import numpy as np
import torch
from torch.utils.data import DataLoader

from tests.kit import Augmented, Stream, note


class Lazy:
    """Draws from all three generators as it goes, and has no length."""

    def __iter__(self):
        left = list(range(24))
        while left:
            yield left.pop((random.randrange(99) + np.random.randint(99) + int(torch.randint(99, ()))) % len(left))


class HoldsGenerator:
    def __init__(self):
        self.rng = np.random.default_rng(4)

    def __iter__(self):
        return iter(self.rng.permutation(24).tolist())

    def __len__(self):
        return 24


class InPlace:
    """Each epoch's order depends on all before it."""

    def __init__(self):
        self.indices, self.passes = list(range(24)), 0

    def __iter__(self):
        random.Random(self.passes).shuffle(self.indices)
        yield from self.indices
        self.passes += 1

    def __len__(self):
        return 24


class ShuffleBuffer(Stream):
    def __iter__(self):
        buffer = []
        for i in self.ids:
            buffer.append(i)
            if len(buffer) > 6:
                yield buffer.pop(np.random.randint(7))
        yield from buffer


class UnseededGenerator(Stream):
    def __init__(self, size):
        super().__init__(size)
        self.rng = np.random.default_rng()

    def __iter__(self):
        return iter(self.rng.permutation(len(self.ids)).tolist())


class Counts:
    """A loader with a state of its own, which notes what it reads."""

    def __init__(self, size=3):
        self.size, self.position, self.epoch = size, 0, 0

    def __iter__(self):
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        while self.position < self.size:
            self.position += 1
            note("read")
            yield torch.tensor([100 * rank + 10 * self.epoch + self.position + random.random()])
        self.position, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"position": self.position, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


def shuffled(size=12, **settings):
    return DataLoader(Augmented(size), 2, shuffle=True, **settings)
