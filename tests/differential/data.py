"""Builds a program's datasets and loaders.

A sample's last two digits are its index. The digits above say which loader, epoch or buffer it came from.
"""

import json
import random
from typing import NamedTuple

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning_data import CombinedLoader, shard
from tests.differential.programs import STREAMS
from tests.kit import Augmented, SizedStream, Stream


class WithFeature(NamedTuple):
    """A sample with a float for `precision` to convert. Its id is a string, which no conversion rounds."""

    id: str
    feature: torch.Tensor


class Samples(Augmented):
    def __init__(self, n, offset, program):
        self.n, self.offset, self.epoch = n, offset, torch.tensor(0)
        self.noisy, self.has_feature = program.comparison == "resume", "precision" in program.flags

    def __getitem__(self, i):
        sample = self.offset + 1000 * int(self.epoch) + (super().__getitem__(i) if self.noisy else i)
        return WithFeature(json.dumps(sample), torch.ones(1, dtype=torch.float32)) if self.has_feature else sample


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


def ids(part):
    """The ids in one loader's part of a batch."""
    if isinstance(part, WithFeature):
        return [json.loads(sample) for sample in part.id]
    return [] if part is None else part.tolist()


def combine(loaders, how):
    if how in ("one", "list", "dict"):
        return {"one": loaders[0], "list": loaders, "dict": dict(zip("ab", loaders, strict=False))}[how]
    return CombinedLoader(loaders, how)


class Data:
    """Builds new loaders on each call. Only the generators and the buffer last."""

    def __init__(self, program, ranks, record):
        self.program, self.record = program, record
        self.batch = program.batch // ranks if program.splits else program.batch
        self.generators = [torch.Generator().manual_seed(n) for n in range(len(program.train))]
        self.buffer = list(range(program.train[0].size))

    def arguments_of(self, call):
        """The arguments that give this method of the Trainer its data."""
        if self.program.source == "hooks":
            return {}
        if self.program.source == "datamodule":
            return {"datamodule": DataModule(self)}
        if call == "fit":
            self.passed = self.train_dataloader()
            return {"train_dataloaders": self.passed, "val_dataloaders": self.val_dataloader()}
        return {"dataloaders": self.val_dataloader() if call == "validate" else self.held_out_dataloader(call)}

    def train_dataloader(self):
        self.record("hook", name="train_dataloader")
        return combine([self.loader(each, n) for n, each in enumerate(self.program.train)], self.program.train_as)

    def val_dataloader(self):
        self.record("hook", name="val_dataloader")
        loaders = [self.loader(each, n, 500) for n, each in enumerate(self.program.val)]
        return combine(loaders, self.program.val_as) if loaders else []

    def held_out_dataloader(self, stage):
        self.record("hook", name=f"{stage}_dataloader")
        return [self.loader(each, n, 700) for n, each in enumerate(self.program.held_out)]

    def loader(self, spec, position, offset=0):
        offset += 100 * position
        if spec.kind in STREAMS:
            dataset = (SizedStream if spec.sized else Stream)(offset, offset + spec.size)
            if self.program.splits:
                dataset = shard(dataset)
        elif offset == 0 and "fills a buffer" in self.program.habits:
            dataset = self.buffer
        else:
            dataset = (EpochSamples if spec.set_epoch else Samples)(spec.size, offset, self.program)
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
        return DataLoader(dataset, batch_size=self.batch, drop_last=spec.drop_last, **order, **workers)


class LoaderHooks:
    def train_dataloader(self):
        return self.data.train_dataloader()

    def val_dataloader(self):
        return self.data.val_dataloader()

    def test_dataloader(self):
        return self.data.held_out_dataloader("test")

    def predict_dataloader(self):
        return self.data.held_out_dataloader("predict")


class DataModule(LoaderHooks, pl.LightningDataModule):
    def __init__(self, data):
        super().__init__()
        self.data = data
