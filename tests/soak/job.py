"""A job that goes on from its newest checkpoint: `python -m tests.soak.job TAG EPOCHS`."""

import ctypes
import sys
import time
from pathlib import Path

import pytorch_lightning as pl
from torch.utils.data import DataLoader

from lightning_data import shard
from tests.conformance import Noisy
from tests.kit import Augmented, Ids, Shuffled, note, trainer


class Paced(Noisy):
    def record(self, stage, batch, **more):
        time.sleep(0.01 * (self.tag == "pieces"))
        return super().record(stage, batch, **more)

    def on_before_backward(self, loss):
        if self.global_rank == 0 and Path("long").exists():
            Path("long").unlink()
            ctypes.CDLL(None).system(b"trap '' TERM INT; touch busy; sleep 7")  # no handler runs, as in a backward pass

    def on_train_batch_end(self, *_):
        if self.trainer.fit_loop.epoch_loop.batch_idx % 2:  # after an optimizer step, as an average of the weights
            self.weight.data *= 0.9999

    def on_train_end(self):
        note("weights", tag=self.tag, values=self.weight.tolist())

    def configure_optimizers(self):
        (optimizer,), (config,) = super().configure_optimizers()
        config["scheduler"].gamma = 0.9999  # so that late batches count too
        optimizer.param_groups[0]["lr"] = 0.001
        return [optimizer], [config]


def main(tag, epochs, ranks=2, strategy="ddp"):
    pl.seed_everything(0, verbose=False)
    train = [DataLoader(Augmented(90), 2, shuffle=True, num_workers=1), DataLoader(shard(Shuffled(92)), 2)]
    saver = pl.callbacks.OnExceptionCheckpoint(tag, "stopped")
    run = trainer(
        ranks, strategy, max_epochs=epochs, accumulate_grad_batches=2, callbacks=[saver], default_root_dir=tag
    )
    newest = max(Path(tag).glob("*.ckpt"), key=lambda path: path.stat().st_mtime, default=None)
    note("started")
    run.fit(Paced(tag), train, DataLoader(Ids(21), 1), ckpt_path=newest)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
