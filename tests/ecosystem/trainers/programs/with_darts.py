"""darts builds a `pytorch_lightning.Trainer` for `fit`, and another for `predict`."""

import numpy as np
import pytorch_lightning as pl
from darts import TimeSeries
from darts.models import NLinearModel
from darts.utils.serialization import add_safe_globals

from tests.ecosystem.trainers.programs import start
from tests.kit import note


class Watch(pl.Callback):
    """A window is known by its first value."""

    def record(self, stage, trainer, batch):
        note("run", stage=stage, epoch=trainer.current_epoch, ids=batch.past_target[:, 0, 0].int().tolist())

    def on_train_batch_start(self, trainer, module, batch, *_):
        self.record("train", trainer, batch)

    def on_validation_batch_start(self, trainer, module, batch, *_):
        self.record("val", trainer, batch)


def series(first, windows):
    return TimeSeries.from_values(np.arange(first, first + windows + 4, dtype=np.float32))


if __name__ == "__main__":
    ranks, rank = start(gather_predictions=True)
    settings = {"accelerator": "cpu", "devices": ranks, "callbacks": [Watch()], "num_sanity_val_steps": 0}
    model = NLinearModel(4, 1, n_epochs=2, batch_size=4, random_state=0, pl_trainer_kwargs=settings)
    model.fit(series(0, 24), val_series=series(100, 7), verbose=False)
    forecasts = model.predict(2, [series(0, length) for length in range(1, 8)], verbose=False)
    note("predictions", rank=rank, starts=[int(each.start_time()) for each in forecasts])

    if ranks == 1:
        model.save("model.pt")
        add_safe_globals([Watch])
        again = NLinearModel.load("model.pt").predict(2, series(0, 1), verbose=False)
        assert np.allclose(again.values(), forecasts[0].values())
