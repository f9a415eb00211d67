"""A user's program: fit with workers and validation, resume inside an epoch, test and predict."""

import multiprocessing
import os
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, get_worker_info
from torchmetrics import SumMetric

from lightning_data import cache, shard, share
from lightning_data.workers.processes import pool
from tests.kit import Augmented, Stream, Validating, note, save_every, trainer


def note_system(worker=None):
    note("system", worker=worker, platform=pool.sys.platform, distributed=torch.distributed.is_available())


class DiesOnce(Augmented):
    def __getitem__(self, i):
        if i == 5 and get_worker_info() and not Path("died").exists():
            Path("died").touch()
            os._exit(3)
        return super().__getitem__(i)


class Data(pl.LightningDataModule):
    def __init__(self, workers):
        super().__init__()
        self.workers = workers

    def setup(self, stage):
        self.offset = share(torch.full, (1,), 100)

    def loader(self, dataset, workers, **settings):
        settings.update(num_workers=workers, persistent_workers=workers > 0, worker_init_fn=note_system)
        stack = cache(torch.tensor)
        return DataLoader(dataset, 2, collate_fn=lambda ids: stack(ids) + self.offset, **settings)

    def train_dataloader(self):
        return self.loader(DiesOnce(12), min(self.workers, 1), shuffle=True)

    def val_dataloader(self):
        return self.loader(shard(Stream(5)), self.workers)

    test_dataloader = predict_dataloader = val_dataloader


class Model(Validating):
    def __init__(self, tag):
        super().__init__(tag)
        self.total = SumMetric()

    def training_step(self, batch, batch_idx):
        self.log("mean", batch.mean(), on_epoch=True, sync_dist=True)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.total.update(batch)
        self.log("total", self.total)


def fit(tag, workers, checkpoint=None):
    torch.manual_seed(0)
    run, model = trainer(1, max_epochs=2, callbacks=[save_every(2, tag)]), Model(tag)
    run.fit(model, Data(workers), ckpt_path=checkpoint)
    note("results", weight=model.weight.item(), **{k: v.item() for k, v in run.callback_metrics.items()})
    return run, model


if __name__ == "__main__":
    note_system()
    run, model = fit("whole", workers=0)
    run.test(model, Data(0))
    assert torch.cat(run.predict(model, Data(0))).tolist() == list(range(100, 105))
    run, _ = fit("resumed", workers=2, checkpoint="whole/2.ckpt")
    assert run.data_report()[0]["workers_replaced"] == 1
    assert not multiprocessing.active_children()
