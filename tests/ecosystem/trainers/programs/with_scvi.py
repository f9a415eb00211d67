"""scvi-tools subclasses `lightning.pytorch.Trainer`, splits its data itself, and predicts with a loop of its own."""

import anndata
import lightning.pytorch as pl
import numpy as np
import scvi

from tests.ecosystem.trainers.programs import start
from tests.kit import note


class Watch(pl.Callback):
    """A cell is known by the count of its first gene."""

    def record(self, stage, trainer, batch):
        note("run", stage=stage, epoch=trainer.current_epoch, ids=batch["X"][:, 0].int().tolist())

    def on_train_batch_start(self, trainer, module, batch, *_):
        self.record("train", trainer, batch)

    def on_validation_batch_start(self, trainer, module, batch, *_):
        self.record("val", trainer, batch)


if __name__ == "__main__":
    ranks, rank = start(log_wait_share=False)
    scvi.settings.seed = 0
    counts = np.random.default_rng(0).poisson(3, (31, 5)).astype(np.float32) + 1
    counts[:, 0] = [*range(24), *range(100, 107)]
    cells = anndata.AnnData(counts)
    scvi.model.SCVI.setup_anndata(cells)
    model = scvi.model.SCVI(cells, n_hidden=4, n_latent=2)
    model.train(
        max_epochs=2,
        batch_size=4,
        accelerator="cpu",
        devices=ranks,
        strategy="auto" if ranks == 1 else "ddp_find_unused_parameters_true",
        check_val_every_n_epoch=1,
        datasplitter_kwargs={"external_indexing": [np.arange(24), np.arange(24, 31)]},
        callbacks=[Watch()],
    )
    note("predictions", rank=rank, shape=model.get_latent_representation().shape, history=sorted(model.history))
    if hasattr(model.trainer, "data_report"):
        note("report", repeated={row["stage"]: row["repeated"] for row in model.trainer.data_report()})

    if ranks == 1:
        model.save("model")
        again = scvi.model.SCVI.load("model", cells, accelerator="cpu")
        assert np.allclose(again.get_latent_representation(), model.get_latent_representation())
