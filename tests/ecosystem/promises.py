"""What must hold on two ranks for any loader. ``build`` makes one, whose batches have the samples' numbers as "id".

The fraction of a number is left for augmentation.
"""

from collections import Counter

import pytest
import pytorch_lightning as pl
import torch

from tests import kit

N, BATCH = 45, 4  # neither ranks nor batches divide it
RANKS, EPOCHS = 2, 3


class Model(kit.Recorder):
    def ids(self, batch):
        return torch.as_tensor(batch["id"])

    def test_step(self, batch, batch_idx):
        super().test_step(batch, batch_idx)
        ids = self.ids(batch).long()
        self.log("square", ids.square().float().mean(), batch_size=len(ids), sync_dist=True)


def samples(tag="run", **match):
    return [int(i) for i in kit.seen(tag, **match)]


def fit(build, tag="run", ckpt_path=None, model=Model, **settings):
    """Returns the loader's row of the report."""
    pl.seed_everything(0, verbose=False)
    trainer = kit.trainer(RANKS, **{"max_epochs": EPOCHS, **settings})
    trainer.fit(model(tag), build, ckpt_path=ckpt_path)
    return next(row for row in trainer.data_report() if row["stage"] == "train")


def assert_trains(build, shuffles=True, padding=0, dropped=0, times=1, **settings):
    """Each epoch has each sample ``times`` times, but for at most ``padding`` and ``dropped``, which are reported."""
    row = fit(build, callbacks=[kit.save_every(1)], **settings)
    wanted, extra, missing = Counter(list(range(N)) * times), 0, 0
    for epoch in range(EPOCHS):
        got = Counter(samples(epoch=epoch))
        assert (got - wanted).total() <= padding, f"epoch {epoch} repeats {got - wanted}"
        assert (wanted - got).total() <= dropped, f"epoch {epoch} misses {wanted - got}"
        assert len(kit.batches(epoch=epoch, rank=0)) == len(kit.batches(epoch=epoch, rank=1))
        extra, missing = extra + (got - wanted).total(), missing + (wanted - got).total()
    extra = extra if settings.get("use_distributed_sampler", True) else None  # the report cannot know
    assert (row["samples"], row["repeated"], row["dropped"]) == (len(samples()), extra, missing)
    assert (samples(epoch=0, rank=0) != samples(epoch=1, rank=0)) == shuffles
    return row


def assert_resumes(build, **settings):
    """After `assert_trains`: from inside the first epoch, from its end, and from inside the second."""
    steps = len(kit.batches(epoch=0, rank=0))
    for step in (1, steps, steps + 3):
        fit(build, f"from{step}", f"ckpt/{step}.ckpt", **settings)
        for rank in range(RANKS):
            assert kit.batches(f"from{step}", rank=rank) == kit.batches(rank=rank)[step:], f"from step {step}"


def assert_trains_and_resumes(build, model=Model, **expected):
    row = assert_trains(build, model=model, **expected)
    assert_resumes(build, model=model)
    return row


def assert_evaluates(build, times=1, model=Model):
    trainer = kit.trainer(RANKS)
    (metrics,) = trainer.test(model(), build, verbose=False)
    kit.assert_once(samples(), list(range(N)) * times)
    assert metrics["square"] == pytest.approx(sum(i * i for i in range(N)) / N, rel=1e-6)
    assert samples(rank=0) and samples(rank=1)


class Rows(kit.Augmented):
    def __init__(self):
        super().__init__(N)

    def __getitem__(self, i):
        return {"id": super().__getitem__(i)}
