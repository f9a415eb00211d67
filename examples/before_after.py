"""The mean of 0..12 on three ranks, with Lightning's Trainer and with ours."""

import pytorch_lightning as pl
from torch.utils.data import DataLoader

import lightning_data


class Mean(pl.LightningModule):
    def validation_step(self, batch):
        self.log("mean", batch.float().mean(), sync_dist=True)


if __name__ == "__main__":
    print("true mean: 6.00")
    for package in (pl, lightning_data):
        trainer = package.Trainer(
            accelerator="cpu", devices=3, strategy="ddp_fork", logger=False, enable_progress_bar=False
        )
        (result,) = trainer.validate(Mean(), DataLoader(range(13), batch_size=2), verbose=False)
        print(f"{package.__name__}: {result['mean']:.2f}")
