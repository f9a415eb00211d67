"""Bounds, full disks, and processes that are killed."""

import gc
import multiprocessing
import os
import pickle
import resource
import signal
import time

import numpy as np
import pytest

from lightning_data import cache
from lightning_data.caching import budget, store
from lightning_data.caching.files import SharedFile
from tests.kit import note, seen

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def block(number, size=10_000):
    note("loaded", ids=[number])
    return np.full(size, number, np.uint8)


def size_of(cached):
    return os.fstat(cached._keeper.handle.file.fd).st_size


def read_all(load, count=40):
    assert all((load(i) == i).all() for i in range(count))


def in_children(*targets):
    children = [multiprocessing.get_context("fork").Process(target=target) for target in targets]
    for child in children:
        child.start()
    for child in children:
        child.join(30)
    return [child.exitcode for child in children]


@pytest.mark.parametrize("directory", [None, "made/for/it"])
def test_it_keeps_what_came_first_within_its_bound(directory):
    load = cache(block, max_bytes=210_000, directory=directory)
    assert len(load(99, 300_000)) == 300_000  # which must not close it for smaller ones
    read_all(load), read_all(load)
    assert seen("loaded") == [99, *range(40), *range(20, 40)] and size_of(load) <= 210_000
    assert directory is None or os.listdir(directory) == []


def test_caches_share_a_quarter_of_the_free_memory_until_they_are_dropped(monkeypatch):
    gc.collect()
    budget.own_budget.cache_clear()
    caches = [cache(block), cache(block)]
    monkeypatch.setattr(budget, "available_memory", lambda: 4 * 600_000 - sum(map(size_of, caches)))
    assert in_children(lambda: read_all(caches[0])) == [0]
    read_all(caches[1])
    assert 400_000 < size_of(caches[0]) <= sum(map(size_of, caches)) <= 700_000 and size_of(caches[1]) < 300_000
    caches[:] = [cache(block)]
    read_all(caches[0])
    assert size_of(caches[0]) > 400_000


def test_a_bound_above_the_free_memory_does_not_use_it_up(monkeypatch):
    load = cache(block, max_bytes=2**40)
    monkeypatch.setattr(store, "available_memory", lambda: 200_000 - size_of(load))
    read_all(load)
    assert 150_000 < size_of(load) <= 180_000


def test_it_goes_on_when_a_write_fails():
    load = cache(lambda i: np.full(10_000, i), directory=".")

    def on_a_small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        read_all(load), read_all(load)

    assert in_children(on_a_small_disk) == [0]
    figures = load._keeper.store.figures()
    assert (figures["entries"], figures["hits"], figures["full"]) == (2, 2, True)


@pytest.mark.parametrize("writes", range(1, 5))
def test_a_killed_writer_leaves_no_half_entry_and_no_lock(writes):
    load = cache(block)
    load(0)

    def dies():
        def write(self, data, at):
            if not left.pop():
                os.kill(os.getpid(), signal.SIGKILL)
            real(self, data, at)

        real, left = SharedFile.write, list(range(writes))
        SharedFile.write = write
        load(1)

    assert in_children(dies) == [-signal.SIGKILL]
    read_all(load, 3), read_all(load, 3)
    assert seen("loaded")[-2:] == [1, 2]


def test_processes_that_ask_together_load_once():
    load = cache(lambda i: time.sleep(0.002) or block(i))
    assert in_children(*3 * [lambda: read_all(load)]) == [0, 0, 0]
    figures = load._keeper.store.figures()
    assert seen("loaded") == list(range(40)) and (figures["hits"], figures["misses"]) == (80, 40)


def test_a_later_job_reads_nothing_of_an_earlier_one():
    def job():
        read_all(load := cache(block, directory="disk"), 2)
        with open("pickle", "wb") as file:
            pickle.dump(load, file)
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_children(job) == [-signal.SIGKILL] and os.listdir("disk") == []
    with open("pickle", "rb") as file:
        again = pickle.load(file)
    read_all(again, 2), read_all(again, 2)
    assert seen("loaded") == [0, 1, 0, 1]
