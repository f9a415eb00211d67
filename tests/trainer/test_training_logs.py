"""What training logs for the epoch with `sync_dist=True` is matched by name across ranks."""

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

from tests.kit import Ids, Recorder, Validating, note, notes, trainer

SYNCED = {"on_step": False, "on_epoch": True, "sync_dist": True, "batch_size": 1}


class ByRemainder(Validating):
    """Rank 0 meets the names in another order than rank 1, and only rank 1 meets "rare"."""

    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def training_step(self, batch, batch_idx):
        i = int(batch)
        self.log("abc"[i % 3], float(-i - 100 * self.current_epoch), reduce_fx=self.reduce, **SYNCED)
        if i == 3 + self.current_epoch:
            self.log_dict({"rare": -7.0}, reduce_fx=self.reduce, **SYNCED)
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        values = {name: float(value) for name, value in self.trainer.callback_metrics.items()}
        note("logged", epoch=self.current_epoch, values=values)


@pytest.mark.parametrize(("reduce", "interval"), [("mean", 2), ("sum", None), ("max", None)])
def test_each_name_has_the_value_of_one_device(reduce, interval):
    for ranks in (1, 2):
        run = trainer(ranks, max_epochs=3, val_check_interval=interval)
        run.fit(ByRemainder(reduce), DataLoader(Ids(8)), DataLoader(Ids(2)))
    for epoch in range(3):
        alone, *ranks = notes("logged", epoch=epoch)
        assert [each["values"] for each in ranks] == [pytest.approx(alone["values"])] * 2


def test_metric_objects_are_matched_too():
    class Objects(ByRemainder):
        def __init__(self):
            super().__init__(None)
            self.means = torch.nn.ModuleDict({name: torchmetrics.MeanMetric() for name in "abc"})

        def training_step(self, batch, batch_idx):
            name = "abc"[int(batch) % 3]
            self.means[name].update(batch.float())
            self.log(name, self.means[name], on_step=False, on_epoch=True)
            return Recorder.training_step(self, batch, batch_idx)

    trainer().fit(Objects(), DataLoader(Ids(4)))
    assert [each["values"] for each in notes("logged")] == [{"a": 1.5, "b": 1, "c": 2}] * 2


def test_what_an_epochs_end_logs_is_matched_by_name_too():
    class AtTheEnd(Validating):
        def log_both(self, prefix):
            for name, value in [("a", 1.0), ("b", 100.0)][:: 1 if self.global_rank else -1]:
                self.log(prefix + name, value, sync_dist=True)

        def on_train_epoch_end(self):
            self.log_both("")

        def on_validation_epoch_end(self):
            self.log_both("val_")

    run = trainer()
    run.fit(AtTheEnd(), DataLoader(Ids(2)), DataLoader(Ids(2)))
    assert run.callback_metrics == {"a": 1, "b": 100, "val_a": 1, "val_b": 100}
