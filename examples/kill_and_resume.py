"""Kills a job on two ranks inside an epoch, resumes it on three, and counts what the two jobs trained on."""

import os
import signal
import tempfile
from collections import Counter
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from torch.utils.data import DataLoader

from lightning_data import Trainer


class Counts(pl.LightningModule):
    def __init__(self, log, die_at=None):
        super().__init__()
        self.log_path, self.die_at = log, die_at
        self.weight = torch.nn.Parameter(torch.ones(1))

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == self.die_at and self.global_rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def training_step(self, batch):
        return (self.weight - batch.float().mean()).square().sum()

    def on_before_optimizer_step(self, optimizer):
        with self.log_path.open("a") as file:
            file.write("".join(f"{i}\n" for i in self.batch.tolist()))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.batch = batch
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(ranks, model, folder, **resume):
    saver = pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=1, save_top_k=0, save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", devices=ranks, strategy="ddp_fork", max_epochs=1, callbacks=saver, **quiet)
    trainer.fit(model, DataLoader(range(96), batch_size=4, shuffle=True), **resume)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "samples.txt")
        try:
            fit(2, Counts(log, die_at=3), folder)
        except (ProcessExitedException, ProcessRaisedException):
            print(f"killed on 2 ranks after {len(log.read_text().split())} samples")
        fit(3, Counts(log), folder, ckpt_path=Path(folder, "last.ckpt"))
        times = Counter(log.read_text().split())
        print(f"resumed on 3 ranks: {len(times)} of 96 samples seen, {times.total() - len(times)} repeated")
