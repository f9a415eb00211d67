"""Stops a short run at every step, resumes it, and compares it with the run that was never stopped."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch

from tests.kit import Recorder, Validating, notes, trainer
from tests.versions import weights_only


class Noisy(Validating):
    """Draws from every generator, and has an optimizer and a scheduler with state."""

    def __init__(self, tag):
        super().__init__(tag)
        self.weight = torch.nn.Parameter(torch.linspace(0, 1, 8))

    def ids(self, batch):
        return torch.cat([part for part in batch if part is not None]) if isinstance(batch, list) else batch

    def record(self, stage, batch, **more):
        if not self.trainer.sanity_checking:
            super().record(stage, batch, **more)
        noise = np.random.randn() + random.random()
        return (torch.nn.functional.dropout(self.weight, 0.5) - self.ids(batch).float().mean() - noise).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


class Joins(Recorder):
    ids = Noisy.ids


class SavesIn(pl.Callback):
    """Keeps a checkpoint from every call of these hooks."""

    def __init__(self, hooks):
        self.count = 0
        for hook in hooks:
            setattr(self, hook, lambda trainer, *_, hook=hook, **__: self.save(trainer, hook))

    def save(self, trainer, hook):
        self.count += 1
        trainer.save_checkpoint(f"ckpt/{self.count:03}-{trainer.global_step}-{hook}.ckpt")


def assert_resumes_anywhere(loaders, ranks=1, hooks=("on_train_batch_end",), model=Noisy, max_epochs=2, **settings):
    """`loaders` makes the arguments of `fit`. Resumed runs have other seeds: the checkpoint must hold all it needs."""

    def run(tag, seed, ckpt_path=None, callbacks=()):
        torch.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        module, made = model(tag), loaders()
        fit = trainer(ranks, max_epochs=max_epochs, callbacks=list(callbacks), **settings).fit
        fit(module, *(made if isinstance(made, tuple) else (made,)), **weights_only(ckpt_path))
        return module.weight

    shutil.rmtree("ckpt", ignore_errors=True)
    weight = run("whole", 0, callbacks=[SavesIn(hooks)])
    checkpoints = sorted(Path("ckpt").iterdir())
    assert len(checkpoints) > 1
    for number, path in enumerate(checkpoints, 1):
        resumed = run(path.stem, number, path)
        step = int(path.stem.split("-")[1])
        for rank in range(ranks):
            whole, tail = notes("whole", rank=rank), notes(path.stem, rank=rank)
            assert tail == whole[len(whole) - len(tail) :], path
            assert [r for r in tail if r["stage"] == "train"] == [
                r for r in whole if r["stage"] == "train" and r["step"] >= step
            ], path
        assert torch.equal(resumed, weight) if ranks <= 2 else torch.allclose(resumed, weight), path
