"""The module that a program trains. It records each batch, and has the program's habits."""

import pytorch_lightning as pl
import torch
from torch.optim import lr_scheduler
from torchmetrics import MeanMetric
from torchmetrics.classification import BinaryAUROC

from tests.differential.data import LoaderHooks, WithFeature, ids, members
from tests.differential.programs import SHUFFLES


class Model(pl.LightningModule):
    def __init__(self, program, data, record):
        super().__init__()
        self.program, self.habits, self.data, self.record = program, program.habits, data, record
        dropout = torch.nn.Dropout(0.3 if program.comparison == "resume" else 0)
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.BatchNorm1d(4), dropout, torch.nn.Linear(4, 1))
        self.means = torch.nn.ModuleDict({name: MeanMetric() for name in ("train0", "val0", "val1", "test0", "test1")})
        self.aurocs = torch.nn.ModuleDict({name: BinaryAUROC() for name in self.means})
        self.outputs = []

    def own_loader(self):
        return members((self.trainer.datamodule or self).train_dataloader())[0]

    def configure_optimizers(self):
        self.record("hook", name="configure_optimizers")
        steps = len(self.own_loader()) if "plans by len" in self.habits else 5
        if "plans by estimated_stepping_batches" in self.habits:
            steps = min(max(1, self.trainer.estimated_stepping_batches), 1000)  # an endless run's is infinite
            self.record("plan", steps=steps)
        optimizer = torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)
        if self.program.scheduler == "plateau":
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return [optimizer], [{"scheduler": plateau, "monitor": "val_score", "strict": False}]
        decay = {
            "scheduler": lr_scheduler.ExponentialLR(optimizer, 1 - 0.5 / steps),
            "interval": self.program.scheduler,
        }
        return [optimizer], [decay] if self.program.scheduler else []

    def record_batch(self, stage, batch, batch_idx, loader):
        """Returns the ids of all its samples."""
        parts = [ids(part) for part in members(batch)]
        dtypes = [str(part.feature.dtype) for part in members(batch) if isinstance(part, WithFeature)]
        seen = {"parts": parts, "dtypes": dtypes, "inference": torch.is_inference_mode_enabled()}
        event = "sanity" if self.trainer.sanity_checking else stage
        self.record(event, call=self.trainer.state.fn, batch=batch_idx, loader=loader, **seen)
        return [sample for part in parts for sample in part]

    def step(self, stage, batch, batch_idx, loader=0):
        x = torch.tensor(self.record_batch(stage, batch, batch_idx, loader), dtype=torch.float32)
        reordered = any(each.kind in SHUFFLES or self.program.reshuffles(each) for each in self.program.train)
        if self.program.comparison == "stock" and reordered:
            x = x // 100 + torch.arange(len(x)) + batch_idx  # so that logs and weights do not depend on the order
        x = x % 23 + self.global_step % 3
        for how in self.program.logs:
            name = f"{stage}_{how['reduce_fx']}_{'synced' if how['sync_dist'] else 'local'}"
            value = getattr(x, how["reduce_fx"])()
            self.log(name if how["on_epoch"] else f"{name}_step", value, batch_size=len(x), **how)
        mean, auroc = self.means[f"{stage}{loader}"], self.aurocs[f"{stage}{loader}"]
        every = self.program.compute_every if stage == "val" else 0
        if "tensor metric" in self.habits or every:
            mean.update(x)
            if every and (batch_idx + 1) % every == 0:
                self.record("hook", name="compute", value=float(mean.compute()))
            self.log(f"{stage}_metric", mean, on_step=False, on_epoch=True)
        if "list metric" in self.habits:
            auroc.update(x / 26, x.long() % 2)
            self.log(f"{stage}_list_metric", auroc, on_step=False, on_epoch=True)
        x = torch.cat([x, x + 1])[:, None].to(self.dtype) / 26  # BatchNorm needs two rows
        return (self.net(x) - x).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.step("train", batch, batch_idx)
        if "keeps outputs" in self.habits:
            self.outputs.append(loss.detach())
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss = self.step("val", batch, batch_idx, dataloader_idx)
        self.log("val_loss_local", loss, batch_size=1)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.step("test", batch, batch_idx, dataloader_idx)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.record_batch("predict", batch, batch_idx, dataloader_idx)

    def on_validation_epoch_end(self):
        self.log("val_score", float(self.global_step * 3 % 5))

    def on_train_batch_end(self, *_):
        self.record("hook", name="module.on_train_batch_end")

    def on_train_epoch_start(self):
        """Leaves the data as it is in epoch 0, whose iterator stock has made before this hook."""
        self.record("hook", name="module.on_train_epoch_start")
        epoch = self.current_epoch
        if "fills a buffer" in self.habits:
            self.data.buffer[:] = range(1000 * epoch, 1000 * epoch + self.program.train[0].size)
        if "changes its own loader" in self.habits and (dataset := self.own_loader().dataset) is not self.data.buffer:
            dataset.offset = 900
        if "peeks when an epoch starts" in self.habits:
            next(iter(self.own_loader()))
        if "swaps a member" in self.habits and epoch:
            new = self.data.loader(self.program.train[0], 0, 1000 * epoch)
            self.data.passed.flattened = [new, *self.data.passed.flattened[1:]]
        if "reseeds when an epoch starts" in self.habits and epoch:
            self.reseed()
        if "sets epochs" in self.habits:
            for spec, loader in zip(self.program.train, members(self.trainer.train_dataloader), strict=True):
                if spec.set_epoch:
                    loader.dataset.set_epoch(7 * epoch)
                if "sampler" in spec.kind:
                    (loader if spec.kind == "sampler" else loader.batch_sampler).sampler.set_epoch(7 * epoch)

    def on_train_epoch_end(self):
        self.record("hook", name="module.on_train_epoch_end")
        if "keeps outputs" in self.habits:
            self.log("train_list_local", torch.stack(self.outputs).mean())
            self.outputs.clear()
        if "fills a buffer" in self.habits and not self.trainer.reload_dataloaders_every_n_epochs:
            self.data.buffer.clear()
        if "reseeds when an epoch ends" in self.habits:
            self.reseed()

    def reseed(self):
        for n, generator in enumerate(self.data.generators):
            generator.manual_seed(50 + n)

    def on_save_checkpoint(self, checkpoint):
        if self.program.comparison == "resume":
            self.record("dump")  # on every rank, whereas only rank 0 writes the file

    def on_fit_end(self):
        if self.global_rank == 0:  # a checkpoint does not hold the other ranks' BatchNorm statistics
            self.record("weights", weights=[tensor.flatten().tolist() for tensor in self.net.state_dict().values()])


class ModelWithLoaders(LoaderHooks, Model):
    pass
