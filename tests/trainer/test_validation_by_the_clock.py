"""`val_check_interval` may be a time."""

import time
from datetime import timedelta

import pytest
import pytorch_lightning as pl
from torch.utils.data import DataLoader

from lightning_data import shard
from tests.kit import Ids, Stream, Validating, assert_once, notes, save_every, seen, trainer, warned
from tests.versions import at_least

pytestmark = pytest.mark.skipif(not at_least(pl, "2.6"), reason="Lightning takes a time from 2.6 on")

ALWAYS = {"microseconds": 1}


@pytest.mark.parametrize(("interval", "validations"), [("00:01:00:00", 0), (timedelta(hours=1), 0), (ALWAYS, 4)])
@pytest.mark.parametrize("data", [Ids(8), Stream(8)], ids=["indexable", "stream"])
def test_each_form_validates_when_its_time_is_up(interval, validations, data):
    trainer(1, val_check_interval=interval).fit(Validating(), DataLoader(data, 2), DataLoader(Ids(1)))
    assert seen(stage="train") == list(range(8)) and len(seen(stage="val")) == validations


def test_ranks_validate_together_when_their_clocks_differ():
    class RunsFast(Validating):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_rank == 1 and batch_idx == 1:
                clock = time.monotonic
                time.monotonic = lambda: clock() + 7200

    run = trainer(val_check_interval="00:01:00:00", callbacks=[save_every(1)])
    run.fit(RunsFast(), DataLoader(Ids(8)), DataLoader(shard(Stream(5))))
    assert_once(seen(stage="val", step=2), range(5))
    assert len(seen(stage="val")) == 5 and not warned("did not save")


@pytest.mark.parametrize(("options", "rest"), [({}, [4, 5, 6, 7]), ({"resume_from_next_epoch": True}, [])])
def test_a_run_resumes(options, rest):
    loaders = DataLoader(Ids(8)), DataLoader(Ids(3))
    trainer(val_check_interval=ALWAYS, callbacks=[save_every(1)]).fit(Validating("whole"), *loaders)
    trainer(val_check_interval=ALWAYS, options=options).fit(Validating(), *loaders, ckpt_path="ckpt/2.ckpt")
    assert_once(seen(stage="train"), rest)


def test_a_resume_runs_the_validation_that_was_due():
    loaders = DataLoader(Ids(4)), DataLoader(Ids(1))
    trainer(1, val_check_interval=ALWAYS, callbacks=[save_every(1)]).fit(Validating("whole"), *loaders)
    trainer(1, val_check_interval=ALWAYS).fit(Validating(), *loaders, ckpt_path="ckpt/2.ckpt")
    assert [each["step"] for each in notes("run", stage="val")] == [2, 3, 4]
