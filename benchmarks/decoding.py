"""Jobs that wait for images to be decoded: stock Lightning, `cache`, MONAI's runtime cache, and the limit.

The limit is stock Lightning on images that were decoded beforehand, into memory that its workers inherit.
"""

import random
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset

import lightning_data
from benchmarks.contenders import timed_fit
from benchmarks.epochs import TimesEpochs


class TimesFirstEpoch(TimesEpochs):
    def on_fit_start(self):
        self.start = time.perf_counter()

    def first_epoch_time(self):
        return self.ends[0] - self.start


def decode(path, shrink):
    from PIL import Image

    image = Image.open(path).convert("RGB")
    return image.resize((341, 256)) if shrink else image


def random_crop(image):
    from PIL import Image

    side = random.randint(image.height // 2, image.height)
    left, top = random.randint(0, image.width - side), random.randint(0, image.height - side)
    crop = image.resize((224, 224), Image.BILINEAR, (left, top, left + side, top + side))
    return torch.from_numpy(np.array(crop)).permute(2, 0, 1)


class Photos(Dataset):
    def __init__(self, paths, load):
        self.paths, self.load = paths, load

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return random_crop(self.load(self.paths[index]))


def monai_photos(paths, load):
    """MONAI keeps the results of its own kind of transform, up to the first that is random or of another kind."""
    from monai.data import CacheDataset
    from monai.transforms import Transform

    class Load(Transform):
        def __call__(self, path):
            return load(path)

    settings = {"runtime_cache": "processes", "copy_cache": False, "as_contiguous": False, "progress": False}
    return CacheDataset(paths, [Load(), random_crop], **settings)


def write_images(folder, size, suffix, count):
    from PIL import Image
    from sklearn.datasets import load_sample_images

    paths = [Path(folder, f"{number}.{suffix}") for number in range(count)]
    for path, photo in zip(paths, load_sample_images().images, strict=False):
        Image.fromarray(photo).resize(size).save(path, quality=90)
    for number, path in enumerate(paths[2:]):
        path.write_bytes(paths[number % 2].read_bytes())
    return paths


def image_job(name, size, suffix, count, shrink=False):
    def fit(kind, dataset):
        loader = DataLoader(dataset, 32, shuffle=True, num_workers=2, multiprocessing_context="fork")
        timed_fit(kind, model := TimesFirstEpoch(), loader, max_epochs=3)
        return model

    with tempfile.TemporaryDirectory() as folder:
        paths, load = write_images(folder, size, suffix, count), partial(decode, shrink=shrink)
        fit(lightning_data.Trainer, Photos(paths[:2], load))  # or the first contender would pay for imports
        stock = fit(pl.Trainer, Photos(paths, load))
        cached = {"ours": fit(lightning_data.Trainer, Photos(paths, lightning_data.cache(load)))}
        limit = fit(pl.Trainer, Photos(paths, {path: load(path) for path in paths}.__getitem__))
        if find_spec("monai"):
            cached["MONAI"] = fit(pl.Trainer, monai_photos(paths, load))
    ratios = {f"{name}: stock / limit": stock.epoch_time() / limit.epoch_time()}
    for who, run in cached.items():
        ratios[f"{name}: stock / {who}"] = stock.epoch_time() / run.epoch_time()
        ratios[f"{name}: limit / {who}"] = limit.epoch_time() / run.epoch_time()
        ratios[f"{name}: first epoch, {who} / stock"] = run.first_epoch_time() / stock.first_epoch_time()
    return ratios


def photos():
    return image_job("photos", (1600, 1200), "jpg", 192, shrink=True)


def imagenet():
    return image_job("imagenet", (500, 375), "jpg", 960)


def png():
    return image_job("png", (500, 375), "png", 384)
