"""`FileStream` under torchdata's loader, and `pack` over a Hugging Face stream."""

import copy

import datasets
import pytest
import torch

from lightning_data import pack
from tests.kit import assert_once
from tests.pretraining import test_packed_stream as packed
from tests.pretraining import test_wrapped_files as wrapped
from tests.pretraining.corpus import all_tokens, document, items, stream, tokens_of


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "check",
    [
        wrapped.test_each_item_comes_once,
        wrapped.test_it_resumes_on_the_same_shape_and_refuses_another,
        wrapped.test_an_endless_one_resumes_in_limited_epochs,
    ],
)
def test_files_under_torchdata(check, workers):
    check("torchdata", workers)


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdata_alone_resumes_packed_files(workers):
    def make():
        rows = pack(stream(transform=document), 8, split=False)
        return wrapped.stateful(
            rows, batch_size=2, num_workers=workers, persistent_workers=workers > 0, collate_fn=tokens_of
        )

    first, found, states = make(), [], []
    for batch in first:
        found.append(batch.tolist())
        states.append(copy.deepcopy(first.state_dict()))
    for step in (2, len(found) - 2):
        (second := make()).load_state_dict(states[step])
        assert [batch.tolist() for batch in second] == found[step + 1 :]
        assert_once(torch.cat(list(second)).tolist(), all_tokens(items()))


def hugging_face(*bounds):
    table = datasets.Dataset.from_dict({"input_ids": list(map(document, range(*bounds)))})
    return table.to_iterable_dataset(4)


def test_each_token_of_a_hugging_face_stream_comes_once():
    packed.test_each_token_comes_once(hugging_face)


@pytest.mark.parametrize("nesting, split", [("shard(pack)", True), ("mix of packs", False), ("pack of a mix", False)])
def test_a_packed_hugging_face_stream_resumes_at_every_step(nesting, split):
    packed.test_it_resumes_at_every_step(nesting, hugging_face, split)
