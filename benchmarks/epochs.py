"""Short epochs with validation, as a GPU job has them, on a machine without a GPU.

Sleeps stand in for the GPU and for workers on cores of their own. Ballast makes a fork as slow as after loading CUDA.
"""

import time

import pytorch_lightning as pl
from torch.utils.data import DataLoader

import lightning_data
from benchmarks.contenders import timed_fit
from benchmarks.workloads import Idle, Trivial

WORKERS, TRAINING_BATCHES, VALIDATION_BATCHES = 12, 98, 20
STEP, LOAD = 0.010, 0.060  # seconds for a batch


class Loading(Trivial):
    def __getitem__(self, index):
        time.sleep(LOAD)
        return index


class TimesEpochs(Idle):
    ends = ()

    def on_train_epoch_end(self):
        self.ends += (time.perf_counter(),)

    def epoch_time(self):
        """The first epoch warms up."""
        return (self.ends[-1] - self.ends[0]) / (len(self.ends) - 1)


class Sleeps(TimesEpochs):
    def training_step(self, batch):
        time.sleep(STEP)
        return super().training_step(batch)

    def validation_step(self, batch):
        time.sleep(STEP / 3)


def epochs():
    def measure(kind, train, val, **settings):
        timed_fit(kind, model := Sleeps(), train, val, max_epochs=4, num_sanity_val_steps=0, **settings)
        return model.epoch_time()

    ballast = [bytes([i % 256]) * 4000 for i in range(600_000)]
    loaders = (
        DataLoader(Loading(TRAINING_BATCHES), shuffle=True, num_workers=WORKERS),
        DataLoader(Loading(VALIDATION_BATCHES), num_workers=WORKERS),
    )
    stock, ours = measure(pl.Trainer, *loaders), measure(lightning_data.Trainer, *loaders)
    static = measure(lightning_data.Trainer, *loaders, data={"static_datasets": True})
    limit = measure(pl.Trainer, range(TRAINING_BATCHES), range(VALIDATION_BATCHES))
    del ballast
    return {
        "epochs: stock / ours": stock / ours,
        "epochs: stock / ours with static_datasets": stock / static,
        "epochs: ours with static_datasets / limit": static / limit,
    }
