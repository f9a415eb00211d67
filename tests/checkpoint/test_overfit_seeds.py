"""Under `overfit_batches`, a loader's seed is that of its generator when it is built."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.kit import Augmented, Recorder, seen, trainer


class Reseeds(Recorder):
    def __init__(self, tag):
        super().__init__(tag)
        self.generator = torch.Generator().manual_seed(1)

    def train_dataloader(self):
        return DataLoader(Augmented(8), 2, shuffle=True, generator=self.generator)

    def on_train_epoch_end(self):
        self.generator.manual_seed(50)
        self.trainer.save_checkpoint(f"{self.tag}-{self.current_epoch}.ckpt")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_reload_after_a_resume_follows_a_generator_that_was_reseeded(ranks):
    settings = {"max_epochs": 2, "overfit_batches": 2, "reload_dataloaders_every_n_epochs": 1}
    trainer(ranks, **settings).fit(Reseeds("whole"))
    trainer(ranks, **settings).fit(Reseeds("resumed"), ckpt_path="whole-0.ckpt")
    for rank in range(ranks):
        assert seen("resumed", rank=rank) == seen("whole", rank=rank, epoch=1) != []
