"""What `on_train_epoch_start` does to sharded tensors happens once, though a resume runs the hook again."""

import multiprocessing
import os

import pytest
import pytorch_lightning as pl
import torch
from torch.distributed._composable.fsdp import fully_shard  # its only name in torch 2.4
from torch.distributed._tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from tests.kit import Ids, free_port, note, notes, save_every, trainer
from tests.versions import needs


class Halves(pl.LightningModule):
    def __init__(self, tag, axis, outputs):
        super().__init__()
        self.tag, self.axis = tag, axis
        self.net = torch.nn.Linear(1, outputs, bias=False)
        self.net.weight.data = torch.arange(1.0, outputs + 1)[:, None]

    def configure_model(self):
        mesh = self.device_mesh[self.axis]
        if self.axis == "data_parallel":
            fully_shard(self.net, mesh=mesh)
        else:
            parallelize_module(self.net, mesh, ColwiseParallel())
        self.register_buffer("sharded", distribute_tensor(torch.arange(1.0, 5), mesh, [Shard(0)]))
        self.register_buffer("plain", torch.ones(1))

    def tensors(self):
        momentum = [state["momentum_buffer"] for state in self.trainer.optimizers[0].state.values()]
        return [*self.parameters(), *self.buffers(), *momentum]

    @torch.no_grad()
    def on_train_epoch_start(self):
        for tensor in self.tensors():
            tensor.mul_(0.5)

    def training_step(self, batch):
        return self.net(batch.float()[:, None]).sum()

    def on_train_end(self):
        whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in self.tensors()]
        note(self.tag, values=[each.tolist() for each in whole])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def fit_and_resume(rank, port, axis, outputs):
    os.environ["LOCAL_RANK"] = str(rank)
    for tag, checkpoint in (("whole", None), ("resumed", "whole/5.ckpt")):
        strategy = pl.strategies.ModelParallelStrategy(*((2, 1) if axis == "data_parallel" else (1, 2)))
        run = trainer(2, strategy, max_epochs=2, limit_train_batches=4, callbacks=[save_every(5, tag)])
        os.environ["MASTER_PORT"] = port
        run.fit(Halves(tag, axis, outputs), DataLoader(Ids(16), 2), ckpt_path=checkpoint)


# With one output, the second rank's shard is empty.
FSDP2 = [pytest.param("data_parallel", n, marks=needs(torch, "2.6", "FSDP2 without a GPU")) for n in (4, 1)]


@pytest.mark.parametrize(("axis", "outputs"), [*FSDP2, ("tensor_parallel", 4)])
def test_weights_buffers_and_optimizer_state_end_as_in_the_unbroken_run(axis, outputs):
    context, port = multiprocessing.get_context("fork"), free_port()
    ranks = [context.Process(target=fit_and_resume, args=(rank, port, axis, outputs)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(40)
    assert [rank.exitcode for rank in ranks] == [0, 0]
    assert notes("resumed") == notes("whole") and len(notes("whole")[0]["values"]) == 4
