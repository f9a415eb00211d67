import csv
import json
import re
import time
from pathlib import Path

import pytest
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader

from lightning_data import CombinedLoader, shard
from lightning_data.ranks.distributed import DistributedRanks
from tests.kit import Ids, Recorder, Stream, Validating, note, notes, trainer


class SlowWhenOdd(Ids):
    def __getitem__(self, i):
        time.sleep(0.1 * (i % 2))
        return i


def test_the_report_covers_each_stage_and_reaches_the_launcher_and_the_logger():
    run = trainer(logger=CSVLogger(".", "logs", 0), num_sanity_val_steps=1)
    assert str(run.data_report()) == "No data has been loaded."
    run.fit(Validating(), DataLoader(SlowWhenOdd(7)), [DataLoader(Ids(5)), DataLoader(shard(Stream(3)))])
    (logged,) = csv.DictReader(Path("logs/version_0/metrics.csv").read_text().splitlines())
    run.test(Validating(), DataLoader(Ids(2)), verbose=False)
    rows = json.loads(json.dumps(run.data_report()))
    assert [(row["stage"], row["loader"], row["reason"], row["samples"], row["repeated"]) for row in rows] == [
        ("train", 0, "by samples", 8, 1),
        ("val", 0, "by samples", 5, 0),
        ("val", 1, "by shard()", 3, 0),
        ("test", 0, "by samples", 2, 0),
    ]
    fast, slow = rows[0]["wait_share"]
    assert fast < slow <= 1 and "auto_workers" in rows[0]["advice"]
    assert len(str(run.data_report()).splitlines()) == 6
    assert fast < float(logged["data_wait_share"]) <= 1


@pytest.mark.parametrize(
    ("slow", "advice"), [("start", "static_datasets=True"), ("samples", "samples wait: .*auto_workers")]
)
def test_a_slow_start_is_told_from_slow_samples(slow, advice):
    class Slow(Ids):
        def __getitem__(self, i):
            time.sleep(0.05 * (slow == "samples"))
            return i

    def start(_):
        time.sleep(0.6 * (slow == "start"))

    run = trainer(1, max_epochs=2)  # a fork server, the default from Python 3.14, would be a slow start by itself
    run.fit(Recorder(), DataLoader(Slow(12), num_workers=1, worker_init_fn=start, multiprocessing_context="fork"))
    (row,) = run.data_report()
    assert re.search(advice, row["advice"]) and "up to 1" not in row["advice"]
    assert (row["startup_share"][0] > row["wait_share"][0] / 2) == (slow == "start")


def test_what_ranks_exchange_grows_with_neither_steps_nor_dataset(monkeypatch):
    def noted(name):
        method = getattr(DistributedRanks, name)

        def call(self, value, *rest):
            note("calls", rank=self.rank, size=len(repr(value)))
            return method(self, value, *rest)

        return call

    for name in ("gather", "broadcast", "all_reduce_max"):
        monkeypatch.setattr(DistributedRanks, name, noted(name))
    totals = []
    for size, steps in ((10, 2), (10**5, 40)):
        Path("calls.jsonl").unlink(missing_ok=True)
        loaders = [DataLoader(Ids(size), shuffle=True), DataLoader(Ids(size), sampler=range(size))]
        model = Recorder()
        model.ids = sum
        trainer(limit_train_batches=steps).fit(model, loaders)
        totals.append((len(notes("calls", rank=0)), sum(record["size"] for record in notes("calls", rank=0))))
    assert totals[0][0] == totals[1][0] and totals[1][1] < 1.1 * totals[0][1]


@pytest.mark.parametrize(("mode", "counts"), [("min_size", [(0, 12), (0, 0)]), ("max_size_cycle", [(0, 0), (12, 0)])])
def test_what_combining_repeats_and_drops_is_counted(mode, counts):
    run, model = trainer(), Recorder()
    model.ids = lambda batch: batch["long"]
    run.fit(model, CombinedLoader({"long": DataLoader(Ids(16), 2), "short": DataLoader(Ids(4), 2)}, mode))
    assert [(row["repeated"], row["dropped"]) for row in run.data_report()] == counts
    assert [(row["name"], row["ranks"]) for row in run.data_report()][1] == ("train_dataloader['short']", [0, 1])


def test_a_test_of_the_users_that_replaces_the_clock_gets_no_calls_from_us(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", iter(()).__next__)
    trainer(1).fit(Recorder(), DataLoader(Ids(4)))
    assert len(notes("run")) == 4
