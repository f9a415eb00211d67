"""Who shares a cache, and what it does to a run."""

import os
import random
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from lightning_data import DataConnector, DataOptions, cache, shard
from lightning_data.workers import turns
from tests.kit import (
    Augmented,
    Ids,
    Recorder,
    Validating,
    assert_once,
    batches,
    note,
    notes,
    python,
    save_every,
    seen,
    start_ranks,
    trainer,
    wait_for,
    warned,
)


def decode(number):
    note("decoded", ids=[number])
    return np.full(1000, number)


class Augments(Ids):
    def __init__(self, n, load):
        super().__init__(n)
        self.load = load

    def __getitem__(self, i):
        image = self.load(i)
        image += 1000 * random.randrange(1000)
        return int(image[0])


class Decodes(Ids):
    def __getitem__(self, i):
        return int(decode(100 + i)[0])


def test_ranks_that_each_made_a_cache_share_it_and_the_report_says_so():
    def rank():
        train = DataLoader(Augments(12, cache(decode)), 2, shuffle=True, num_workers=1)
        (run := trainer(2, "ddp", max_epochs=3)).fit(Validating(), train, DataLoader(cache(Decodes(5)), 2))
        note("report", rows=[row["cache"] for row in run.data_report()], text=str(run.data_report()))

    assert wait_for(start_ranks(rank)) == [0, 0]
    assert_once(seen("decoded"), [*range(12), *range(100, 105)])
    (train,), (val,) = notes("report")[0]["rows"]
    assert 12 * 8000 < train.pop("bytes") < 12 * 8400 and (val["hits"], val["ranks"]) == (10, [0, 1])
    assert train == {
        "name": "decode",
        "ranks": [0, 1],
        "hits": 24,
        "misses": 12,
        "entries": 12,
        "full": False,
        "notes": [],
    }
    assert (
        "cache(decode): 24 hits in 36 reads, 12 entries in 0.1 MiB, shared by ranks 0, 1" in notes("report")[0]["text"]
    )
    assert not warned("cache")


def test_ranks_with_their_own_data_keep_their_own_caches():
    def loader():
        return DataLoader(cache([10 * dist.get_rank() + i for i in range(4)]), 2)

    (run := trainer(max_epochs=2, use_distributed_sampler=False)).fit(Recorder(), loader)
    assert seen(rank=1) == 2 * [10, 11, 12, 13] and seen(rank=0) == 2 * [0, 1, 2, 3]
    assert [(each["ranks"], each["hits"]) for each in run.data_report()[0]["cache"]] == [([0], 4), ([1], 4)]


global_load = None


class NamesAGlobal(IterableDataset):
    def __iter__(self):
        return (self.read(i) for i in range(8))

    def read(self, i):
        return int(global_load(i)[0])


def test_a_plain_loop_shares_a_cache_that_a_sharded_stream_names_as_a_global():
    def rank():
        global global_load
        global_load = cache(decode)
        number = int(os.environ["LOCAL_RANK"])
        dist.init_process_group("gloo", f"file://{Path('store').resolve()}", rank=number, world_size=2)
        loader = DataConnector().prepare_dataloader(DataLoader(shard(NamesAGlobal()), 2))
        note("run", ids=torch.cat([*loader, *loader]).tolist(), ranks=loader.data_report()[0]["cache"][0]["ranks"])
        dist.barrier()

    assert wait_for(start_ranks(rank)) == [0, 0]
    assert_once(seen("decoded"), range(8))
    assert_once(seen(ranks=[0, 1]), 2 * list(range(8)))


def test_batches_are_the_same_with_it_and_over_a_resume():
    def fit(tag, load, checkpoint=None):
        torch.manual_seed(0)
        loader = DataLoader(Augments(12, load), 4, shuffle=True, num_workers=1)
        trainer(1, max_epochs=2, callbacks=[save_every(4, tag)]).fit(Recorder(tag), loader, ckpt_path=checkpoint)
        return batches(tag)

    plain = fit("plain", decode)
    assert fit("cached", cache(decode)) == plain and fit("resumed", cache(decode), "plain/4.ckpt") == plain[4:]


class Jitter:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, i):
        return np.array([i + self.rng.integers(900)])


def test_a_source_that_draws_gives_the_same_batches_and_one_warning():
    for tag, load in (("plain", Jitter()), ("cached", cache(Jitter()))):
        torch.manual_seed(0)
        loader = DataLoader(Augments(8, load), 2, num_workers=2, multiprocessing_context="fork")
        (run := trainer(1, max_epochs=2)).fit(Recorder(tag), loader)
    assert seen("cached") == seen("plain") and len(warned("draw random numbers")) == 1
    assert "it does not keep the calls that draw" in str(run.data_report())


class Breaks(Decodes):
    def __getitem__(self, i):
        return super().__getitem__(i) // (i != 2)


def test_bad_samples_stay_bad():
    loader = DataConnector(DataOptions(max_bad_samples=1)).prepare_dataloader(DataLoader(cache(Breaks(4)), 4), "val")
    with pytest.warns(UserWarning):
        assert torch.cat([*loader, *loader]).tolist() == 2 * [100, 101, 103]
    assert loader.data_report()[0]["bad_samples"] == [2] and seen("decoded") == [100, 101, 102, 103, 102]


def slow_decode(number):
    time.sleep(0.002)
    return decode(number)


def on_threads(dataset, workers=0):
    loader = DataConnector(DataOptions(threads=4)).prepare_dataloader(DataLoader(dataset, 8, num_workers=workers))
    return [batch.tolist() for _ in range(2) for batch in loader if torch.rand(1) < 2]  # the loop draws too


@pytest.mark.filterwarnings("error:`cache")
@pytest.mark.parametrize("workers", [0, 1])
def test_the_draws_of_other_threads_are_not_taken_for_its_own(workers):
    on_threads(Augments(32, cache(slow_decode)), workers)
    assert_once(seen("decoded"), range(32))


def test_a_source_that_draws_on_threads_is_not_frozen():
    with pytest.warns(UserWarning, match="draw random numbers"):
        assert len({value for batch in on_threads(cache(Augmented(32))) for value in batch}) == 64


def test_a_lock_of_the_users_does_not_hang_the_threads(monkeypatch):
    def load(i):
        with lock:
            return cached(i)

    monkeypatch.setattr(turns, "_PATIENCE", 0.05)
    lock, cached = threading.Lock(), cache(slow_decode)
    assert_once([i % 1000 for batch in on_threads(Augments(16, load)) for i in batch], 2 * list(range(16)))


SPAWNS = """
from torch.utils.data import DataLoader
from lightning_data import cache

def noted(tag, i):
    with open(tag, "a") as file:
        file.write(f"{i} ")
    return i

@cache(max_bytes=2**20)
def named(i):
    return noted("named", i)

@cache
def held(i):
    return noted("held", i)

def plain(i):
    return noted("plain", i)

class Data:
    def __init__(self):
        self.loads = held, cache(plain), cache(self.method)

    def method(self, i):
        return noted("method", i)

    def __len__(self):
        return 3

    def __getitem__(self, i):
        return named(i) + sum(load(i) for load in self.loads)

if __name__ == "__main__":
    data = Data()
    assert list(DataLoader(data, None, num_workers=1, multiprocessing_context="spawn")) == [0, 4, 8]
    assert list(DataLoader(data, None)) == [0, 4, 8]
"""


@pytest.mark.slow
def test_spawned_workers_of_a_plain_loader_fill_their_parents_caches():
    Path("script.py").write_text(SPAWNS)
    python("script.py")
    assert [Path(tag).read_text() for tag in ("named", "held", "plain", "method")] == 4 * ["0 1 2 "]


RUNS_SPAWNED_RANKS = """
    from tests.kit import Recorder, trainer

    run = trainer(2, "ddp_spawn", max_epochs=2)
    run.fit(Recorder(), DataLoader(Data(), shuffle=True, num_workers=1))
    print([each["ranks"] for each in run.data_report()[0]["cache"]])
"""


@pytest.mark.slow
def test_spawned_ranks_and_their_workers_share():
    Path("script.py").write_text(SPAWNS.partition("    data = Data()")[0] + RUNS_SPAWNED_RANKS)
    assert python("script.py").splitlines()[-1] == str(4 * [[0, 1]])
    for tag in ("named", "held", "plain", "method"):
        assert_once(Path(tag).read_text().split(), "012")
