"""Each piece of advice is given to a job that earns it, and following it removes the cause."""

import os
import subprocess
import sys
import threading
import time

import pytest
from pytorch_lightning.loggers import Logger
from torch.utils.data import DataLoader, get_worker_info

import lightning_data
from lightning_data import DataConnector, DataOptions, shard
from lightning_data.report import advice, stopwatch, table
from lightning_data.report.stats import Limit, Load, LoaderStats
from lightning_data.workers.auto import resources
from tests.kit import Ids, Recorder, Stream, note, notes, trainer

pytestmark = pytest.mark.usefixtures("forked_workers")


def compute(i):
    until = time.thread_time() + 0.01
    while time.thread_time() < until:
        pass
    note("loads", pid=os.getpid(), inline=get_worker_info() is None)
    return i


def wait(i):
    time.sleep(0.03)
    note("loads", pid=os.getpid(), thread=threading.get_ident())
    return i


class Loads(Ids):
    def __init__(self, n, load):
        super().__init__(n)
        self.load = load

    def __getitem__(self, i):
        return self.load(i)


@pytest.fixture
def cores(monkeypatch):
    def give(count):
        for module in (advice, resources):
            monkeypatch.setattr(module, "share_of_cores", lambda *_: count)

    monkeypatch.setattr(table, "_TIGHT_MEMORY", 100)
    return give


def run(loader, epochs=1, **options):
    """Returns the report's row, and the notes of this run's loads."""
    before, loader = len(notes("loads")), DataConnector(DataOptions(**options)).prepare_dataloader(loader)
    for _ in range(epochs):
        list(loader)
    return loader.data_report()[0], notes("loads")[before:]


def test_computing_on_all_cores_earns_cache_which_saves_the_work(cores):
    cores(1)
    row, _ = run(DataLoader(Loads(32, compute), num_workers=1))
    assert row["advice"] == "samples compute: wrap what decodes them in cache()"
    row, loads = run(DataLoader(Loads(32, lightning_data.cache(compute)), num_workers=1), epochs=2)
    assert len(loads) == 32 and "cache" not in (row["advice"] or "")


def test_computing_beside_free_cores_earns_auto_workers_which_uses_them_and_no_more(cores):
    cores(2)
    assert run(DataLoader(Loads(8, compute)))[0]["advice"] == "samples compute: set DataOptions(auto_workers=True)"
    row, loads = run(DataLoader(Loads(64, compute)), auto_workers=True)
    assert len({each["pid"] for each in loads if not each["inline"]}) == 2
    assert row["notes"][0].endswith("no cores for more")


def test_waiting_earns_auto_workers_or_threads_with_their_price_and_either_overlaps_the_waits(cores):
    cores(2)
    told = run(DataLoader(Loads(8, wait), 4))[0]["advice"]
    assert told.startswith("samples wait: set DataOptions(auto_workers=True), or DataOptions(threads=16) if")
    assert "resume" in told
    assert len({each["thread"] for each in run(DataLoader(Loads(8, wait), 4), threads=16)[1]}) > 1
    assert len({each["pid"] for each in run(DataLoader(Loads(32, wait), 2), auto_workers=True)[1]}) > 2


def test_threads_on_computing_samples_get_a_note(cores):
    cores(1)
    row, _ = run(DataLoader(Loads(16, compute), 4), threads=4)
    assert "cache" in row["advice"] and "threads help only" in row["notes"][0]


@pytest.mark.parametrize(
    ("facts", "options", "told"),
    [
        ({"threadable": False}, {}, "samples wait: set DataOptions(auto_workers=True)"),
        ({"limit": Limit.MEMORY}, {"auto_workers": True}, f"samples wait: set {advice._THREADS}"),
        ({"limit": Limit.STORAGE}, {"auto_workers": True}, "samples wait: wrap what reads them in cache()"),
        ({}, {"auto_workers": True}, None),
        ({"tunable": False}, {"threads": 4}, "samples wait: raise num_workers"),
        ({"computing": 1, "tunable": False, "workers": 2}, {}, "samples compute: raise num_workers, up to 4"),
        ({"computing": 1, "cacheable": False}, {}, None),
        ({"loading": 0}, {}, None),
    ],
)
def test_only_what_can_help_this_loader_is_advised(cores, facts, options, told):
    cores(4)
    usual = {"workers": 4, "waited": 1, "loading": 1, "tunable": True, "threadable": True, "cacheable": True}
    assert advice.advice_for_wait(LoaderStats(**usual | facts), DataOptions(**options), 1, None) == told


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="only Linux tells of runnable time")
def test_time_spent_waiting_for_a_core_is_computing():
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(own)])
    rival = subprocess.Popen([sys.executable, "-Sc", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE)
    try:
        rival.stdout.readline()
        (watch := stopwatch.Stopwatch(all_threads=False)).start()
        list(map(compute, range(5)))
        load = watch.stop()
    finally:
        os.sched_setaffinity(0, own)
        rival.kill()
        rival.communicate()
    assert load.seconds > 0.07 and load.computing > 0.8 * load.seconds


def test_a_step_that_workers_keep_from_its_core_counts_as_waiting_up_to_what_they_computed(monkeypatch):
    clock = iter([1.0, 1.25, 2.0, 3.0])
    monkeypatch.setattr(stopwatch, "runnable_seconds", lambda: next(clock))
    monkeypatch.setattr(stopwatch, "_WORTH_A_LOOK", -1)
    crowding = stopwatch.Crowding(stats := LoaderStats())
    stats.add_load(Load(1, 1, on_core=0.5))
    for waited in (0.25, 0.5, 0.5):
        crowding.step_begins()
        crowding.step_ended()
        assert stats.waited == waited


class Notes(Logger):
    name, version = "notes", 0

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step):
        note("logged", step=step, rank=int(os.environ.get("LOCAL_RANK", 0)), share=metrics["data_wait_share"])


@pytest.mark.parametrize(
    ("ranks", "data", "settings", "steps"),
    [
        (2, shard(Stream(10**9)), {"max_epochs": -1, "max_steps": 6}, [1, 3, 5]),
        (1, Ids(99), {"max_epochs": -1, "max_steps": 5, "accumulate_grad_batches": 2}, [1, 3, 4]),
        (1, Ids(6), {"max_epochs": 2}, [5, 11]),
        (1, Ids(6), {"options": {"log_wait_share": False}}, []),
    ],
)
def test_the_wait_share_is_logged_during_a_run_without_epochs(ranks, data, settings, steps):
    trainer(ranks, logger=Notes(), log_every_n_steps=2, **settings).fit(Recorder(), DataLoader(data))
    assert [each["step"] for each in notes("logged", rank=0)] == steps
    assert all(0 <= each["share"] <= 1 for each in notes("logged"))


class LogsOnRankZero(Recorder):
    def setup(self, stage):
        super().setup(stage)
        if self.global_rank:
            self.trainer.loggers = []


@pytest.mark.timeout(60)
def test_the_wait_share_reaches_a_logger_that_only_one_rank_has():
    trainer(2, logger=Notes(), log_every_n_steps=2, max_epochs=1).fit(LogsOnRankZero(), DataLoader(Ids(10)))
    assert [each["step"] for each in notes("logged")] == [1, 3, 4]
