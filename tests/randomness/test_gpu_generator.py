"""A batch that a rank loads itself leaves the GPU's generator alone. A generator of the CPU stands in for it."""

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_data import DataConnector
from tests.kit import Ids


class DrawsOnTheGpu(Ids):
    reseeds = False

    def __getitem__(self, i):
        gpu = torch.cuda.default_generators[1]
        if self.reseeds:
            gpu.manual_seed(i)  # as `torch.manual_seed` does
        return torch.rand((), generator=gpu)


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "default_generators", (None, torch.Generator()))
    return torch.cuda.default_generators[1]


@pytest.mark.parametrize("reseeds", [False, True])
def test_data_and_model_do_not_move_each_others_draws(gpu, reseeds):
    def epoch(models_seed):
        torch.default_generator.manual_seed(0)
        (data := DrawsOnTheGpu(4)).reseeds, before = reseeds, gpu.manual_seed(models_seed).get_state()
        draws = torch.cat(list(DataConnector().prepare_dataloader(DataLoader(data, 2)))).tolist()
        assert torch.equal(gpu.get_state(), before)
        return draws

    assert epoch(1) == epoch(2) and len(set(epoch(1))) == 4
