"""`pack` between the datasets that hold documents and the models of transformers."""

import datasets
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from transformers import BatchEncoding, LlamaConfig, LlamaForCausalLM

from lightning_data import pack
from lightning_data.pretraining import packed_dataset
from lightning_data.pretraining.documents import as_document
from tests import kit
from tests.pretraining.test_pack import SIZES, TOKENS, Tokens, lists, numbered

DOCUMENTS = numbered([5, 9, 2, 1, 14, 7, 3, 11])


@pytest.fixture(params=["eager", "sdpa"])
def llama(request):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    # Large weights make a token's loss depend on what it attends to.
    config = LlamaConfig(vocab_size=64, initializer_range=0.5, attn_implementation=request.param, **sizes)
    return LlamaForCausalLM(config)


def unpacked_loss(model, documents):
    each = [torch.tensor([tokens]) for tokens in documents if len(tokens) > 1]
    losses = [model(tokens, labels=tokens).loss * (tokens.numel() - 1) for tokens in each]
    return sum(losses) / sum(tokens.numel() - 1 for tokens in each)


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("split", [False, True])
def test_a_llamas_loss_and_gradients_are_those_of_the_documents_unpacked(llama, split):
    rows = list(pack(DOCUMENTS, 20, split=split))
    numbers = [(row, number) for row in rows for number in range(1, row["document_ids"].max() + 1)]
    pieces = [row["input_ids"][row["document_ids"] == number].tolist() for row, number in numbers]
    loss = llama(**default_collate(rows), use_cache=False).loss
    wanted = unpacked_loss(llama, pieces if split else DOCUMENTS)
    torch.testing.assert_close(loss, wanted)
    torch.testing.assert_close(gradients(llama, loss), gradients(llama, wanted), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mistake", ["cache", "mask", "no positions"])
def test_documents_attend_to_each_other_with_a_cache_with_a_mask_and_without_positions(llama, mistake):
    batch = default_collate(list(pack(DOCUMENTS, 20, split=False)))
    right = llama(**batch, use_cache=False).logits
    changes = {
        "cache": {},  # the default
        "mask": {"use_cache": False, "attention_mask": batch["document_ids"] > 0},
        "no positions": {"use_cache": False, "position_ids": None},
    }
    wrong = llama(**{**batch, **changes[mistake]}).logits
    assert (wrong - right)[batch["document_ids"] > 1].abs().mean() > 0.1


def table(documents=DOCUMENTS):
    masks = [[1] * len(tokens) for tokens in documents]
    return datasets.Dataset.from_dict({"input_ids": documents, "labels": documents, "attention_mask": masks})


def without_first_token(batch):
    return {key: [tokens[1:] for tokens in column] for key, column in batch.items()}


@pytest.mark.parametrize(
    "make",
    [
        table,
        lambda: table().with_format("numpy"),
        lambda: table().with_format("torch"),
        lambda: table(DOCUMENTS[::-1]).select(range(7, -1, -1)),
        lambda: table([[0, *tokens] for tokens in DOCUMENTS]).with_transform(without_first_token),
        lambda: table().add_column("text", ["a"] * 8).with_format("numpy", ["input_ids", "labels"]),
        lambda: table()["input_ids"],
        lambda: table().to_pandas()["input_ids"],
        lambda: pa.chunked_array([DOCUMENTS[:3], DOCUMENTS[3:]]),
        lambda: list(map(BatchEncoding, table())),
    ],
)
def test_tables_columns_and_encodings_give_the_rows_of_lists(make):
    assert lists(pack(make(), 8)) == lists(pack(DOCUMENTS, 8))


def test_a_hugging_face_dataset_with_a_column_of_lengths_resumes_on_other_ranks():
    data = table(numbered(SIZES)).add_column("length", SIZES)
    rows = pack(data.remove_columns("length"), 16, lengths=data["length"], split=False)
    first = kit.trainer(2, max_steps=3, callbacks=[kit.save_every(3)])
    first.fit(Tokens(), DataLoader(rows, 2, shuffle=True, num_workers=1))
    kit.trainer(1).fit(Tokens(), DataLoader(rows, 3, shuffle=True), ckpt_path="ckpt/3.ckpt")
    kit.assert_once(kit.seen(), TOKENS)


def test_a_hugging_face_dataset_is_measured_without_making_lists_of_its_rows(monkeypatch):
    data, measured = table(1000 * DOCUMENTS), []
    monkeypatch.setattr(packed_dataset, "as_document", lambda *given: measured.append(given) or as_document(*given))
    assert len(pack(data, 52)) == 1000 and len(measured) == 1


def test_a_missing_cell_is_refused_by_its_number():
    with pytest.raises(TypeError, match="'input_ids' of document 1 is None"):
        pack(datasets.Dataset.from_dict({"input_ids": [[1], None]}), 4)
