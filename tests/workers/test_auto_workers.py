"""`auto_workers` changes who loads a batch, and nothing else.

Most tests put a script in the policy's place, so that the count changes at known steps however busy the machine is.
"""

import os
import random
import signal
import socket
import sys
import time
import types

import numpy as np
import pytest
import threadpoolctl
import torch
from lightning_fabric import Fabric
from torch.utils.data import DataLoader, WeightedRandomSampler, get_worker_info

from lightning_data import DataConnector, DataOptions, setup_dataloaders
from lightning_data.ranks.base import Ranks
from lightning_data.report import cores
from lightning_data.workers.auto import resources
from lightning_data.workers.auto.tuner import Tuner
from lightning_data.workers.processes.sizes import bytes_in
from tests.kit import Augmented, Ids, Recorder, Stream, Validating, note, notes, save_every, seen, trainer, warned

pytestmark = pytest.mark.usefixtures("forked_workers")
AUTO = {"auto_workers": True}


@pytest.fixture
def script(monkeypatch):
    """Maps a loader's step, counted over all epochs, to the count from then on."""

    def stepped(self, waited, step, room):
        self.count = getattr(self, "count", 0) + 1
        self.workers, self.depth = counts.get(self.count, self.workers), min(self.count, 5)
        return room().workers > 0

    counts = {2: 1, 4: 3, 12: 2}
    monkeypatch.setattr(Tuner, "stepped", stepped)
    return counts


class Drawing(Augmented):
    """Draws from the global generators and its own, and notes who loads."""

    def __init__(self, n):
        super().__init__(n)
        self.own = np.random.default_rng(0)

    def __getitem__(self, i):
        note("loads", id=i, pid=os.getpid(), inline=get_worker_info() is None)
        return super().__getitem__(i) + self.own.random()


class WithEpoch(Drawing):
    shift = 0

    def set_epoch(self, epoch):
        self.shift += 100  # so a second call would show

    def __getitem__(self, i):
        return super().__getitem__(i) + self.shift


def fit(tag, loader, options, ranks=1, resume=None, **settings):
    torch.manual_seed(0)
    run = trainer(ranks, options=options, **{"max_epochs": 3, **settings})
    run.fit(Recorder(tag), loader, ckpt_path=resume)
    return run.data_report()[0]


@pytest.mark.parametrize(
    ("kind", "start", "options"),
    [
        (WithEpoch, {}, {}),
        (WithEpoch, {}, {"fast_paths": False}),
        (WithEpoch, {"num_workers": 1, "persistent_workers": True}, {}),
        (WithEpoch, {}, {"static_datasets": True}),
        (Drawing, {}, {"static_datasets": True}),
        pytest.param(
            WithEpoch,
            {"num_workers": 1, "multiprocessing_context": "spawn"},
            {"static_datasets": True},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_growing_and_shrinking_change_no_batch(script, kind, start, options):
    script.update({4: 1, 9: 3, 15: 2})  # it grows in the first epoch and in the second
    row = fit("auto", DataLoader(kind(16), 2, shuffle=True, **start), {**AUTO, **options})
    loads = notes("loads")
    fit("fixed", DataLoader(kind(16), 2, shuffle=True), {})
    assert seen("auto") == seen("fixed") and not warned("lost batches")
    assert any(each["inline"] for each in loads) == (not start) and not loads[-1]["inline"]
    assert len(loads) == 48 or "static_datasets" in options  # none is loaded twice
    assert row["notes"] == ["auto_workers chose num_workers=2, 7 batches ahead"]


def test_ranks_resume_exactly_and_with_a_fixed_count(script):
    fit("auto", DataLoader(Drawing(32), 2, shuffle=True), AUTO, 2, max_epochs=2, callbacks=[save_every(6)])
    script.update({1: 2})
    fit("again", DataLoader(Drawing(32), 2, shuffle=True), AUTO, 2, "ckpt/6.ckpt", max_epochs=2)
    fit("fixed", DataLoader(Drawing(32), 2, shuffle=True), {}, 2, "ckpt/6.ckpt", max_epochs=2)
    for rank in (0, 1):
        assert seen("auto", rank=rank)[12:] == seen("again", rank=rank) == seen("fixed", rank=rank) != []


def test_a_sampler_is_asked_equally_far_whatever_the_count(script):
    class GoesOn:
        at = 0

        def __iter__(self):
            for _ in range(999):
                self.at += 1
                yield self.at

    for counts in ({}, {1: 3}):
        script.clear()
        script.update(counts)
        loader = DataConnector(DataOptions(**AUTO)).prepare_dataloader(DataLoader(Ids(9999), sampler=GoesOn()))
        note("firsts", ids=[[int(batch) for _, batch in zip(range(4), loader, strict=False)] for _ in range(2)])
    first, second = notes("firsts")
    assert first == second


def test_a_limited_epoch_leaves_a_samplers_generator_where_a_fixed_count_does(script):
    for tag, options in (("auto", AUTO), ("fixed", {})):
        sampler = WeightedRandomSampler([1] * 60, 60, generator=torch.Generator().manual_seed(0))
        fit(tag, DataLoader(Ids(60), sampler=sampler, num_workers=1), options, limit_train_batches=4)
    assert seen("auto") == seen("fixed")


@pytest.mark.parametrize("more", [{"threads": 2}, {"static_datasets": True}])
def test_bad_samples_and_dead_workers_are_dealt_with_as_ever(script, more):
    class Faulty(Ids):
        def __getitem__(self, i):
            if i in (1, 9):
                raise OSError("unreadable")
            if i == 17:
                os.kill(os.getpid(), signal.SIGKILL)
            return i

    options = {"max_bad_samples": 3, **more}
    row = fit("auto", DataLoader(Faulty(20), 2), {**AUTO, **options}, max_epochs=2)
    fit("fixed", DataLoader(Faulty(20), 2, num_workers=1), options, max_epochs=2)
    assert seen("auto") == seen("fixed") and row["bad_samples"] == [1, 9, 17]


def test_each_loader_has_its_own_count_which_outlasts_a_reload(script):
    class Reloads(Validating):
        def train_dataloader(self):
            return DataLoader(Drawing(4))

    script.pop(4)
    run = trainer(1, options=AUTO, max_epochs=2, reload_dataloaders_every_n_epochs=1)
    run.fit(Reloads(), val_dataloaders=DataLoader(Ids(1)))
    assert [each["inline"] for each in notes("loads")] == [True] * 3 + [False] * 5
    assert [row["notes"][0].partition("=")[2][0] for row in run.data_report()] == ["1", "0"]


class Waits(Ids):
    def __getitem__(self, i):
        time.sleep(0.04)
        return i, os.getpid()


@pytest.mark.parametrize("loop", ["plain", "fabric"])
def test_a_real_wait_brings_workers_inside_the_first_epoch(loop, monkeypatch):
    monkeypatch.setattr(resources, "share_of_cores", lambda *_: 4)
    loader, options = DataLoader(Waits(40)), DataOptions(**AUTO)
    if loop == "plain":
        loader = DataConnector(options).prepare_dataloader(loader)
    else:
        loader = setup_dataloaders(Fabric(accelerator="cpu", devices=1), loader, data=options)
    ids, pids = zip(*((int(i), int(pid)) for i, pid in loader), strict=True)
    assert list(ids) == list(range(40)) and pids[0] == os.getpid() and len(set(pids)) >= 3


class Connects(Waits):
    ends = ()

    def __getitem__(self, i):
        self.ends = self.ends or (*socket.socketpair(), os.getpid())
        return *super().__getitem__(i), self.ends[2]


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere workers are spawned.")
@pytest.mark.parametrize("start", [0, 1])
def test_workers_inherit_no_connection_that_loading_in_the_rank_has_opened(start, monkeypatch):
    monkeypatch.setattr(resources, "share_of_cores", lambda *_: 4)
    dataset, connector = Connects(24), DataConnector(DataOptions(**AUTO))
    first, second = (connector.prepare_dataloader(DataLoader(dataset, num_workers=start)) for _ in range(2))
    next(iter(first))  # as a sanity check does, over a dataset that training shares
    pids = {(int(loads), int(opened)) for _, loads, opened in second}
    advice = second.data_report()[0]["advice"] or ""
    for end in dataset.ends[:2]:
        end.close()
    assert all(loads == opened for loads, opened in pids)
    assert len(pids) > 1 if start else "num_workers=1" in advice


def test_what_would_load_otherwise_is_left_alone_and_the_report_says_so(script):
    run = trainer(1, options=AUTO)
    run.validate(Validating(), [DataLoader(Drawing(8)), DataLoader(Stream(8))], verbose=False)
    holds, stream = (row["notes"][0] for row in run.data_report())
    assert "holds a generator" in holds and "stream" in stream and all(each["inline"] for each in notes("loads"))


def test_native_thread_pools_are_held_unless_the_user_sets_them(monkeypatch):
    class Counts(Ids):
        def __getitem__(self, i):
            return [max(each["num_threads"] for each in threadpoolctl.threadpool_info()), *opencv]

    def counts(options, init=None):
        loader = DataLoader(Counts(1), None, num_workers=1, worker_init_fn=init)
        return next(iter(DataConnector(DataOptions(**options)).prepare_dataloader(loader)))

    opencv = []
    monkeypatch.setitem(sys.modules, "cv2", types.SimpleNamespace(setNumThreads=opencv.append))
    with threadpoolctl.threadpool_limits(2, "blas"):
        assert (counts({}), counts(AUTO)) == ([2], [1, 0])
        assert counts(AUTO, lambda _: threadpoolctl.threadpool_limits(2, "blas")) == [2, 0]


@pytest.mark.parametrize(
    ("others", "quotas", "share"), [(range(8), [], 4), (range(8, 16), [], 8), (range(8, 16), [6.0], 3), ([], [0.5], 1)]
)
def test_a_ranks_share_of_cores_follows_affinity_and_quota(others, quotas, share, monkeypatch):
    class Three(Ranks):
        size = 3

        def gather(self, own):
            return [own, (own[0], list(others)), ("another host", own[1])]

    monkeypatch.setattr(resources, "allowed_cores", lambda: list(range(8)))
    monkeypatch.setattr(cores, "cores_in_cgroups", lambda: quotas)
    assert resources.share_of_machine(Three(), 3) == (share, 2)


def test_little_memory_leaves_room_for_one_worker(monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: 2**24)
    assert resources.MemoryGauge(2).read([], 0)[:2] == (1, 2**20)


def test_a_batch_is_weighed_whatever_its_type():
    batch = {"a": torch.zeros(1000), "b": [types.SimpleNamespace(array=np.zeros(1000)), random.randbytes(1000)]}
    assert 13_000 <= bytes_in(batch) < 14_000
