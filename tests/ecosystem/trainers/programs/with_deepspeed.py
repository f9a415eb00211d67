"""A run under DeepSpeed that saves at every step and every epoch's end, and then a resume from each checkpoint.

The arguments are the number of ranks, the ZeRO stage, and the batches in an epoch. It accumulates over two batches.
"""

import sys
import warnings
from pathlib import Path

import deepspeed
import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy
from torch.utils.data import DataLoader

from lightning_data import Trainer
from tests.kit import QUIET, Ids, note

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile an all-reduce; gloo has its own


class OnCpu(DeepSpeedStrategy):
    """Less Lightning's checks for a GPU."""

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()

    def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
        engine, optimizer, _, _ = deepspeed.initialize(
            config=self.config, model=model, optimizer=optimizer, lr_scheduler=lr_scheduler, dist_init_required=False
        )
        return engine, optimizer


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
        self.ids = []

    def training_step(self, batch):
        self.ids += batch.tolist()
        inputs = batch.float()[:, None] / 10
        return (self.layers(inputs) - inputs).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)

    def on_train_end(self):
        with deepspeed.zero.GatheredParameters(list(self.parameters())):
            self.weights = torch.nn.utils.parameters_to_vector(self.parameters()).tolist()


class Save(pl.Callback):
    """Keeps `<batches done>.ckpt` and `<batches done>-end.ckpt`."""

    done = 0

    def on_train_batch_end(self, trainer, *_):
        self.done += 1
        trainer.save_checkpoint(f"{self.done}.ckpt")

    def on_train_epoch_end(self, trainer, _):
        trainer.save_checkpoint(f"{self.done}-end.ckpt")


def fit(name, ckpt_path=None, **settings):
    ranks, stage, batches = map(int, sys.argv[1:])
    torch.manual_seed(0)
    model = Model()
    settings = {**QUIET, "max_epochs": 3, "accumulate_grad_batches": 2, **settings}
    run = Trainer(devices=ranks, strategy=OnCpu(stage=stage), **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.fit(model, DataLoader(Ids(2 * ranks * batches), 2, shuffle=True), ckpt_path=ckpt_path)
    told = [str(each.message) for each in caught if str(each.message).startswith("This checkpoint")]
    note("runs", name=name, rank=run.global_rank, ids=model.ids, weights=model.weights, told=told)
    run.strategy.barrier()


if __name__ == "__main__":
    fit("whole", callbacks=[Save()])
    for path in sorted(Path().glob("*.ckpt")):
        if int(path.stem.partition("-")[0]) <= 2 * int(sys.argv[3]):  # in the first two epochs
            fit(path.stem, path)
