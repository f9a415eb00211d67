"""A rank's finished loaders share one bounded store of slabs, and hold nothing of their own."""

import gc
import os
import weakref
from itertools import islice
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_data import DataConnector
from lightning_data.ranks.polling import poll
from lightning_data.workers.transport import store
from tests.kit import Ids, Validating, note, notes, seen, trainer

pytestmark = pytest.mark.usefixtures("forked_workers")


@pytest.fixture(autouse=True)
def own_store(monkeypatch):
    """A loader that an earlier test's exception keeps alive would share its store, and the store's bound."""
    monkeypatch.setattr(store, "_stores", weakref.WeakValueDictionary())


class Pictures(Ids):
    def __init__(self, n, first=0, size=2**18):
        self.n, self.first, self.size = n, first, size

    def __getitem__(self, i):
        return torch.full((self.size,), float(self.first + i))


def slabs(pid="self"):
    """The inode of each slab that a process has mapped, by its address."""
    rows = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "data batch" in line]
    return {int(row[0].split("-")[0], 16): int(row[4]) for row in rows}


def slab_of(batch):
    return slabs()[batch.data_ptr() - 64]


def prepared(*datasets, auto_workers=False, **settings):
    gc.collect()  # the loaders of earlier tests share the store
    connector = DataConnector({"auto_workers": auto_workers})
    return [connector.prepare_dataloader(DataLoader(each, num_workers=1, **settings), "val") for each in datasets]


@pytest.mark.parametrize("limit", [1.0, 2])
def test_memory_and_descriptors_do_not_grow_with_the_number_of_loaders(limit):
    class Measures(Validating):
        def ids(self, batch):
            return batch[:, -1]

        def on_train_epoch_end(self):
            note("held", slabs=len(slabs()) - before[0], files=psutil.Process().num_fds() - before[1])

    gc.collect()
    before = len(slabs()), psutil.Process().num_fds()
    loaders = [DataLoader(Pictures(4, 10 * n), num_workers=1) for n in range(10)]
    trainer(1, limit_val_batches=limit).fit(Measures(), DataLoader(Pictures(1)), loaders)
    assert seen(stage="val") == [10 * n + i for n in range(10) for i in range(2 if limit == 2 else 4)]
    (held,) = notes("held")
    assert held["slabs"] <= 9 and held["files"] <= 35
    assert poll(lambda: len(slabs()) <= before[0], 10), "the store ends with the run"


def test_training_and_validation_each_find_their_slabs_again():
    loaders = prepared(Pictures(1), Pictures(1, 9, 2**19))
    first, second = ([list(map(slab_of, loader)) for loader in loaders] for _ in range(2))
    assert first == second


def test_a_loader_takes_anothers_slab_but_not_that_of_a_batch_which_is_kept():
    one, other = prepared(Pictures(1, 7), Pictures(1, 8))
    made = [slab for loader in (one, other) for slab in map(slab_of, loader)]
    (kept,) = other
    assert slab_of(kept) == made[0]
    assert [*map(slab_of, one), *map(slab_of, other)] == [made[1]] * 2 and kept.unique().tolist() == [8]


def test_a_slab_that_a_stopping_worker_may_write_goes_to_no_other():
    class Stalls(Pictures):
        def __getitem__(self, i):
            if i == 3:
                Path("stalled").touch()
                poll(Path("go").exists, 4)
            return super().__getitem__(i)

    other, left = prepared(Pictures(1, 50), Stalls(9), prefetch_factor=1)
    kept = list(other)  # it learns its size, and its slab is not free
    steps = iter(left)
    written = {slab_of(next(steps)) for _ in range(3)}
    assert poll(Path("stalled").exists, 30)
    steps.close()
    taken = set(map(slab_of, other))
    Path("go").touch()
    assert not taken & written and kept[0].max() == 50


def test_persistent_workers_that_are_left_early_keep_no_more_than_the_bound():
    loaders, before = prepared(*(Pictures(9, 10 * n) for n in range(8)), persistent_workers=True), len(slabs())
    for loader in loaders:
        assert len([batch.max() for batch in islice(loader, 2)]) == 2
    assert len(slabs()) - before <= 8
    assert [int(batch.max()) for batch in loaders[-1]] == list(range(70, 79))


@pytest.mark.parametrize("auto_workers", [False, True])
def test_persistent_workers_keep_their_slabs_only_within_the_bound(auto_workers):
    def look(batch):
        return slab_of(batch), int(batch.max())

    loaders = prepared(*(Pictures(1, n) for n in range(5)), persistent_workers=True, auto_workers=auto_workers)
    rounds = [[each for loader in loaders for each in map(look, loader)] for _ in range(2)]
    assert [value for _, value in rounds[1]] == list(range(5)) and rounds[1][:2] == rounds[0][:2]
    made, processes = {slab for slab, _ in rounds[1]}, [os.getpid(), *(p.pid for p in psutil.Process().children())]
    assert poll(lambda: len(made & {slab for pid in processes for slab in slabs(pid).values()}) == 2, 10)
