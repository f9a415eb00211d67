"""A hand-written Fabric loop that stops inside an epoch and goes on from there."""

import tempfile
from pathlib import Path

import torch
from lightning_fabric import Fabric
from torch.utils.data import DataLoader

from lightning_data import setup_dataloaders


def train(fabric, path, stop_after=None):
    model = torch.nn.Linear(1, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
    loader = setup_dataloaders(fabric, DataLoader(range(12), batch_size=2, shuffle=True))
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    if path.exists():
        fabric.load(path, state)
        fabric.print("resumed")
    for step, ids in enumerate(loader, 1):
        optimizer.zero_grad()
        fabric.backward(model(ids.float()[:, None]).square().mean())
        optimizer.step()
        fabric.print("samples", fabric.all_gather(ids).flatten().tolist())
        if step == stop_after:
            fabric.save(path, state)
            return


def main(fabric, path):
    train(fabric, path, stop_after=1)
    train(fabric, path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Fabric(accelerator="cpu", devices=2, strategy="ddp_fork").launch(main, Path(folder, "state.ckpt"))
