"""`pack` over indexable documents."""

import os
import pickle
import tracemalloc
from collections import UserDict
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from lightning_data import MixSampler, cache, pack, share
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.order import packed
from lightning_data.pretraining import packed_dataset
from tests import kit
from tests.kit import Recorder, assert_once, note, notes, save_every, seen, trainer, warned

both = pytest.mark.parametrize("split", [True, False])
SIZES = [1 + 7 * number % 13 for number in range(60)]
TOKENS = range(1, 1 + sum(SIZES))


def numbered(sizes, first=1):
    """Documents in which every token is a number of its own."""
    ends = np.cumsum(sizes, dtype=int) + first
    return [list(range(end - size, end)) for size, end in zip(sizes, ends.tolist(), strict=True)]


def real(rows):
    return rows["input_ids"][rows["document_ids"] > 0]


def lists(rows):
    return [{key: values.tolist() for key, values in row.items()} for row in rows]


def log_normal(count, mean, sigma, longest):
    drawn = np.random.default_rng(0).lognormal(np.log(mean) - sigma**2 / 2, sigma, count)
    return drawn.clip(1, longest).astype(np.int64)


class Documents(Dataset):
    def __init__(self, sizes=SIZES):
        self.documents, self.read = numbered(sizes), []

    def __len__(self):
        return len(self.documents)

    def __getitem__(self, number):
        self.read.append(number)
        return self.documents[number]


class Tokens(Recorder):
    def ids(self, batch):
        return real(batch)


# Rows.


def test_documents_are_joined_and_cut():
    assert lists(pack([[1, 2, 3], [], [4, 5, 6]], 4, pad_value=9)) == [
        {
            "input_ids": [1, 2, 3, 4],
            "labels": [-100, 2, 3, -100],
            "position_ids": [0, 1, 2, 0],
            "document_ids": [1, 1, 1, 2],
        },
        {
            "input_ids": [5, 6, 9, 9],
            "labels": [-100, 6, -100, -100],
            "position_ids": [0, 1, 0, 0],
            "document_ids": [1, 1, 0, 0],
        },
    ]


def test_a_dict_keeps_its_own_columns_but_for_the_mask():
    first = {"input_ids": [1, 2, 3], "labels": [1, -100, 3], "weights": [1, 1, 1], "flags": [True] * 3}
    second = {"weights": [1, 0.5], "flags": [False, True], "input_ids": [4, 5], "labels": np.uint8([4, 5])}
    (row,) = pack([{**first, "attention_mask": [1] * 3}, UserDict(second)], 6, pad_value=9)
    assert lists([row])[0] == {
        "input_ids": [1, 2, 3, 4, 5, 9],
        "labels": [-100, -100, 3, -100, 5, -100],
        "weights": [1, 1, 1, 1, 0.5, 0],
        "flags": [True, True, True, False, True, False],
        "position_ids": [0, 1, 2, 0, 1, 0],
        "document_ids": [1, 1, 1, 2, 2, 0],
    }
    assert [row[key].dtype for key in ("labels", "weights", "flags")] == [torch.int64, torch.float32, torch.bool]
    assert set(pack([{"input_ids": [1]}], 2)[0]) == {"input_ids", "position_ids", "document_ids"}


@pytest.mark.parametrize(
    "kind", [tuple, bytes, bytearray, np.uint16, np.uint64, torch.tensor, lambda tokens: list(np.int32(tokens))]
)
def test_any_sequence_of_integers_gives_the_same_rows(kind):
    documents = numbered([3, 0, 9, 1])
    rows = list(pack([kind(each) if number else each for number, each in enumerate(documents)], 4))
    assert lists(rows) == lists(pack(documents, 4))
    assert {values.dtype for row in rows for values in row.values()} == {torch.int64}


def test_a_row_shares_no_memory_with_its_documents():
    documents = [np.arange(4)]
    row = pack(documents, 4)[0]
    row["input_ids"] += 10
    assert documents[0].tolist() == [0, 1, 2, 3] and row["labels"].tolist() == [-100, 1, 2, 3]


def test_a_file_of_tokens_is_not_copied_for_a_row():
    np.memmap("tokens", np.uint16, "w+", shape=10**7)[-3:] = 1, 2, 3
    tokens = np.memmap("tokens", np.uint16, "r")
    tracemalloc.start()
    row = pack([tokens], 1000)[-1]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert row["input_ids"][-4:].tolist() == [0, 1, 2, 3] and peak < tokens.nbytes / 10


@given(st.lists(st.integers(0, 12), max_size=40), st.integers(1, 20), st.booleans())
def test_each_token_is_in_one_row(sizes, length, split):
    documents = numbered(sizes if split else [min(size, length) for size in sizes])
    rows = list(pack(documents, length, split=split))
    numbers = [(row, number) for row in rows for number in range(1, row["document_ids"].max() + 1)]
    pieces = [row["input_ids"][row["document_ids"] == number].tolist() for row, number in numbers]
    assert all(len(values) == length for row in rows for values in row.values())
    for (row, number), piece in zip(numbers, pieces, strict=True):
        assert row["position_ids"][row["document_ids"] == number].tolist() == list(range(len(piece)))
    if split:
        assert [token for piece in pieces for token in piece] == list(range(1, sum(sizes) + 1))
        assert len(rows) == -(-sum(sizes) // length)
    else:
        assert sorted(pieces) == list(filter(None, documents))


def test_rows_are_indexed_as_a_list_is():
    rows = pack(numbered([5, 5]), 4)
    assert lists([rows[-1], rows[np.int32(1)], rows[torch.tensor(0)]]) == lists(rows)[::-1]
    for index in (3, -4):
        with pytest.raises(IndexError, match=f"no row {index} among the 3"):
            rows[index]


# The layout.


@pytest.mark.parametrize("sigma", [0.2, 0.3, 0.5, 1, 2])
@pytest.mark.parametrize("mean", [0.02, 0.18, 0.245])
def test_whole_documents_fill_their_rows(mean, sigma):
    sizes = log_normal(20_000, mean * 1024, sigma, 1024)
    assert sizes.sum() >= 0.98 * 1024 * len(pack(range(len(sizes)), 1024, lengths=sizes, split=False))


def test_rows_of_whole_documents_roughly_follow_the_documents_and_are_not_sorted_by_length():
    layout = packed.WholeLayout(log_normal(20_000, 40, 0.8, 256), 256)
    tenths = np.array_split(np.arange(layout.rows), 10)
    for tenth, rows in enumerate(tenths):
        documents, _, _, sizes = np.array([piece for row in rows for piece in layout.pieces(row)]).T
        assert sizes.mean() == pytest.approx(40, rel=0.1)
        assert np.median(documents) == pytest.approx(2000 * tenth + 1000, abs=500)


@pytest.mark.parametrize("chunk", [packed._CHUNK, 100])
def test_the_layouts_that_checkpoints_depend_on_do_not_change(monkeypatch, chunk):
    monkeypatch.setattr(packed, "_CHUNK", chunk)
    rows = pack([[number] * size for number, size in enumerate([3, 5, 2, 0, 8, 2, 4, 3, 1])], 8, split=False)
    assert [real(row).unique_consecutive().tolist() for row in rows] == [[4], [1, 0], [7, 8], [6, 2, 5]]
    sizes = np.arange(3000) ** 2 % 1009 * (np.arange(3000) % 7) // 20
    layouts = packed.SplitLayout(sizes, 512), packed.WholeLayout(sizes, 512)
    digests = [fingerprint([each.pieces(row) for row in range(each.rows)]) for each in layouts]
    assert digests == [4500038699112002570, 3663936456645146173]


@both
def test_planning_takes_a_few_times_the_memory_of_the_lengths(split):
    sizes = log_normal(2 * 10**6, 100, 0.8, 512)
    tracemalloc.start()
    pack(range(len(sizes)), 512, lengths=sizes, split=split)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3 * sizes.nbytes


# Reading the documents.


@both
def test_with_lengths_a_row_reads_only_its_own_documents(split):
    sizes = [0, *SIZES, 0, 0, 5]
    documents, owners = Documents(sizes), np.repeat(range(len(sizes)), sizes)
    rows = pack(documents, 16, lengths=iter(sizes), split=split)
    for number in range(len(rows)):
        assert not documents.read
        own = set(owners[real(rows[number]).numpy() - 1].tolist())
        assert_once(documents.read, own)
        documents.read.clear()


@pytest.mark.parametrize("rank", [0, 1])
def test_documents_are_measured_once_with_a_progress_bar_on_the_first_rank(monkeypatch, capsys, rank):
    monkeypatch.setattr(packed_dataset, "_QUIET", 0)
    os.environ["LOCAL_RANK"] = str(rank)
    pack(documents := Documents(), 16)
    assert documents.read == list(range(60)) and ("60/60" in capsys.readouterr().err) == (rank == 0)


class OpensOnFirstUse(Dataset):
    file = None

    def __len__(self):
        return 4

    def __getitem__(self, number):
        self.file = self.file or open("tokens", "rb", buffering=0)  # noqa: SIM115
        self.file.seek(3 * number)
        return self.file.read(3)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_measuring_leaves_no_open_file_for_workers_to_share():
    Path("tokens").write_bytes(bytes(range(12)))
    rows = pack(Subset(documents := OpensOnFirstUse(), [3, 0]), 6)
    assert documents.file is None
    assert pickle.loads(pickle.dumps(rows))[0]["input_ids"].tolist() == [9, 10, 11, 0, 1, 2]


@both
@pytest.mark.parametrize("wrong", [2, 4])
def test_a_wrong_length_is_an_error_when_the_document_is_read(split, wrong):
    rows = pack(numbered([3, 3]), 4, lengths=[3, wrong], split=split)
    for row in range(len(rows)):
        if any(piece.document == 1 for piece in rows._layout.pieces(row)):
            with pytest.raises(ValueError, match=f"Document 1 has 3 tokens, and `pack` planned its rows for {wrong}"):
                rows[row]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("some text", "document 1 is 'some text'. Tokenise it first"),
        (7, r"document 1 is 7. If all tokens are one document, pass `\[tokens\]`"),
        ([1, None], r"document 1 is \[1, None\]"),
        (([1, 2], 0), "document 1 is .* A document is a list"),
        (torch.ones(1, 2), r"document 1 is .* shape \(1, 2\)"),
        ({"input_ids": [1], "text": "a"}, "the column 'text' of document 1"),
        ({"input_ids": [1], "id": 3}, "the column 'id' of document 1"),
        ({"input_ids": [1], "labels": [1, 2]}, "those of document 1 have the lengths"),
        ({}, "those of document 1 have the lengths"),
        ({"input_ids": [1], "position_ids": [0]}, "makes `position_ids` itself, and document 1"),
        ({"input_ids": [1, 0], "attention_mask": [1, 0]}, "of document 1 has zeros"),
        ({"input_ids": [1, 0], "attention_mask": torch.tensor([1, 0])}, "of document 1 has zeros"),
    ],
)
def test_what_is_no_document_is_refused_by_its_number(document, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pack([[1], document], 4)


def test_documents_with_other_columns_are_refused():
    with pytest.raises(ValueError, match="needs the same columns"):
        pack([{"input_ids": [1]}, [2]], 4)[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"length": 0}, "at least 1 as `length`"),
        ({"pad_value": None}, "as `pad_value`, not None"),
        ({"length": 2, "split": False}, "Document 1 has 3 tokens, and `split=False`"),
        ({"lengths": [1]}, "1 `lengths` for 2 documents"),
        ({"lengths": [1, -3]}, "the length -3"),
        ({"lengths": [1, 2.5]}, "the length 2.5 for document 1"),
        ({"lengths": [[1], [2, 3, 4]]}, "got sequences"),
        ({"documents": {"input_ids": [[1]]}}, "Pass one of its values"),
        ({"documents": None}, "not a `NoneType`"),
        ({"documents": iter([[1]]), "lengths": [1]}, "only for indexable documents"),
        ({"documents": kit.Stream(3), "lengths": [1]}, "only for indexable documents"),
    ],
)
def test_wrong_arguments_are_refused(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pack(**{"documents": [[1], [2, 3, 4]], "length": 4, **settings})


# With the rest of the library.


@both
def test_a_shuffled_epoch_resumes_on_other_ranks(split):
    def loader(batch_size, workers):
        return DataLoader(pack(numbered(SIZES), 16, split=split), batch_size, shuffle=True, num_workers=workers)

    trainer(2, max_steps=3, callbacks=[save_every(3)]).fit(Tokens(), loader(2, 0))
    trainer(1).fit(Tokens(), loader(3, 1), ckpt_path="ckpt/3.ckpt")
    assert_once(seen(), TOKENS)


def test_a_mix_is_by_tokens_and_resumes_on_other_ranks():
    def loader(batch_size):
        data = ConcatDataset([pack(numbered([2] * 400), 8), pack(numbered([50] * 16, first=1000), 8)])
        return DataLoader(data, batch_size, sampler=MixSampler(data, [3, 1]))

    trainer(2, max_steps=5, callbacks=[save_every(5)]).fit(Tokens(), loader(2))
    trainer(1, max_steps=10).fit(Tokens(), loader(4), ckpt_path="ckpt/5.ckpt")
    assert len(set(seen())) == len(seen()) == 320 and sum(token < 1000 for token in seen()) == 240


class Broken(Documents):
    def __getitem__(self, number):
        if number == 5:
            raise OSError("it is truncated")
        return super().__getitem__(number)


def test_a_row_with_a_bad_document_is_a_bad_sample():
    with pytest.raises(OSError) as caught:
        pack(Broken(), 8)
    assert caught.value.__notes__ == ["It was raised when `pack` read document 5."]
    rows = pack(Broken([4] * 12), 8, lengths=[4] * 12)
    trainer(1, options={"max_bad_samples": 1}).fit(Tokens(), DataLoader(rows, 2))
    assert set(seen()) == set(range(1, 49)) - set(range(17, 25)) and warned("it is truncated")


class Noted(Documents):
    def __getitem__(self, number):
        note("read", ids=[number])
        return super().__getitem__(number)


def test_cached_documents_are_loaded_once_for_measuring_and_training():
    trainer(1, max_epochs=2).fit(Tokens(), DataLoader(pack(cache(Noted()), 16), 4, num_workers=1))
    assert_once(seen("read"), range(60))
    assert_once(seen(), 2 * list(TOKENS))


def test_shared_rows_are_measured_once_for_a_node():
    class Module(Tokens):
        def train_dataloader(self):
            return DataLoader(share(lambda: pack(Noted([4] * 2000), 1000, split=False)), 2)

    trainer(2).fit(Module())
    assert_once(seen("read"), 2 * list(range(2000)))
    assert_once(seen(), range(1, 8001))


class Noisy(Documents):
    """Each token is the epoch times 10^6, plus a draw from the generator that it holds."""

    def __init__(self):
        super().__init__([4] * 24)
        self.generator, self.epoch = np.random.default_rng(0), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, number):
        return 10**6 * self.epoch + self.generator.integers(10**6, size=4)


def test_the_documents_follow_the_epoch_and_their_generator_is_seeded_and_resumes():
    def fit(tag, workers, **more):
        loader = DataLoader(pack(Noisy(), 8), 2, num_workers=workers)
        trainer(1, max_epochs=2, callbacks=[save_every(8, tag)]).fit(Tokens(tag), loader, **more)

    fit("whole", 2)
    fit("rest", 0, ckpt_path="whole/8.ckpt")
    assert len(set(seen("whole"))) == 192 and {token // 10**6 for token in seen("whole", epoch=1)} == {1}
    assert notes("rest") == notes("whole")[8:]


@pytest.mark.parametrize("kind", [list, np.array, lambda tokens: {"input_ids": tokens}])
def test_the_search_for_generators_takes_very_many_documents_for_data(kind):
    rows = pack([kind([1, 2]) for _ in range(40_000)], 8, lengths=[2] * 40_000)
    (run := trainer(1, max_steps=1)).fit(Tokens(), DataLoader(rows, 2, shuffle=True))
    assert not warned("generator") and "stopped short" not in str(run.data_report())


@pytest.mark.slow
def test_spawned_workers_get_the_same_rows():
    rows = pack(share(numbered, 40 * SIZES), 16, split=False)
    trainer(1).fit(Tokens(), DataLoader(rows, 64, num_workers=1, multiprocessing_context="spawn"))
    assert seen() == [token for row in rows for token in real(row).tolist()]
