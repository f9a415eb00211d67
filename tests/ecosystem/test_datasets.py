import json
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist
from datasets import Dataset, concatenate_datasets, interleave_datasets, load_dataset
from datasets.distributed import split_dataset_by_node
from torch.utils.data import ChainDataset, DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_data import shard
from tests import kit
from tests.ecosystem import promises
from tests.ecosystem.promises import BATCH, RANKS, N


def table(n=N):
    return Dataset.from_dict({"id": range(n)})


def indexable(workers=0):
    return DataLoader(table().with_format("torch"), BATCH, shuffle=True, num_workers=workers)


def split_by_user(n):
    return DataLoader(split_dataset_by_node(table(n), dist.get_rank(), RANKS), BATCH)


def stream(shards, split=False, wrap=shard, **settings):
    source = table().to_iterable_dataset(shards).shuffle(seed=1, buffer_size=8)
    if split:
        source = split_dataset_by_node(source, dist.get_rank(), RANKS)
    return DataLoader(wrap(source), BATCH, **settings)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_table_trains_and_resumes(workers):
    promises.assert_trains_and_resumes(partial(indexable, workers), padding=1)


def test_a_table_evaluates():
    promises.assert_evaluates(indexable)


@pytest.mark.parametrize(("n", "finding"), [(44, "the rows on rank 1"), (45, "rank 1 has 22")])
def test_a_table_that_the_user_split_is_refused(n, finding):
    with kit.raises(RuntimeError, f"(?s)different datasets.*{finding}.*use_distributed_sampler=False"):
        promises.fit(partial(split_by_user, n))
    assert not kit.seen()


def test_a_table_that_the_user_split_trains_once_splitting_is_off():
    promises.assert_trains(partial(split_by_user, N), shuffles=False, use_distributed_sampler=False)


def test_equal_tables_with_different_fingerprints_are_split():
    def build():
        return DataLoader(table().map(lambda row: row, new_fingerprint=f"rank{dist.get_rank()}"), BATCH)

    promises.assert_evaluates(build)


STREAMS = {
    "one shard": partial(stream, 1),
    "shards that ranks do not divide": partial(stream, 3),
    "shards": partial(stream, 4),
    "workers": partial(stream, 4, num_workers=2),
    "persistent workers": partial(stream, 4, num_workers=2, persistent_workers=True),
    "already split": partial(stream, 4, split=True),
    "already split, without shard": partial(stream, 4, split=True, wrap=lambda source: source),
}


@pytest.mark.parametrize("build", STREAMS.values(), ids=STREAMS)
class TestStreams:
    def test_train_and_resume(self, build):
        promises.assert_trains_and_resumes(build)

    def test_evaluate(self, build):
        promises.assert_evaluates(build)


def test_a_stream_that_nothing_splits_is_reported():
    row = promises.fit(partial(stream, 4, wrap=lambda source: source), max_epochs=1)
    assert row["repeated"] == N
    assert kit.warned("lightning_data.shard(dataset)")


@pytest.fixture
def json_files(own_folder_and_environment):
    for number in range(24):
        Path(f"{number}.json").write_text("\n".join(json.dumps({"id": 2 * number + i}) for i in range(2)))


def files(*bounds):
    names = [f"{number}.json" for number in range(*bounds)]
    return load_dataset("json", data_files=names, split="train", streaming=True, cache_dir="cache")


def unseeded(*bounds):
    return files(*bounds).shuffle(buffer_size=4)


UNSEEDED = {
    "files": partial(unseeded, 24),
    "a table": lambda: table(48).to_iterable_dataset(4).shuffle(buffer_size=4),
    "twice": lambda: unseeded(24).map(lambda row: row).shuffle(buffer_size=3),
    "interleaved": lambda: interleave_datasets(
        [unseeded(12), unseeded(12, 24)], stopping_strategy="all_exhausted_without_replacement"
    ),
    "in a chain": lambda: ChainDataset([unseeded(12), unseeded(12, 24)]),
}


@pytest.mark.parametrize("make", UNSEEDED.values(), ids=UNSEEDED)
def test_a_stream_shuffled_without_a_seed_gives_each_row_once(make, json_files):
    promises.fit(lambda: DataLoader(shard(make()), 2, num_workers=2), max_epochs=2)
    for epoch in range(2):
        kit.assert_once(promises.samples(epoch=epoch), range(48))
    assert not kit.warned("train_dataloader ")


def test_files_that_cannot_be_brought_into_one_order_are_refused(json_files):
    with kit.raises(RuntimeError, r"shuffled differently on each rank.*shuffle\(seed=...\)"):
        promises.fit(lambda: DataLoader(shard(concatenate_datasets([files(12), files(12, 24)]).shuffle()), 2))


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("seed", [1, None])
def test_shuffled_files_resume_exactly_with_a_seed_and_warn_without(kind, seed, json_files):
    """With workers and this many files, the library fails to load its own state."""

    def build():
        return kind(shard(files(24).shuffle(seed, buffer_size=4)), 2, num_workers=2)

    promises.fit(build, max_epochs=2, callbacks=[kit.save_every(15)])
    promises.fit(build, "resumed", "ckpt/15.ckpt", max_epochs=2)
    assert len(kit.batches("resumed", rank=1)) == 9
    assert (kit.batches("resumed", rank=1) == kit.batches(rank=1)[15:]) == bool(seed)
    assert bool(kit.warned("Seed its shuffling")) == (not seed)
