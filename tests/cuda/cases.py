"""What needs a GPU. `test_on_gpu.py` runs each case in its own process: one that uses CUDA cannot fork ranks."""

import os
import signal
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_data.workers.transport import cuda
from tests.kit import Ids, save_every, trainer

cuda._ENABLED = os.environ.get("CUDA_FEED") == "on"  # here, so that spawned ranks get it too
DEVICE = os.environ.get("CASES_DEVICE", "cuda")  # "cpu" checks the cases that do not look at the GPU itself
PINNED = {"num_workers": 3, "pin_memory": True}


def on_gpu(strategy="auto", **settings):
    return trainer(1, strategy, accelerator=DEVICE, **settings)


class Pictures(Ids):
    def __getitem__(self, i):
        return torch.full((3, 64, 64), float(i)) + torch.rand(3, 64, 64), i


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(3 * 64 * 64, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
        self.net = torch.nn.Sequential(torch.nn.Flatten(), *layers)
        self.mean, self.seen = torchmetrics.MeanMetric(), []

    def on_train_batch_start(self, batch, batch_idx):
        self.seen.append((batch[1], batch[0].flatten(1).amin(1), batch[0].flatten(1).amax(1)))

    def training_step(self, batch):
        return (self.net(batch[0] / 100).squeeze(1) - batch[1] / 100).square().mean()

    def validation_step(self, batch):
        self.mean.update(batch[1].float())
        self.log_dict({"metric": self.mean, "mean": batch[1].float().mean()}, sync_dist=True)

    def predict_step(self, batch):
        return batch[1]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

    def ids(self):
        """Also checks that each picture was whole, and its label's."""
        ids, least, most = map(torch.cat, zip(*self.seen, strict=True))
        assert (least >= ids).all() and (most <= ids + 1).all()
        return ids.tolist()


class ShardedNet(Net):
    def configure_model(self):
        torch.distributed.fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def resumes(strategy=lambda: "auto", model=Net, wrap=lambda net: net, weights=True, loader=PINNED, **settings):
    def run(path=None):
        pl.seed_everything(1)
        net, fitting = model(), on_gpu(strategy(), max_epochs=2, callbacks=[save_every(4)], **settings)
        loaders = DataLoader(Pictures(100), 10, True, **loader), DataLoader(Pictures(50), 16, **loader)
        fitting.fit(wrap(net), *loaders, ckpt_path=path)
        assert abs(fitting.callback_metrics["mean"] - 24.5) < 0.2
        return net

    whole, rest = run(), run("ckpt/4.ckpt")
    assert whole.ids()[40 * settings.get("accumulate_grad_batches", 1) :] == rest.ids()
    torch.testing.assert_close(rest.seen, whole.seen[-len(rest.seen) :], rtol=0, atol=0)
    if weights:
        torch.testing.assert_close(rest.state_dict(), whole.state_dict(), rtol=0, atol=0)


def fitted(net, loader, **settings):
    on_gpu(limit_val_batches=0, **settings).fit(net, loader)
    return net


def dataset_on_the_gpu():
    ids = torch.arange(1000, device=DEVICE)
    assert torch.cat(on_gpu().predict(Net(), DataLoader(TensorDataset(ids, ids), 64))).tolist() == list(range(1000))


def default_device():
    data = TensorDataset(*torch.utils.data.default_collate([Pictures(20)[i] for i in range(20)]))
    torch.set_default_device(DEVICE)
    loader = DataLoader(data, 10, shuffle=True, generator=torch.Generator(DEVICE), num_workers=3)
    assert sorted(fitted(Net(), loader).ids()) == list(range(20))


def no_step_waits_for_the_gpu():
    class Strict(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("error" if 1 < batch_idx < 8 else "default")

    assert fitted(Strict(), DataLoader(Pictures(100), 10, **PINNED)).ids() == list(range(100))


def two_ranks():
    devices = [torch.device(DEVICE, 0)] * 2
    strategy = DDPStrategy(process_group_backend="gloo", parallel_devices=devices, start_method="spawn")
    run, odd = on_gpu(strategy, options={"gather_predictions": True}), Subset(Pictures(100), range(37))
    run.fit(Net(), DataLoader(Pictures(100), 10, True, **PINNED), DataLoader(odd, 8))
    assert run.world_size == 2 and all(abs(run.callback_metrics[name] - 18) < 1e-4 for name in ("mean", "metric"))
    assert torch.cat(run.predict(Net(), DataLoader(odd, 8))).tolist() == list(range(37))


def killed_worker():
    class DiesOnce(Pictures):
        def __getitem__(self, i):
            if i == 50 and not Path("died").exists():
                Path("died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__getitem__(i)

    assert fitted(Net(), DataLoader(DiesOnce(100), 10, **PINNED)).ids() == list(range(100))


def read_late(own_transfer=False, pin_memory=True):
    """The GPU falls many batches behind the host."""

    class Slow(Net):
        def on_train_batch_end(self, *_):
            torch.cuda._sleep(50_000_000)

    class MovesItself(Slow):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            assert batch[0].is_cpu
            return [each.to(device, non_blocking=True) for each in batch]

    loader = DataLoader(Pictures(400), 10, num_workers=3, pin_memory=pin_memory)
    assert fitted(MovesItself() if own_transfer else Slow(), loader, max_epochs=2).ids() == [*range(400)] * 2


def hooks_see_pinned_host_batches():
    class Looks(Net):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            assert all(each.is_cpu and each.is_pinned() for each in batch)
            return batch

    for workers in (0, 3):
        loader = DataLoader(Pictures(40), 10, num_workers=workers, pin_memory=True)
        assert fitted(Looks(), loader, options={"static_datasets": True}).ids() == list(range(40))


def static_table():
    data = TensorDataset(*torch.utils.data.default_collate([Pictures(40)[i] for i in range(40)]))
    orders = []
    for static in (False, True):
        pl.seed_everything(1)
        loader = DataLoader(Subset(data, range(30)), 10, True)
        orders.append(fitted(Net(), loader, max_epochs=2, options={"static_datasets": static}).ids())
    assert orders[0] == orders[1] and data.tensors[0].is_cpu


CASES = {
    "resume": resumes,
    "resume_mixed_and_accumulating": lambda: resumes(precision="16-mixed", accumulate_grad_batches=2),
    "resume_persistent": lambda: resumes(loader={**PINNED, "persistent_workers": True}),
    "resume_static": lambda: resumes(options={"static_datasets": True}),
    "resume_compiled": lambda: resumes(wrap=torch.compile, weights=False),
    "resume_nccl": lambda: resumes(DDPStrategy),
    "resume_fsdp": lambda: resumes(FSDPStrategy, weights=False),
    "resume_fsdp_sharded": lambda: resumes(lambda: FSDPStrategy(state_dict_type="sharded"), weights=False),
    "resume_fsdp2": lambda: resumes(lambda: ModelParallelStrategy(1, 1), ShardedNet, weights=False),
    "resume_asynchronous": lambda: resumes(plugins=[pl.plugins.io.AsyncCheckpointIO()]),
    "read_late_unpinned": lambda: read_late(pin_memory=False),
    "read_late_by_own_transfer": lambda: read_late(own_transfer=True),
    **{
        case.__name__: case
        for case in (
            read_late,
            dataset_on_the_gpu,
            default_device,
            no_step_waits_for_the_gpu,
            two_ranks,
            killed_worker,
            hooks_see_pinned_host_batches,
            static_table,
        )
    },
}

if __name__ == "__main__":
    CASES[sys.argv[1]]()
