"""Whole epochs of real models on one CUDA GPU. The limit is stock's `fit` on one batch that already lies there."""

import argparse
import itertools
import tempfile
from collections import defaultdict
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
import torchmetrics
import torchvision
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchdata import nodes
from torchvision import transforms

import lightning_data
from benchmarks.__main__ import spread
from benchmarks.contenders import timed_fit
from benchmarks.epochs import TimesEpochs
from benchmarks.workloads import Trivial
from lightning_data.workers.transport import cuda

CLASSES = 10
TO_TENSOR = [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]


class Classifier(TimesEpochs):
    def __init__(self, net):
        super().__init__()
        self.net = net.to(memory_format=torch.channels_last)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES, validate_args=False)

    def forward(self, inputs):
        return self.net(inputs.contiguous(memory_format=torch.channels_last) if inputs.ndim == 4 else inputs)

    def training_step(self, batch):
        self.accuracy.update((scores := self(batch[0])).detach(), batch[1])
        self.log("loss", loss := nn.functional.cross_entropy(scores, batch[1]))
        return loss

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def on_train_epoch_end(self):
        torch.get_device_module(self.device).synchronize()
        super().on_train_epoch_end()

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), 0.001, momentum=0.9)


class Pictures(Trivial):
    """``stored`` are served in turn."""

    def __init__(self, size, stored, *steps):
        super().__init__(size)
        self.stored, self.transform = stored, transforms.Compose(steps)

    def __getitem__(self, index):
        return self.transform(self.stored[index % len(self.stored)]), index % CLASSES


def mlp():
    return nn.Sequential(nn.Linear(128, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, CLASSES))


def resnet(name):
    return partial(torchvision.models.get_model, name, num_classes=CLASSES)


def workloads(scale, workers, folder):
    """Each gives the model's maker and the loaders."""

    def loader(make, batches, batch_size, shuffle=True, **settings):
        size, settings = max(batch_size // scale, 2), {"num_workers": workers, "pin_memory": True, **settings}
        return DataLoader(make(size * max(batches // scale, 2)), size, shuffle, **settings)

    def table(size):
        return TensorDataset(torch.rand(size, 128), torch.randint(CLASSES, (size,)))

    def small(augmentation, size):
        stored = np.random.randint(255, size=(size, 32, 32, 3), dtype=np.uint8)
        return Pictures(size, stored, Image.fromarray, *augmentation, *TO_TENSOR)

    def cifar(**settings):
        augmentation = transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()
        train = loader(partial(small, augmentation), 98, 512, **settings)
        return resnet("resnet18"), train, loader(partial(small, ()), 20, 512, False, **settings)

    def ready(side, size):
        return Pictures(size, torch.rand(512, 3, side, side))

    def jpegs(size):
        paths = [Path(folder, name) for name in ("china.jpg", "flower.jpg")]
        for path in paths:
            Image.open(files("sklearn.datasets.images") / path.name).resize((500, 375)).save(path, quality=90)
        augmentation = transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()
        return Pictures(size, paths, Image.open, *augmentation, *TO_TENSOR)

    inline = {"num_workers": 0, "pin_memory": False}
    return {
        "table": lambda: (mlp, loader(table, 128, 4096, **inline)),
        "cifar": cifar,
        "cifar-persistent": partial(cifar, persistent_workers=True),
        "tensors": lambda: (resnet("resnet18"), loader(partial(ready, 224), 60, 256)),
        "tensors-unpinned": lambda: (resnet("resnet18"), loader(partial(ready, 224), 60, 256, pin_memory=False)),
        "jpeg": lambda: (resnet("resnet50"), loader(jpegs, 48, 256)),
        "launch-bound": lambda: (resnet("resnet50"), loader(partial(ready, 64), 150, 8, **inline)),
    }


class Repeated:
    def __init__(self, loader, device):
        self.loader = loader
        self.batch = [each.to(device) for each in fetch(loader.dataset, range(loader.batch_size))]

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return itertools.repeat(self.batch, len(self))


def fetch(dataset, indices):
    return default_collate([dataset[index] for index in indices])


class Nodes(Repeated):
    """torchdata.nodes with processes, pinning and prefetch."""

    def __iter__(self):
        loader, node = self.loader, nodes.SamplerWrapper(self.loader.batch_sampler)
        load = partial(fetch, loader.dataset)
        node = nodes.ParallelMapper(node, load, loader.num_workers, method="process", multiprocessing_context="fork")
        node = nodes.PinMemory(node) if self.batch[0].is_cuda else node
        yield from nodes.Loader(nodes.Prefetcher(node, 2 * max(loader.num_workers, 1)))


def race(net, loaders, device, rounds):
    def epoch_time(kind=pl.Trainer, wrap=lambda loader, _: loader, **settings):
        settings.update(accelerator=device, devices=1, max_epochs=3, num_sanity_val_steps=0)
        settings.update(precision="bf16-mixed" if device == "cuda" else 32, limit_val_batches=len(loaders) - 1.0)
        timed_fit(kind, model := Classifier(net()), *(wrap(loader, device) for loader in loaders), **settings)
        return model.epoch_time()

    ratios = defaultdict(list)
    for _ in range(rounds):
        limit, stock = epoch_time(wrap=Repeated), epoch_time()
        static = epoch_time(lightning_data.Trainer, data={"static_datasets": True})
        times = {"ours": epoch_time(lightning_data.Trainer), "static": static, "limit": limit}
        for name, seconds in {**times, "torchdata.nodes": epoch_time(wrap=Nodes)}.items():
            ratios[f"stock / {name}"].append(stock / seconds)
        ratios["static / limit"].append(static / limit)
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"any of: {', '.join(workloads(1, 0, ''))}")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--workers", type=int, default=12)
    parser.add_argument("--cuda-feed", action="store_true", help="turn on page-locked slabs and the side stream")
    parser.add_argument("--dry-run", action="store_true", help="check this script on the CPU, with little data")
    arguments = parser.parse_args()
    if not (arguments.dry_run or torch.cuda.is_available()):
        parser.error("this needs a CUDA GPU, and a build of torch for it: `make bench-gpu TORCH=...`")
    cuda._ENABLED |= arguments.cuda_feed
    torch.backends.cudnn.benchmark = True
    with tempfile.TemporaryDirectory() as folder:
        known = workloads(128 if arguments.dry_run else 1, arguments.workers, folder)
        if unknown := set(arguments.only) - set(known):
            parser.error(f"no such benchmark: {', '.join(unknown)}")
        for name in arguments.only or known:
            net, *loaders = known[name]()
            ratios = race(net, loaders, "cpu" if arguments.dry_run else "cuda", arguments.rounds)
            print(f"{name}: " + "; ".join(f"{label} {spread(values)}" for label, values in ratios.items()), flush=True)


if __name__ == "__main__":
    main()
