"""Runs a program, and returns its trace: a list of events from every rank.

A sample's last two digits are its index. The digits above say which loader, epoch or buffer it came from.
"""

import random
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning import callbacks
from pytorch_lightning.utilities import rank_zero_only
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchmetrics import MeanMetric
from torchmetrics.classification import BinaryAUROC

from lightning_data import CombinedLoader, Trainer, shard
from tests.differential.programs import SHUFFLES, STREAMS
from tests.kit import Augmented, SizedStream, Stream, note, notes, trainer


class Samples(Augmented):
    def __init__(self, n, offset, noisy):
        self.n, self.offset, self.noisy, self.epoch = n, offset, noisy, torch.tensor(0)

    def __getitem__(self, i):
        return self.offset + 1000 * int(self.epoch) + (super().__getitem__(i) if self.noisy else i)


class EpochSamples(Samples):
    def set_epoch(self, epoch):
        self.epoch.fill_(epoch)


class EpochSampler:
    def __init__(self, n):
        self.n, self.epoch = n, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.n

    def __iter__(self):
        yield from random.Random(self.epoch).sample(range(self.n), self.n)


class Chunks:
    def __init__(self, sampler, size):
        self.sampler, self.size = sampler, size

    def __len__(self):
        return -(-len(self.sampler) // self.size)

    def __iter__(self):
        order = list(self.sampler)
        yield from (order[start : start + self.size] for start in range(0, len(order), self.size))


def members(group):
    group = group.iterables if isinstance(group, CombinedLoader) else group
    return list(group.values()) if isinstance(group, dict) else list(group) if isinstance(group, list) else [group]


def combine(loaders, how):
    if how in ("one", "list", "dict"):
        return {"one": loaders[0], "list": loaders, "dict": dict(zip("ab", loaders, strict=False))}[how]
    return CombinedLoader(loaders, how)


class Data:
    """Builds new loaders on each call. Only the generators and the buffer last."""

    def __init__(self, program, ranks, record):
        self.program, self.batch, self.record = program, program.batch // ranks, record
        self.generators = [torch.Generator().manual_seed(n) for n in range(len(program.train))]
        self.buffer = list(range(program.train[0].size))

    def train_dataloader(self):
        self.record("hook", name="train_dataloader")
        return combine([self.loader(each, n) for n, each in enumerate(self.program.train)], self.program.train_as)

    def val_dataloader(self):
        self.record("hook", name="val_dataloader")
        loaders = [self.loader(each, n, 500) for n, each in enumerate(self.program.val)]
        return combine(loaders, self.program.val_as) if loaders else []

    def loader(self, spec, position, offset=0):
        offset += 100 * position
        if spec.kind in STREAMS:
            dataset = shard((Stream if spec.kind == "stream" else SizedStream)(offset, offset + spec.size))
        elif offset == 0 and "fills a buffer" in self.program.habits:
            dataset = self.buffer
        else:
            dataset = (EpochSamples if spec.set_epoch else Samples)(
                spec.size, offset, self.program.comparison == "resume"
            )
            if spec.persistent:
                dataset.epoch.share_memory_()
        workers = {"num_workers": spec.workers, "persistent_workers": spec.persistent}
        if spec.kind == "batch sampler":
            return DataLoader(dataset, batch_sampler=Chunks(EpochSampler(spec.size), self.batch), **workers)
        order = {
            "shuffle": lambda: {"shuffle": True},
            "generator": lambda: {"shuffle": True, "generator": self.generators[position]},
            "weighted": lambda: {"sampler": WeightedRandomSampler([1, 2] * 5 + [0] * (spec.size - 10), spec.size)},
            "sampler": lambda: {"sampler": EpochSampler(spec.size)},
        }.get(spec.kind, dict)()
        return DataLoader(dataset, self.batch, drop_last=spec.drop_last, **order, **workers)


class LoaderHooks:
    def train_dataloader(self):
        return self.data.train_dataloader()

    def val_dataloader(self):
        return self.data.val_dataloader()


class DataModule(LoaderHooks, pl.LightningDataModule):
    def __init__(self, data):
        super().__init__()
        self.data = data


class Model(pl.LightningModule):
    def __init__(self, program, data, record):
        super().__init__()
        self.program, self.habits, self.data, self.record = program, program.habits, data, record
        dropout = torch.nn.Dropout(0.3 if program.comparison == "resume" else 0)
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.BatchNorm1d(4), dropout, torch.nn.Linear(4, 1))
        self.means = torch.nn.ModuleDict({name: MeanMetric() for name in ("train0", "val0", "val1")})
        self.aurocs = torch.nn.ModuleDict({name: BinaryAUROC() for name in self.means})
        self.outputs = []

    def own_loader(self):
        return members((self.trainer.datamodule or self).train_dataloader())[0]

    def configure_optimizers(self):
        self.record("hook", name="configure_optimizers")
        steps = len(self.own_loader()) if "plans by len" in self.habits else 5
        if "plans by estimated_stepping_batches" in self.habits:
            steps = max(1, self.trainer.estimated_stepping_batches)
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

    def step(self, stage, batch, batch_idx, loader=0):
        parts = [[] if part is None else part.tolist() for part in members(batch)]
        self.record("sanity" if self.trainer.sanity_checking else stage, batch=batch_idx, loader=loader, parts=parts)
        x = torch.tensor([sample for part in parts for sample in part], dtype=torch.float32)
        if self.program.comparison == "stock" and any(each.kind in SHUFFLES for each in self.program.train):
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
        x = torch.cat([x, x + 1])[:, None] / 26  # BatchNorm needs two rows
        return (self.net(x) - x).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.step("train", batch, batch_idx)
        if "keeps outputs" in self.habits:
            self.outputs.append(loss.detach())
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss = self.step("val", batch, batch_idx, dataloader_idx)
        self.log("val_loss_local", loss, batch_size=1)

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


class Peeks(pl.Callback):
    def on_fit_start(self, trainer, model):
        next(iter(model.own_loader()))


class SetsDatasetEpochs(pl.Callback):
    """Does on stock what our Trainer does by itself."""

    def on_train_epoch_start(self, trainer, model):
        for loader in members(trainer.train_dataloader):
            if isinstance(loader.dataset, EpochSamples):
                loader.dataset.set_epoch(trainer.current_epoch)


class Hooks(pl.Callback):
    """Records hooks and counters. Overriding `on_fit_start` would change when loaders are built."""

    def __init__(self, record):
        def counters(trainer, hook):
            names = "num_training_batches", "num_val_batches", "is_last_batch", "accumulate_grad_batches"
            record("hook", name=hook, **{name: getattr(trainer, name) for name in names})

        for hook in vars(pl.Callback):
            if hook.startswith(("on_train", "on_validation", "on_sanity", "on_before", "on_after", "on_fit_end")):
                setattr(self, hook, lambda trainer, *_, hook=hook, **__: counters(trainer, hook))


class Logger(pl.loggers.Logger):
    name, version = "trace", 0

    def __init__(self, record):
        super().__init__()
        self.record = record

    @rank_zero_only
    def log_metrics(self, metrics, step=None):
        for name in sorted(metrics.keys() - {"epoch", "data_wait_share"}):
            self.record("log", name=name, at=step, value=float(metrics[name]))

    def log_hyperparams(self, params):
        pass


class Saves(pl.plugins.TorchCheckpointIO):
    def __init__(self, record):
        super().__init__()
        self.record = record

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        if Path(path).name != ".temp.ckpt":  # in which ranks hand their weights to the launching process
            self.record("save", file=Path(path).name)
        super().save_checkpoint(checkpoint, path, storage_options)


def callback(name, folder):
    def saver(**when):
        return callbacks.ModelCheckpoint(folder, name.split()[1] + "-{epoch}-{step}", save_top_k=-1, **when)

    return {
        "save steps": lambda: saver(every_n_train_steps=1),
        "save epochs": lambda: saver(save_on_train_epoch_end=True, monitor="step"),  # savers need distinct keys
        "save validations": lambda: saver(save_on_train_epoch_end=False),
        "stop early": lambda: callbacks.EarlyStopping("val_score", patience=2, strict=False),
        "average weights": lambda: callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, device=None),
        "schedule accumulation": lambda: callbacks.GradientAccumulationScheduler({0: 2, 1: 1, 2: 3}),
        "monitor lr": callbacks.LearningRateMonitor,
    }[name]()


def fit(program, tag, ranks, kind, ckpt_path):
    def record(event, **more):
        if event != "hook" or program.comparison == "stock":
            note(tag, event=event, rank=run.global_rank, epoch=run.current_epoch, step=run.global_step, **more)

    used = [Hooks(record), *(callback(name, tag) for name in program.callbacks)]
    used += [Peeks()] * ("peeks when fit starts" in program.habits) + [SetsDatasetEpochs()] * (kind is pl.Trainer)
    run = trainer(ranks, kind=kind, callbacks=used, logger=Logger(record), plugins=[Saves(record)], **program.flags)
    data, given = Data(program, ranks, record), {}
    if program.source == "passed":
        data.passed = data.train_dataloader()
        given = {"train_dataloaders": data.passed, "val_dataloaders": data.val_dataloader()}
    elif program.source == "datamodule":
        given = {"datamodule": DataModule(data)}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = (ModelWithLoaders if program.source == "hooks" else Model)(program, data, record)
    run.fit(model, **given, ckpt_path=ckpt_path)


def trace(program, tag, ranks=1, kind=Trainer, ckpt_path=None):
    """Checkpoints go to the folder `tag`. A resumed run has another seed: the checkpoint must hold all it needs."""
    pl.seed_everything(program.seed + bool(ckpt_path), verbose=False)
    for _ in range(2 if "fits again" in program.habits else 1):
        fit(program, tag, ranks, kind, ckpt_path)
    return notes(tag)
