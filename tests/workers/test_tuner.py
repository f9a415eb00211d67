"""The policy of `auto_workers`, in a simulation with no process and no clock."""

import heapq
import random

import pytest

from lightning_data.report.stats import Limit, Load
from lightning_data.workers.auto.tuner import MOST_AHEAD, Room, Tuner

AMPLE = Room(workers=1000, ahead_bytes=2**30)


def epoch(tuner, load, step=0.005, batches=400, room=AMPLE, tunes=True):
    """Returns the seconds that an epoch takes. `load` gives a `Load` for a batch's number and the count of workers."""
    tuner.begin_pass(new_workers=True)
    now, free, under_way = 0.0, [], []
    for number in range(batches):
        workers = tuner.workers
        free = sorted(free + [now] * (workers - len(free)))[:workers]
        ahead = min(max(2 * workers, workers + tuner.depth), MOST_AHEAD, batches - number)
        while workers and len(under_way) < ahead:
            each = load(number + len(under_way), workers)
            heapq.heappush(free, done := max(heapq.heappop(free), now) + each.seconds)
            under_way.append((done, each))
        done, each = under_way.pop(0) if workers else (now + load(number, 1).seconds, load(number, 1))
        waited, now = max(done - now, 0), max(done, now) + step
        if tunes and number:  # the first batch follows no step
            tuner.loaded(each)
            tuner.stepped(waited, step, lambda: room)
    return now


def waits(seconds):
    return lambda number, workers: Load(seconds, 0.0001)


def computes(seconds, cores):
    return lambda number, workers: Load(*[seconds * max(workers / cores, 1)] * 2)


def uneven(seed=0, size=0):
    slow = set(random.Random(seed).sample(range(400), 20))
    return lambda number, workers: Load(0.2 if number in slow else 0.02, 0.0001, size=size)


def best_fixed(load):
    return min(epoch(Tuner(workers, 2), load, tunes=False) for workers in (0, 2, 8, 16))


@pytest.mark.parametrize("start", [0, 1, 4])
def test_waiting_samples_get_more_workers_than_cores_inside_the_first_epoch(start):
    tuner = Tuner(start, cores=2)
    assert epoch(tuner, waits(0.03)) < 1.4 * best_fixed(waits(0.03))
    assert 6 <= tuner.workers <= 12 and tuner.limit is None
    assert epoch(tuner, waits(0.03)) < 1.02 * best_fixed(waits(0.03))


@pytest.mark.parametrize("seed", range(5))
def test_uneven_samples_get_a_deeper_look_ahead_and_beat_each_fixed_count(seed):
    epoch(tuner := Tuner(0, cores=2), uneven(seed))
    assert tuner.workers + tuner.depth >= 40 and tuner.workers <= 24
    assert epoch(tuner, uneven(seed + 9)) < best_fixed(uneven(seed + 9))


def test_the_look_ahead_is_bounded_in_bytes():
    epoch(tuner := Tuner(0, cores=2), uneven(size=2**30 // 10))
    assert tuner.depth == 10


@pytest.mark.parametrize("start", [0, 1, 6, 32])
def test_computing_samples_end_at_the_ranks_cores(start):
    epoch(tuner := Tuner(start, cores=6), computes(0.1, 6))
    assert (tuner.workers, tuner.limit) == (6, Limit.CORES)


def test_samples_that_compute_for_a_quarter_of_their_time_get_four_workers_a_core():
    epoch(tuner := Tuner(0, cores=2), lambda *_: Load(0.5, 0.125))
    assert tuner.workers == 8


@pytest.mark.parametrize(
    ("start", "load", "step"), [(0, 0.00005, 0.002), (0, 0.0005, 0), (0, 0.002, 0.2), (2, 0.03, 0.02)]
)
def test_a_loader_that_nobody_waits_for_gets_no_more_workers(start, load, step):
    epoch(tuner := Tuner(start, cores=8), waits(load), step, batches=2000)
    assert (tuner.workers, tuner.depth) == (start, 0)


def test_one_hiccup_starts_no_worker():
    epoch(tuner := Tuner(0, cores=8), lambda number, _: Load(0.05 if number == 99 else 0.00005, 0))
    assert tuner.workers == 0


def test_memory_bounds_the_workers_and_takes_them_away():
    epoch(tuner := Tuner(0, cores=2), waits(0.1), room=Room(5, 2**30))
    assert (tuner.workers, tuner.limit) == (5, Limit.MEMORY)
    epoch(tuner, waits(0.1), room=Room(0, 0))
    assert (tuner.workers, tuner.depth) == (1, 0)


def test_storage_that_more_workers_only_slow_down_gets_no_more():
    tuner = Tuner(0, cores=2)
    for _ in range(3):
        epoch(tuner, lambda _, workers: Load(0.05 * max(workers / 3, 1), 0.0001))
    assert tuner.workers <= 16 and tuner.limit is Limit.STORAGE


def test_short_passes_get_no_more_workers_than_repay_their_start():
    tuner = Tuner(0, cores=2)
    for _ in range(6):
        epoch(tuner, waits(0.04), step=0.001, batches=30)
    assert (tuner.workers, tuner.limit) == (7, Limit.STARTS)
    epoch(tuner, waits(0.04), step=0.001, batches=3000)  # as a validation after the sanity check
    assert tuner.workers >= 24


def test_a_slow_first_batch_of_each_worker_calls_for_no_more():
    epoch(tuner := Tuner(8, cores=2), lambda number, _: Load(2, 0, first=True) if number < 8 else Load(0.02, 0))
    assert tuner.workers == 8


def test_the_count_follows_data_that_changes():
    epoch(tuner := Tuner(0, cores=2), lambda number, _: Load(0.01 if number < 200 else 0.1, 0), batches=800)
    assert tuner.workers >= 20
    for _ in range(2):
        epoch(tuner, waits(0.001))
    tuner.begin_pass(new_workers=True)
    assert tuner.workers == 2
