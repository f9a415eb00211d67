"""A loader that keeps one endless iterator, as timm's and YOLO's do. It is split, and its workers live on."""

import os

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_data import Trainer


class Forever:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        while True:
            yield from self.batches


class ReusableLoader(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        object.__setattr__(self, "batch_sampler", Forever(self.batch_sampler))
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.batches)

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.iterator)


class WhoLoads(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index, os.getpid()


class Prints(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def train_dataloader(self):
        return ReusableLoader(WhoLoads(), batch_size=4, shuffle=True, num_workers=1)

    def training_step(self, batch):
        ids, workers = self.all_gather(batch)
        self.print(f"epoch {self.current_epoch}: samples by rank {ids.tolist()}, workers {workers[:, 0].tolist()}")
        return self.weight.square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


if __name__ == "__main__":
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator="cpu", devices=2, strategy="ddp_fork", max_epochs=3, **quiet).fit(Prints())
