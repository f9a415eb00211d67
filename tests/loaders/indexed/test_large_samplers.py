"""A sampler's large arrays are not copied in full where that can be avoided."""

import torch
from torch.utils.data import DataLoader, Sampler

from tests.kit import Ids, Recorder, assert_once, seen, trainer


class Hardest(Sampler):
    def __init__(self, losses):
        self.losses = losses

    def __iter__(self):
        return iter(self.losses[:8].argsort().tolist())

    def __len__(self):
        return 8


def test_a_large_tensor_in_shared_memory():
    trainer(2).fit(Recorder(), DataLoader(Ids(8), 2, sampler=Hardest(torch.rand(2**23).share_memory_())))
    assert_once(seen(), range(8))
