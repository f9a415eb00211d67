"""Items and batches of pandas and Arrow are compared by their contents."""

import pandas as pd
import pyarrow as pa
import pytest
import torch
from datasets import Dataset
from torch.utils.data import DataLoader

from lightning_data import shard
from lightning_data.objects.fingerprint import fingerprint, has_unread_parts
from tests import kit
from tests.loaders.streams.test_item_contents import Buffered, Items, N, resumed, stopped


def columns(i):
    return {"same": [0.5, None], "text": ["a", None], "nested": [[{"a": 1}], []], "tokens": [[1, 2], [i]]}


def frame(ids):
    return pd.DataFrame({"id": ids, "text": "a"})


def table(ids):
    return pa.table({"id": ids})


@pytest.mark.parametrize(
    "make",
    [
        lambda i: pd.DataFrame(columns(i)),
        lambda i: pd.DataFrame(columns(i)).iloc[1],
        lambda i: pd.DataFrame({"a": [0]}, index=[i]),
        lambda i: pd.DataFrame({"a": range(i, i + 10**5), "when": pd.Timestamp(0), "gap": pd.NA}),
        lambda i: pd.Series([i, None], dtype="Int64"),
        lambda i: pd.Categorical([f"n{i}"]),
        lambda i: pd.MultiIndex.from_tuples([("a", i)]),
        lambda i: pd.Timestamp(i),
        lambda i: pa.table(columns(i)),
        lambda i: pa.record_batch(columns(i)),
        lambda i: pa.table({"a": range(10**4), "b": list(map(str, range(10**4)))}).slice(i, 5000),
        lambda i: pa.array(["a", "b", "c", None]).dictionary_encode().slice(i, 2),
        lambda i: pa.chunked_array([[0], [i]]),
        lambda i: pa.scalar([i]),
        lambda i: pa.py_buffer(bytes([i])),
        lambda i: Dataset.from_dict({"id": range(3)}).with_format("arrow")[i],
    ],
)
def test_a_digest_reads_the_contents(make):
    assert (
        fingerprint(make(1), sampled=True) == fingerprint(make(1), sampled=True) != fingerprint(make(2), sampled=True)
    )
    assert not has_unread_parts(make(1))


def test_a_digest_does_not_depend_on_how_a_table_is_stored():
    whole = table(range(1000))
    assert fingerprint(whole) == fingerprint(pa.concat_tables([whole.slice(0, 7), table(range(1001)).slice(7, 993)]))


@pytest.mark.parametrize("collate", [frame, table])
def test_an_incomplete_state_is_found_out(collate):
    before, state = stopped(DataLoader(Buffered(8), 4, collate_fn=collate))
    after, notes = resumed(DataLoader(Buffered(8), 4, collate_fn=collate), state)
    kit.assert_once([i for batch in before + after for i in batch["id"].to_numpy()], range(N))
    assert not notes


@pytest.mark.parametrize(("wrap", "by_rank"), [(frame, True), (table, True), (frame, False)])
def test_shard_splits_once(wrap, by_rank):
    def collate(items):
        return torch.tensor([item["id"].to_numpy()[0] for item in items])

    kit.trainer().fit(kit.Recorder(), DataLoader(shard(Items(wrap, by_rank)), 4, collate_fn=collate))
    kit.assert_once(kit.seen(), range(N))
    assert bool(kit.warned("the wrapper")) == by_rank
