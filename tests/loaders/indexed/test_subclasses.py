"""A rank's copy keeps what the user's DataLoader is and does."""

import os

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from tests.kit import Ids, Recorder, Reusable, assert_once, batches, note, notes, seen, trainer, warned


class Shifts(DataLoader):
    def __init__(self, size, shift):
        note("init")
        super().__init__(Ids(size), batch_size=4)
        self.shift = shift

    def __iter__(self):
        return (batch + self.shift for batch in super().__iter__())


def test_a_subclass_keeps_its_attributes_and_iter_and_is_not_built_again():
    trainer().fit(Recorder(), Shifts(16, 100))
    assert_once(seen(), range(100, 116))
    assert len(notes("init")) == 1


def test_the_users_loader_is_not_modified_and_later_changes_to_it_count():
    loader = Shifts(4, 0)
    loader.generator = torch.Generator().manual_seed(1)
    before = dict(vars(loader))

    class Changes(Recorder):
        def on_train_epoch_start(self):
            loader.shift = 100 * (1 - self.current_epoch)

    trainer(1, max_epochs=2).fit(Changes(), loader)
    assert batches() == [[100, 101, 102, 103], [0, 1, 2, 3]]
    assert vars(loader) == before


def init_worker(worker):
    note("worker", pid=os.getpid(), dataset=type(get_worker_info().dataset).__name__)


def test_settings_are_kept():
    generator = torch.Generator()
    settings = {"worker_init_fn": init_worker, "generator": generator, "pin_memory": True, "persistent_workers": True}

    class Checks(Recorder):
        def on_train_start(self):
            loader = self.trainer.train_dataloader
            assert all(getattr(loader, name) is value for name, value in settings.items())
            assert loader.multiprocessing_context.get_start_method() == "fork"
            assert (len(loader), len(loader.sampler), loader.batch_sampler.batch_size) == (2, 8, 4)

    trainer(max_epochs=2).fit(
        Checks(), DataLoader(Ids(16), 4, num_workers=1, multiprocessing_context="fork", **settings)
    )
    assert [record["dataset"] for record in notes("worker")] == ["Ids", "Ids"]


def test_a_subclass_that_reads_the_batch_sampler_itself_is_split():
    class Fast(DataLoader):
        def __iter__(self):
            return map(torch.tensor, self.batch_sampler)

    trainer().fit(Recorder(), Fast(Ids(16), 4, shuffle=True))
    assert_once(seen(), range(16))


def test_a_subclass_that_ignores_its_sampler_stays_whole_with_one_warning():
    class Ignores(DataLoader):
        def __iter__(self):
            return iter(torch.arange(16).split(4))

    trainer(max_epochs=2).fit(Recorder(), Ignores(Ids(16), 4))
    assert seen(rank=1, epoch=0) == seen(rank=0, epoch=1) == list(range(16))
    assert len(warned("does not use the loader's sampler")) == 1


def test_a_subclass_that_drops_batches_on_one_rank_does_not_hang():
    class Filters(DataLoader):
        def __iter__(self):
            return (batch for batch in super().__iter__() if 2 not in batch)

    trainer().fit(Recorder(), Filters(Ids(12), 2))
    assert len(batches(rank=0)) == len(batches(rank=1)) == 2


def test_a_wrapper_around_a_loader_is_reported():
    class Prefetcher:
        def __init__(self, loader):
            self.loader = loader

        def __iter__(self):
            return iter(self.loader)

    trainer().fit(Recorder(), Prefetcher(DataLoader(Ids(8), 4, shuffle=True)))
    assert len(warned("inside `Prefetcher`")) == 1


class WithPid(Ids):
    def __getitem__(self, i):
        note("loaded", pid=os.getpid())
        return i


class RestartsItself(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.source = super().__iter__()

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return next(self.source)
        except StopIteration:
            self.source = super().__iter__()
            return next(self.source)


@pytest.mark.parametrize("kind", [Reusable, RestartsItself])
def test_reusable_loaders_are_split_reshuffled_and_keep_their_workers(kind):
    class Builds(Recorder):
        def train_dataloader(self):
            return kind(WithPid(16), batch_size=2, shuffle=True, num_workers=1)

        def on_train_epoch_end(self):
            note("workers", rank=self.global_rank, pids=[child.pid for child in psutil.Process().children()])

    trainer(max_epochs=3).fit(Builds())
    for epoch in range(3):
        assert_once(seen(epoch=epoch), range(16))
    assert seen(rank=0, epoch=0) != seen(rank=0, epoch=1)
    first, *later = (record["pids"] for record in notes("workers", rank=0))
    assert len(first) == 1 and later == [first, first]


def test_a_reusable_loader_with_a_length_of_its_own_goes_on_where_it_was():
    class Windows(Reusable):
        def __len__(self):
            return 3

    trainer(max_epochs=2).fit(Recorder(), Windows(Ids(8), batch_size=1))
    assert [seen(rank=0, epoch=epoch) for epoch in (0, 1)] == [[0, 2, 4], [6, 0, 2]]


def test_iterating_the_trainers_loader_does_not_disturb_the_epoch():
    class Peeks(Recorder):
        def on_train_batch_end(self, *_):
            note("peek", batches=len(list(self.trainer.train_dataloader)))

    trainer().fit(Peeks(), DataLoader(Ids(16), 2, shuffle=True))
    assert_once(seen(), range(16))
    assert {record["batches"] for record in notes("peek")} == {4}
