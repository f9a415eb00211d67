"""Lightning's classes are told by what they are, and ours pickle under their names."""

import pickle

import pytest
import pytorch_lightning as pl
from torch.utils.data import DataLoader

import lightning_data.lightning
from tests.kit import Ids, Recorder, batches, trainer


@pytest.mark.parametrize("kind", [lightning_data.Trainer, lightning_data.lightning.Trainer])
def test_our_subclasses_keep_lightnings_names_and_pickle_finds_them(kind):
    run = trainer(1, kind=kind)
    parts = [type(each) for each in (run.fit_loop, run.fit_loop.epoch_loop, run.test_loop, run._data_connector)]
    assert [each.__name__ for each in parts] == ["_FitLoop", "_TrainingEpochLoop", "_EvaluationLoop", "_DataConnector"]
    assert {each.__module__ for each in parts} == {kind.__module__}
    assert pickle.loads(pickle.dumps(parts)) == parts


class CombinedLoader(pl.utilities.CombinedLoader):
    def __next__(self):
        batch, *rest = super().__next__()
        return batch[0] + 100, *rest


def test_a_subclass_with_lightnings_name_keeps_its_own_iteration():
    trainer(1).fit(Recorder(), CombinedLoader([DataLoader(Ids(4), 2)]))
    assert batches() == [[100, 101], [102, 103]]
