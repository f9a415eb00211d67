import weakref
from dataclasses import dataclass

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch.utils.data import DataLoader

from lightning_data import shard
from tests.kit import Buckets, Ids, Recorder, Stream, assert_once, note, notes, raises, seen, trainer

pytestmark = pytest.mark.usefixtures("both_grad_modes")

GATHER = {"gather_predictions": True}


class Writer(pl.callbacks.BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
        note("batch", ids=batch_indices, predicted=prediction.tolist())

    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        note(
            "epoch",
            ids=[i for batch in batch_indices[0] for i in batch],
            predicted=[i for p in predictions for i in p.tolist()],
        )


class Communicates(Recorder):
    def predict_step(self, batch, batch_idx):
        self.all_gather(batch)
        return batch


@pytest.mark.parametrize(("model", "samples"), [(Recorder, 11), (Recorder, 2), (Communicates, 13)])
def test_writers_get_each_index_once(model, samples):
    loader = DataLoader(Ids(samples), 2, shuffle=True, num_workers=1)
    trainer(3, callbacks=[Writer("batch_and_epoch")]).predict(model(), loader)
    for tag in ("batch", "epoch"):
        assert_once(seen(tag), range(samples))
        assert all(record["ids"] == record["predicted"] for record in notes(tag))


@dataclass(frozen=True)
class Result:
    ids: torch.Tensor
    names: list


def test_gathered_predictions_are_those_of_one_device():
    class Describes(Recorder):
        def predict_step(self, batch, batch_idx, dataloader_idx):
            return Result(batch, [str(i) for i in batch.tolist()])

    loaders = [
        DataLoader(Ids(11), 2),
        DataLoader(Ids(1), 2),
        DataLoader(Ids(13), batch_sampler=Buckets.groups),
        DataLoader(shard(Stream(17)), 2, num_workers=2),
    ]
    gathered = trainer(3, options=GATHER).predict(Describes(), loaders)
    assert [[result.ids.tolist() for result in results] for results in gathered] == [
        [batch.tolist() for batch in loader] for loader in [*loaders[:3], DataLoader(Stream(17), 2)]
    ]
    assert gathered[1][0].names == ["0"]


def test_large_predictions_and_local_classes_reach_the_launching_process():
    class Local:
        def __init__(self, values):
            self.values = values

    class Large(Recorder):
        def predict_step(self, batch, batch_idx):
            return Local(batch.expand(10**6).clone())

    results = trainer(options=GATHER).predict(Large(), DataLoader(Ids(3)), return_predictions=True)
    assert [(type(result), int(result.values[-1])) for result in results] == [(Local, 0), (Local, 1), (Local, 2)]


def test_asking_forked_ranks_for_predictions_names_the_option():
    with raises(MisconfigurationException, "gather_predictions=True"):
        trainer().predict(Recorder(), DataLoader(Ids(4)), return_predictions=True)


def test_nothing_is_kept_when_predictions_are_not_returned():
    class Forgets(Recorder):
        alive = weakref.WeakSet()

        def predict_step(self, batch, batch_idx):
            self.alive.add(batch)
            note("alive", count=len(self.alive))
            return batch

    assert trainer(1, options=GATHER).predict(Forgets(), DataLoader(Ids(50)), return_predictions=False) is None
    assert max(record["count"] for record in notes("alive")) <= 2
