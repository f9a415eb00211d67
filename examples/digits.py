"""Trains a classifier on scikit-learn's handwritten digits, on two spawned ranks.

It is plain Lightning, but for the Trainer's import and the report at the end.
"""

import logging
import warnings

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

from lightning_data import Trainer

# Leave out Lightning's start-up lines, its advice on workers, and torch's warnings about Lightning's own code.
# The spawned ranks import this file, so they do the same.
for package in ("pytorch_lightning", "lightning_fabric"):
    logging.getLogger(package).setLevel(logging.WARNING)
warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec|functional.all_gather is deprecated)")


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        self.accuracy = MulticlassAccuracy(10, average="micro")
        self.seen = []

    def training_step(self, batch):
        images, labels, ids = batch
        self.seen.append(ids)
        return nn.functional.cross_entropy(self.net(images), labels)

    def validation_step(self, batch):
        images, labels, _ = batch
        self.accuracy.update(self.net(images), labels)
        self.log("accuracy", self.accuracy)

    def on_train_epoch_end(self):
        ids, self.seen = self.all_gather(torch.cat(self.seen)), []
        distinct, wanted = len(ids.unique()), len(self.trainer.train_dataloader.dataset)
        self.print(
            f"epoch {self.current_epoch}: saw {distinct} of {wanted} samples, {ids.numel() - distinct} of them twice"
            f" as padding; accuracy {self.trainer.callback_metrics['accuracy']:.3f}"
        )

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    print("Training on 1439 digits. Two ranks need one sample of padding in each epoch.\n", flush=True)
    pl.seed_everything(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    train, val = random_split(TensorDataset(images.float() / 16, labels, torch.arange(len(labels))), [1439, 358])
    trainer = Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp_spawn",
        max_epochs=5,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(), DataLoader(train, 32, shuffle=True), DataLoader(val, 32))
    print(f"\nWhat happened to the data, from trainer.data_report():\n\n{trainer.data_report()}")
