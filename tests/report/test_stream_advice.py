import pytest
from torch.utils.data import DataLoader, IterableDataset

from lightning_data import DataConnector, DataOptions, shard
from tests.kit import Ids, Stream


class Files(IterableDataset):
    def __init__(self, files):
        self.files = files

    def shard(self, num_shards, index):
        return Files(self.files[index::num_shards])

    def __iter__(self):
        return (i for file in self.files for i in file)


def row_after_long_waits(loader, steps=100):
    loader = DataConnector().prepare_dataloader(loader)
    for _ in zip(range(steps), loader, strict=False):
        pass
    stats = loader._loader.context.stats
    stats.waited, stats.starting, stats.elapsed, stats.computing = 9.0, 0.0, 10.0, 0.0
    return loader.data_report()[0]


@pytest.mark.parametrize("file", [range(2), range(10**9)])
def test_workers_without_a_file_are_reported(file):
    row = row_after_long_waits(DataLoader(shard(Files([file])), 2, num_workers=3), steps=4)
    assert "2 of a rank's 3 workers gave no batch" in row["notes"][0] and "more files" in row["advice"]


def test_a_stream_that_each_worker_reads_whole_is_reported():
    row = row_after_long_waits(DataLoader(shard(Stream(2)), 2, num_workers=2))
    assert row["notes"] == ["Every worker reads the whole stream, and keeps its own share."]
    assert "collate_fn" in row["advice"] and "num_workers" not in row["advice"]


@pytest.mark.parametrize("workers", [0, 1])
def test_such_a_stream_is_not_advised_a_second_worker(workers):
    row = row_after_long_waits(DataLoader(shard(Stream(8)), 2, num_workers=workers))
    assert "collate_fn" in row["advice"] and "raise" not in row["advice"] and not row["notes"]
    assert ("num_workers=1" in row["advice"]) == (workers == 0)


def test_a_stream_with_a_file_for_each_worker_has_no_note():
    row = row_after_long_waits(DataLoader(shard(Files([range(2), range(2, 12)])), 2, num_workers=2))
    assert not row["notes"] and "num_workers" in row["advice"]


@pytest.mark.filterwarnings("error")
def test_max_bad_samples_says_that_it_does_not_cover_a_stream():
    connector = DataConnector(DataOptions(max_bad_samples=1))
    connector.prepare_dataloader(DataLoader(Ids(2)))
    connector.prepare_dataloader([1, 2])
    with pytest.warns(UserWarning, match="`max_bad_samples` does not cover loader 2"):
        loader = connector.prepare_dataloader(DataLoader(shard(Stream(2))))
    assert "max_bad_samples" in loader.data_report()[0]["notes"][0]
