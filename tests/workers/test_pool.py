"""Our pool can grow and use any free worker, and user code finds in it what it finds in torch's."""

import gc
import multiprocessing
import os
import queue
import random
import signal
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from lightning_data.connector.prepare import prepare_dataloader
from lightning_data.loaders.context import Context
from lightning_data.ranks.polling import poll
from lightning_data.workers import torch_names
from lightning_data.workers.config import FetchRequest, PassSettings
from lightning_data.workers.fetchers import IndexFetcher
from lightning_data.workers.processes.pool import Pool, PoolSettings
from lightning_data.workers.processes.worker import WorkerJob
from lightning_data.workers.transport.receiver import Receiver
from tests.kit import Ids, note, notes

pytestmark = pytest.mark.usefixtures("forked_workers")


class Signed(Ids):
    """Gives each index with the worker that loaded it."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, i):
        return torch.tensor([i, get_worker_info().id, self.epoch]).repeat(2**15, 1)


def new_pool(data, init=None, method="fork", **settings):
    job = WorkerJob(IndexFetcher("the loader", data, default_collate, [data], PassSettings(epoch_calls=[None])), init)
    return Pool(job, PoolSettings(multiprocessing.get_context(method), **settings), Receiver())


def load(pool, indices):
    todo, rows = list(indices), []
    while len(rows) < len(indices):
        while todo and pool.has_room:
            pool.send(FetchRequest([todo.pop(0)], 0, 0))
        rows.append(pool.receive()[0, -1].tolist())
    return rows


def ours(loader):
    return prepare_dataloader(loader, Context("val"), lambda same: same).outer


@pytest.mark.parametrize(
    ("more", "method"), [(1, "fork"), (3, "fork"), pytest.param(1, "spawn", marks=pytest.mark.slow)]
)
def test_it_grows_while_requests_are_out_and_new_workers_learn_of_the_pass(more, method):
    pool = new_pool(Signed(99), method=method, workers=1, most_ahead=16)
    pool.send(FetchRequest([50], 0, 0, PassSettings(epoch_calls=[((7,), {})])))
    pool.grow(more)
    assert pool.receive()[0, -1].tolist() == [50, 0, 7]
    assert load(pool, range(12)) == [[i, (i + 1) % (1 + more), 7] for i in range(12)]
    pool.stop()
    assert len(pool.processes) == 1 + more and not any(each.is_alive() for each in pool.processes)


def test_requests_can_go_to_free_workers_and_results_keep_their_order():
    class Stalls(Signed):
        def __getitem__(self, i):
            assert i or poll(Path("go").exists, 60)
            return super().__getitem__(i)

    pool = new_pool(Stalls(6), workers=2, prefetch=3, tuned=True)
    for i in range(6):
        pool.send(FetchRequest([i], 0, i))
    assert poll(lambda: not pool.has_all() and len(pool._arrived) == 5, 60)
    Path("go").touch()
    rows = [pool.receive()[0, -1, :2].tolist() for _ in range(6)]
    assert rows[1:] == [[i, 1 - rows[0][1]] for i in range(1, 6)] and rows[0][0] == 0
    pool.stop()


def test_a_worker_that_joins_gets_the_settings_of_each_pass_that_is_under_way():
    class HoldsFirstWorker(Signed):
        def __getitem__(self, i):
            Path("held").touch()
            assert get_worker_info().id or poll(Path("go").exists, 60)
            return super().__getitem__(i)

    pool = new_pool(HoldsFirstWorker(4), workers=1, tuned=True, most_ahead=4)
    for i, epoch in enumerate([7, None, 8, None]):
        pool.send(FetchRequest([i], 0, i, epoch and PassSettings(epoch_calls=[((epoch,), {})])))
    assert poll(Path("held").exists, 60)
    pool.grow(1)
    assert poll(lambda: not pool.has_all() and len(pool._arrived) == 3, 60)
    Path("go").touch()
    assert [pool.receive()[0, -1].tolist() for _ in range(4)] == [[0, 0, 7], [1, 1, 7], [2, 1, 8], [3, 1, 8]]
    assert [load.size >= 3 * 8 * 2**15 for load in pool.loads] == [True] * 4
    pool.stop()


def test_workers_have_torchs_seeds_info_and_one_thread(monkeypatch):
    def look(worker):
        info = get_worker_info()
        draws = [random.random(), np.random.rand(), torch.rand(1).item()]
        note(tag, worker=worker, info=[info.id, info.num_workers, info.seed, info.dataset is data], draws=draws)
        note(tag, worker=worker, threads=torch.get_num_threads())

    data, tag = Signed(3), "torch"
    list(DataLoader(data, num_workers=3, worker_init_fn=look, generator=torch.Generator().manual_seed(5)))
    tag = "ours"
    load(pool := new_pool(data, look, workers=3, seed=5), range(3))
    pool.stop()
    assert notes("ours") and all(notes("ours", worker=n) == notes("torch", worker=n) for n in range(3))


def test_an_error_of_worker_init_fn_is_raised_by_the_first_batch():
    def fails(worker):
        raise KeyError("no such shard")

    iterator = iter(ours(DataLoader(Ids(4), num_workers=2, worker_init_fn=fails)))
    with pytest.raises(KeyError, match="no such shard") as caught:
        next(iterator)
    assert "in fails" in str(caught.value.__cause__)


def test_no_more_than_prefetch_factor_is_loaded_ahead():
    class Noted(Ids):
        def __getitem__(self, i):
            note("loaded")
            return i

    iterator = iter(ours(DataLoader(Noted(40), num_workers=2, prefetch_factor=3)))
    next(iterator)
    assert poll(lambda: len(notes("loaded")) >= 7, 60) and not poll(lambda: len(notes("loaded")) > 7, 0.5)


def test_new_workers_keep_the_turn_of_dead_ones():
    class DiesOnce(Signed):
        def __getitem__(self, i):
            if i == 3 and not Path("died").exists():
                assert poll(Path("took 2").exists, 60)
                Path("died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__getitem__(i)

    workers = []
    with pytest.warns(UserWarning, match="New workers"):
        for i, batch in enumerate(ours(DataLoader(DiesOnce(8), num_workers=2))):
            Path(f"took {i}").touch()
            workers.append(int(batch[0, 0, 1]))
    assert workers == [0, 1] * 4


class ThreadContext(multiprocessing.context.SpawnContext):
    class Process(threading.Thread):
        pid = 1

        def run(self):
            super().run()
            torch_names.worker_module._worker_info = None

    class Queue(queue.Queue):
        close = cancel_join_thread = lambda self: None


def test_workers_may_be_threads_whose_batches_are_not_pickled():
    locks = [threading.Lock() for _ in range(6)]
    loader = DataLoader(locks, 2, collate_fn=list, num_workers=2, multiprocessing_context=ThreadContext())
    iterator = iter(ours(loader))
    threads = list(iterator._workers)
    assert [lock for batch in iterator for lock in batch] == locks
    assert len(threads) == 2 and poll(lambda: not any(each.is_alive() for each in threads), 20)


def test_code_that_looks_into_torchs_iterator_finds_its_names():
    loader = ours(DataLoader(Ids(4), num_workers=2, persistent_workers=True))
    iterator = iter(loader)
    workers = list(iterator._workers)
    assert [each.is_alive() for each in workers] == [True, True]
    assert all(hasattr(iterator, name) for name in torch_names.ITERATOR_SETTINGS)
    assert (iterator._num_workers, iterator._dataset, int(next(iterator))) == (2, loader.dataset, 0)
    iterator._reset(loader)
    assert torch.cat(list(iterator)).tolist() == [0, 1, 2, 3] and iterator._workers == workers
    iterator._shutdown_workers()
    assert poll(lambda: not any(each.is_alive() for each in workers), 20)


def test_an_iterator_that_is_dropped_ends_its_workers_without_the_garbage_collector():
    iterator = iter(ours(DataLoader(Ids(40), num_workers=2)))
    pids = [each.pid for each in iterator._workers]
    gc.disable()
    try:
        del iterator
        assert not any(map(psutil.pid_exists, pids))
    finally:
        gc.enable()


@pytest.mark.parametrize(("workers", "kind"), [(0, "Single"), (1, "Multi")])
def test_a_profiler_sees_torchs_label(workers, kind):
    with torch.autograd.profiler.profile() as profile:
        list(ours(DataLoader(Ids(2), num_workers=workers)))
    assert any(each.name.startswith(f"enumerate(DataLoader)#_{kind}Process") for each in profile.function_events)
