"""The Trainer, Fabric and a plain torch loop behind one function, so that a test can give each the same loaders."""

import os
import tempfile

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from lightning_fabric import Fabric

from lightning_data import DataConnector, DataOptions, setup_dataloaders
from tests.kit import Recorder, note, note_warnings, trainer

OWN_LOOPS = ["fabric", "plain"]
FRONT_ENDS = ["trainer", *OWN_LOOPS]


def on_ranks(count, program):
    """Runs `program()` on forked ranks of torch.distributed's world."""

    def rank(number, folder):
        dist.init_process_group("gloo", f"file://{folder}/store", rank=number, world_size=count)
        program()
        dist.barrier()
        dist.destroy_process_group()

    torch.multiprocessing.start_processes(rank, (tempfile.mkdtemp(dir=os.getcwd()),), count, start_method="fork")


def in_own_loop(front_end, ranks, program, **options):
    """Runs `program(prepare, rank)` on each rank, where `prepare(loader, stage)` is the front end's call."""
    data = DataOptions(**options)

    def with_fabric(fabric):
        note_warnings()
        program(
            lambda loader, stage="train": setup_dataloaders(fabric, loader, stage=stage, data=data), fabric.global_rank
        )

    def plain():
        note_warnings()
        program(DataConnector(data).prepare_dataloader, dist.get_rank() if ranks > 1 else 0)

    if front_end == "fabric":
        os.environ.pop("MASTER_PORT", None)
        Fabric(accelerator="cpu", devices=ranks, strategy="ddp_fork" if ranks > 1 else "auto").launch(with_fabric)
    elif ranks > 1:
        on_ranks(ranks, plain)
    else:
        plain()


def train(front_end, ranks, make, tag="run", epochs=2, save_at=None, resume=False, **options):
    """Notes each batch under `tag`, and each rank's row of the report. A run that saves at a step stops there."""
    torch.manual_seed(1 if resume else 0)  # the checkpoint must hold all that a resume needs
    if front_end == "trainer":
        return _fit(ranks, make, tag, epochs, save_at, resume, options)

    def loop(prepare, rank):
        loader, state = prepare(make()), torch.load("state") if resume else {"epoch": 0, "step": 0}
        if resume:
            loader.load_state_dict(state["loader"])
        step = state["step"]
        for epoch in range(state["epoch"], epochs):
            for batch in loader:
                note(tag, rank=rank, epoch=epoch, step=step, ids=batch.tolist())
                if (step := step + 1) == save_at:
                    state = {"loader": loader.state_dict(), "epoch": epoch, "step": step}
                    return torch.save(state, "state") if rank == 0 else None
        note(f"{tag}-report", **loader.data_report()[0])

    in_own_loop(front_end, ranks, loop, **options)


def _fit(ranks, make, tag, epochs, save_at, resume, options):
    class Saves(Recorder):
        def on_train_batch_end(self, *_):
            if self.global_step == save_at:
                self.trainer.save_checkpoint("state")

        def on_train_end(self):
            note(f"{tag}-report", **self.trainer.data_report()[0])

    run = trainer(ranks, max_epochs=epochs, max_steps=save_at or -1, options=options)
    run.fit(Saves(tag), make, ckpt_path="state" if resume else None)


def evaluate(front_end, ranks, make, output=lambda batch: batch, communicates=False, **options):
    """Notes each batch under "run", and what each rank gathers of the steps' `output` under "gathered"."""

    def step(batch, rank):
        if communicates:
            dist.barrier()
        note("run", rank=rank, ids=batch.tolist())
        return output(batch)

    class Collects(pl.LightningModule):
        def on_test_start(self):
            note_warnings()
            self.outputs = []

        def test_step(self, batch):
            self.outputs.append(step(batch, self.global_rank))

        def on_test_epoch_end(self):
            note("gathered", ids=self.trainer.gather_outputs(self.outputs).tolist())

        def on_test_end(self):
            note("run-report", **self.trainer.data_report()[0])

    def loop(prepare, rank):
        loader = prepare(make(), "test")
        note("gathered", ids=loader.gather_outputs([step(batch, rank) for batch in loader]).tolist())
        note("run-report", **loader.data_report()[0])

    if front_end == "trainer":
        trainer(ranks, options=options).test(Collects(), make, verbose=False)
    else:
        in_own_loop(front_end, ranks, loop, **options)
