"""Trains and predicts on a folder of images of which three are corrupt, on two ranks with a worker each.

The dataset catches no errors. Training puts other images in place of the bad ones, and prediction leaves them out.
"""

import csv
import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_data import DataOptions, Trainer

# Leave out Lightning's start-up lines, its advice on workers, and torch's warnings about Lightning's own code.
for package in ("pytorch_lightning", "lightning_fabric"):
    logging.getLogger(package).setLevel(logging.WARNING)
warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec)")

CLASSES = ("red", "green", "blue")


def make_images(root):
    for channel, name in enumerate(CLASSES):
        (root / name).mkdir()
        for number in range(40):
            pixels = np.random.randint(180, size=(32, 32, 3), dtype=np.uint8)
            pixels[..., channel] += 60
            Image.fromarray(pixels).save(root / name / f"{number:02}.jpg")
    (root / "blue/07.jpg").write_bytes(b"")
    (root / "green/21.jpg").write_text("<html>404 Not Found</html>")
    (root / "red/33.jpg").write_bytes((root / "red/33.jpg").read_bytes()[:-200])


class ImageFolder(Dataset):
    def __init__(self, root):
        self.root, self.files = root, sorted(path.relative_to(root) for path in root.glob("*/*.jpg"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        with Image.open(self.root / self.files[index]) as image:
            pixels = torch.from_numpy(np.array(image.convert("RGB")))
        return pixels.permute(2, 0, 1) / 255 - 0.5, CLASSES.index(self.files[index].parent.name)


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def predict_step(self, batch):
        return self.net(batch[0]).argmax(1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.03)


class Writer(pl.callbacks.BasePredictionWriter):
    """Each rank writes a file of its own, with the id, the file name and the predicted class of each image."""

    def __init__(self, folder, files):
        super().__init__("batch")
        self.folder, self.files = folder, files

    def write_on_batch_end(self, trainer, module, prediction, batch_indices, batch, batch_idx, dataloader_idx):
        with open(self.folder / f"rank-{trainer.global_rank}.csv", "a", newline="") as file:
            for index, label in zip(batch_indices, prediction.tolist(), strict=True):
                csv.writer(file).writerow([index, self.files[index], CLASSES[label]])


if __name__ == "__main__":
    pl.seed_everything(0)
    with tempfile.TemporaryDirectory() as folder:
        make_images(root := Path(folder))
        dataset, model = ImageFolder(root), Classifier()
        trainer = Trainer(
            data=DataOptions(max_bad_samples=5),
            callbacks=Writer(root, dataset.files),
            accelerator="cpu",
            devices=2,
            strategy="ddp_fork",
            max_epochs=3,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.fit(model, DataLoader(dataset, 8, shuffle=True, num_workers=1))
        trainer.predict(model, DataLoader(dataset, 8, num_workers=1), return_predictions=False)
        rows = [row for path in sorted(root.glob("rank-*.csv")) for row in csv.reader(path.read_text().splitlines())]

    report = trainer.data_report()
    print(f"\nWhat happened to the data, from trainer.data_report():\n\n{report}\n")
    for loader in report:
        print(f"corrupt files in {loader['name']}:", *(dataset.files[index] for index in loader["bad_samples"]))
    names, right = {name for _, name, _ in rows}, sum(Path(name).parent.name == label for _, name, label in rows)
    print(f"\nwrote {len(rows)} predictions for {len(dataset)} files, such as {','.join(rows[0])}; {right} are right")
    print("no prediction for:", *(file for file in dataset.files if str(file) not in names))
