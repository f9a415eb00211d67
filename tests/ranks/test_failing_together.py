"""One rank's failure reaches the others, with nobody to supervise them."""

import time
from datetime import timedelta

import pytest
import pytorch_lightning as pl
from torch.utils.data import DataLoader

from tests.kit import Ids, Recorder, notes, trainer, unsupervised


class Fails(pl.LightningDataModule):
    def __init__(self, hook, rank, others=None):
        super().__init__()
        self.hook, self.rank, self.others = hook, rank, others

    def run(self, hook):
        if hook == self.hook and self.trainer.global_rank == self.rank:
            raise FileNotFoundError("shard-0007 is missing")
        if hook == self.hook and self.others:
            self.others(self.trainer)

    def prepare_data(self):
        self.run("prepare_data")

    def setup(self, stage):
        self.run("setup")

    def train_dataloader(self):
        self.run("train_dataloader")
        return DataLoader(Ids(6))


@pytest.mark.parametrize(
    ("module", "ranks"),
    [
        (Fails("prepare_data", 0), 2),
        (Fails("setup", 1), 3),
        (Fails("setup", 0, others=lambda _: time.sleep(60)), 2),
        (Fails("train_dataloader", 1), 2),
        (Fails("train_dataloader", 0, others=lambda trainer: trainer.strategy.barrier()), 2),
    ],
    ids=["prepare_data", "setup", "setup, others busy", "hook", "hook, others in a barrier"],
)
def test_every_rank_raises_naming_rank_and_cause(module, ranks):
    unsupervised(ranks, module, enable_checkpointing=True)
    assert len(notes("errors")) == ranks
    for error in notes("errors"):
        assert "shard-0007" in error["text"]
        if error["rank"] == module.rank:
            assert error["kind"] == "FileNotFoundError"
        else:
            assert f"Rank {module.rank} failed in `{module.hook}`" in error["text"]


def test_a_slow_prepare_data_outlasts_the_collectives_time_out():
    class Slow(Fails):
        def prepare_data(self):
            time.sleep(4)

    strategy = pl.strategies.DDPStrategy(start_method="fork", timeout=timedelta(seconds=3))
    trainer(2, strategy).fit(Recorder(), Slow(None, None))
    assert len(notes("run")) == 6
