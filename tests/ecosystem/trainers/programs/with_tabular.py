"""pytorch-tabular builds a `pytorch_lightning.Trainer` from its signature, and predicts with a loop of its own."""

import numpy as np
import pandas as pd
import pytorch_lightning as pl
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import CategoryEmbeddingModelConfig

from tests.ecosystem.trainers.programs import start
from tests.kit import note


class Watch(pl.Callback):
    def record(self, stage, trainer, batch):
        if not trainer.sanity_checking:
            note("run", stage=stage, epoch=trainer.current_epoch, ids=batch["continuous"][:, 0].int().tolist())

    def on_train_batch_start(self, trainer, module, batch, *_):
        self.record("train", trainer, batch)

    def on_validation_batch_start(self, trainer, module, batch, *_):
        self.record("val", trainer, batch)

    def on_test_batch_start(self, trainer, module, batch, *_):
        self.record("test", trainer, batch)


def table(first, rows):
    ids = np.arange(first, first + rows)
    return pd.DataFrame({"id": ids.astype(float), "parity": (ids % 2).astype(str), "target": ids / 10})


if __name__ == "__main__":
    ranks, rank = start()
    model = TabularModel(
        data_config=DataConfig(["target"], ["id"], ["parity"], normalize_continuous_features=False),
        model_config=CategoryEmbeddingModelConfig(task="regression", layers="4"),
        optimizer_config=OptimizerConfig(),
        trainer_config=TrainerConfig(batch_size=4, max_epochs=2, accelerator="cpu", devices=ranks, progress_bar="none"),
    )
    model.fit(table(0, 24), table(100, 7), callbacks=[Watch()])
    rows = table(200, 7)
    (scores,) = model.evaluate(rows, verbose=False)
    predicted = model.predict(rows).iloc[:, 0]
    error = float(np.square(predicted - rows["target"]).mean())
    note("predictions", rank=rank, count=len(predicted), error=error, reported=scores["test_loss"])

    if ranks == 1:
        model.save_model("model")
        assert np.allclose(TabularModel.load_model("model").predict(rows).iloc[:, 0], predicted)
