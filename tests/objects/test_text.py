"""Bytes and tensors as plain data."""

import torch

from lightning_data.objects.text import decode_tensor, encode_tensor


def test_a_large_tensor_is_compressed_only_where_that_pays():
    scores, labels = torch.rand(2**19), torch.randint(2, (2**18,))
    for tensor in (scores, labels):
        assert torch.equal(decode_tensor(encode_tensor(tensor)), tensor)
    assert len(encode_tensor(scores)["bytes"]) > scores.nbytes * 4 / 3
    assert len(encode_tensor(labels)["bytes"]) < labels.nbytes / 4
