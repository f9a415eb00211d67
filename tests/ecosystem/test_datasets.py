from functools import partial

import pytest
import torch.distributed as dist
from datasets import Dataset
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader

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
