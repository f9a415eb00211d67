"""Hooks in a DataModule, with one copy of the dataset for all ranks."""

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_data import Trainer, share


def make_line(size):
    print("building the dataset")
    x = torch.linspace(-1, 1, size)[:, None]
    return TensorDataset(x, 3 * x + 1)


class Line(pl.LightningDataModule):
    def setup(self, stage):
        self.points = share(make_line, 1000)

    def train_dataloader(self):
        return DataLoader(Subset(self.points, range(0, 1000, 2)), 10, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Subset(self.points, range(1, 1000, 2)), 64)


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.line(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("error", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2)


if __name__ == "__main__":
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, **quiet)
    trainer.fit(Regression(), Line())
    trainer.print(f"validation error: {trainer.callback_metrics['error']:.4f}")
