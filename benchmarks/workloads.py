"""The users' code: datasets, loaders and models that are the same for every contender."""

import io
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset


class Idle(pl.LightningModule):
    """The least that a model can do and still take an optimizer step."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class SmallNet(Idle):
    def __init__(self):
        super().__init__()
        blocks = [(nn.Conv2d(a, b, 3, 2), nn.ReLU()) for a, b in ((3, 8), (8, 16), (16, 32))]
        self.net = nn.Sequential(*sum(blocks, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])


class Trivial(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index


class Tokens(Trivial):
    def __init__(self, size):
        super().__init__(size)
        self.columns = {name: torch.randint(30_000, (size, 128)) for name in "abcdef"}

    def __getitem__(self, index):
        return {name: column[index] for name, column in self.columns.items()}


class Images(Trivial):
    def __init__(self, size):
        super().__init__(size)
        self.images = torch.rand(16, 3, 224, 224)

    def __getitem__(self, index):
        return self.images[index % 16], index % 2


class Latent(Trivial):
    def __getitem__(self, index):
        time.sleep(0.005)
        return torch.zeros(32)


class Jpegs(Trivial):
    """Decodes scikit-learn's two sample photographs, with a random crop and flip."""

    def __init__(self, size):
        from importlib.resources import files

        super().__init__(size)
        self.files = [(files("sklearn.datasets.images") / name).read_bytes() for name in ("china.jpg", "flower.jpg")]

    def __getitem__(self, index):
        from PIL import Image

        left, top = np.random.randint(300), np.random.randint(100)
        image = Image.open(io.BytesIO(self.files[index % 2])).resize((112, 112), box=(left, top, left + 320, top + 320))
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
        return pixels.flip(2) if np.random.rand() < 0.5 else pixels, index % 2


@dataclass(frozen=True)
class Workload:
    make: Callable[[], Dataset]
    batch_size: int
    workers: int = 0
    threads: int = 0
    repeats: int = 1  # of each round, where a run is so short that noise matters
    model: type[pl.LightningModule] = Idle

    @cache  # noqa: B019  (workloads live as long as the run)
    def dataset(self):
        return self.make()

    def loader(self):
        return DataLoader(self.dataset(), self.batch_size, shuffle=True, num_workers=self.workers)


WORKLOADS = {
    "table": Workload(lambda: TensorDataset(torch.rand(500_000, 32), torch.randint(10, (500_000,))), 1024, repeats=3),
    "tokens": Workload(lambda: Tokens(16_000), 16, workers=2),
    "images": Workload(lambda: Images(64 * 100), 64, workers=2),
    "latency": Workload(lambda: Latent(32 * 100), 32, workers=2, threads=16),
    "overhead": Workload(lambda: Trivial(2000), 1, repeats=3),
    "jpeg": Workload(lambda: Jpegs(32 * 40), 32, workers=2, model=SmallNet),
}
