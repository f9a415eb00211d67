"""Two torchrun agents on loopback, with two ranks each."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.kit import assert_once, free_port, notes, seen

SCRIPT = """
import os, signal, sys, torch, pytorch_lightning as pl
from torch.utils.data import DataLoader
from lightning_data import Trainer, share
from tests.kit import QUIET, Recorder, note, save_every

attempt = sys.argv[1]

def build():
    note("shared", attempt=attempt, node=int(os.environ["GROUP_RANK"]))
    return torch.arange(48)

class Data(pl.LightningDataModule):
    def prepare_data(self):
        note("per node", attempt=attempt, node=self.trainer.node_rank)

    def train_dataloader(self):
        return DataLoader(share(build), 2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(range(13), 2)

class Model(Recorder):
    def prepare_data(self):
        note("in all", attempt=attempt)

    def on_train_batch_start(self, *_):
        if attempt == "first" and self.global_step == 2 and self.global_rank == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    def validation_step(self, batch):
        self.log("mean", batch.float().mean(), sync_dist=True)

model = Model(attempt)
model.prepare_data_per_node = False
settings = {**QUIET, "enable_checkpointing": True}
trainer = Trainer(**settings, devices=2, num_nodes=2, strategy="ddp", callbacks=save_every(1))
trainer.fit(model, Data(), ckpt_path=None if attempt == "first" else "ckpt/2.ckpt")
note("result", mean=trainer.callback_metrics["mean"].item())
"""


def job(attempt):
    shared = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    agents = [
        subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *shared, f"--node-rank={node}", "job.py", attempt]
        )
        for node in (0, 1)
    ]
    try:
        return [agent.wait(180) for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_a_job_on_two_nodes_is_exact_and_restarts_after_a_kill():
    Path("job.py").write_text(SCRIPT)
    assert all(job("first"))
    assert job("second") == [0, 0]
    for tag in ("shared", "per node"):
        assert_once([record["node"] for record in notes(tag, attempt="second")], [0, 1])
    assert len(notes("in all", attempt="second")) == 1
    assert_once(seen("first", step=0) + seen("first", step=1) + seen("second"), range(48))
    assert notes("result") == [{"mean": 6}] * 4
