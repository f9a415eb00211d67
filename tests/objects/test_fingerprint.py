import array
import datetime
import io
import uuid
from collections import deque
from functools import partial

import numpy as np
import pytest
import torch

from lightning_data.objects.fingerprint import fingerprint, has_unread_parts


class Slotted:
    __slots__ = ("__weakref__", "never_set", "value")

    def __init__(self, value):
        self.value = value


class SlottedBelowADict(Slotted):
    def __init__(self, value):
        self.value, self.label = value, "same"


class Mangled:
    __slots__ = ("__value",)

    def __init__(self, value):
        self.__value = value


@pytest.mark.parametrize(
    "make",
    [
        Slotted,
        SlottedBelowADict,
        Mangled,
        lambda i: {"rows": [Slotted(torch.tensor(i))]},
        lambda i: deque([i]),
        lambda i: bytearray([i]),
        lambda i: array.array("i", [i]),
        lambda i: datetime.date(2020, 1, i),
        lambda i: uuid.UUID(int=i, is_safe=uuid.SafeUUID.safe),
    ],
)
def test_contents_count_that_format_2_did_not_read(make):
    assert fingerprint(make(1)) == fingerprint(make(1)) != fingerprint(make(2))
    assert fingerprint(make(1), version=2) == fingerprint(make(2), version=2)
    assert not has_unread_parts(make(1))


def test_an_attrs_class_counts_by_its_fields_and_not_by_its_cached_hash():
    attrs = pytest.importorskip("attrs")
    kind = attrs.make_class("Item", ["name"], slots=True, frozen=True, unsafe_hash=True, cache_hash=True)
    hash(hashed := kind("a"))
    assert fingerprint(hashed) == fingerprint(kind("a")) != fingerprint(kind("b"))


def test_plain_data_has_one_digest_in_all_formats():
    data = {"x": torch.arange(3), "y": [np.ones(2), "a", b"b", None, {1.5}], "on": torch.device("cpu"), "kind": int}
    assert fingerprint(data) == fingerprint(data, version=2) == 1623480285237007828
    assert not has_unread_parts(data)


@pytest.mark.parametrize("part", [io.BytesIO(b"a"), partial(int, 1), iter([1]), [[[[[[[[[1]]]]]]]]]])
def test_what_cannot_be_read_is_known(part):
    assert has_unread_parts({"id": 1, "part": part})
