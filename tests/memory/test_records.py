"""A shared list keeps the records that were changed, and no others."""

import copy
import dataclasses
import gc
import json
import pickle
import tracemalloc
import weakref
from collections import OrderedDict, defaultdict, namedtuple
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, default_collate

from lightning_data import share
from tests.kit import Recorder, seen, trainer


@dataclasses.dataclass
class Plain:
    ids: list
    label: int


@dataclasses.dataclass
class Derived(Plain):
    def __init_subclass__(cls):
        raise TypeError("A registry must not see the subclass.")


@dataclasses.dataclass(slots=True)
class Slotted:
    ids: list
    label: int


class Colour(Enum):
    RED = 0


def with_default(**fields):
    return defaultdict(list, fields)


MAPPINGS, OBJECTS = [dict, OrderedDict, with_default], [Plain, Derived, Slotted, SimpleNamespace]


def both(make):
    plain = [make(i) for i in range(1000)]
    return share(lambda: plain), plain


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        *((kind, change) for kind in MAPPINGS for change in ("{}['new'] = 1", "del {}['label']", "{}['ids'] += [1]")),
        *((kind, change) for kind in OBJECTS for change in ("{}.label = -1", "{}.ids += [1]", "{}.ids.append(1)")),
        (dict, "{}['ids'].append(1)"),
        (namedtuple("Pair", "ids label"), "{}.ids.append(1)"),
        (dict, "{}.update(label=-1)"),
        (with_default, "{}['new'].append(1)"),
        (Plain, "vars({}).update(label=-1)"),
        (lambda ids, label: [ids, label], "{}.reverse()"),
        (lambda ids, label: (ids, label), "{}[0].clear()"),
        (lambda ids, label: {"tags": {label}}, "{}['tags'].add(-1)"),
        (lambda ids, label: {"boxes": [Slotted(ids, label)]}, "{}['boxes'][0].ids[0] = -1"),
        (lambda ids, label: {"ids": ids, "labels": ids}, "{}['labels'].append(1)"),
    ],
)
def test_a_change_is_kept_however_long_the_record_was_held(kind, change):
    shared, plain = both(lambda i: kind(ids=[i], label=i))
    for rows in (shared, plain):
        held = rows[1]
        exec(change.format("rows[0]"))
        assert len(list(rows)) == 1000
        exec(change.format("held"))
        del held
    assert shared == plain


def test_a_field_outlives_its_record_and_an_attribute_can_be_deleted():
    rows = share(lambda: [Slotted([i], i) for i in range(1000)])
    ids = rows[0].ids
    del rows[1].label
    ids.append(5)
    del ids
    assert rows[0].ids == [0, 5] and not hasattr(rows[1], "label") and rows[2] is rows[2]


@pytest.mark.parametrize("kind", [*MAPPINGS, *OBJECTS])
def test_a_record_behaves_as_its_type_and_its_copies_are_plain(kind):
    shared, plain = both(lambda i: kind(ids=[i, {i}, Path("a"), Colour.RED], label=i))
    record, wanted = shared[3], plain[3]
    assert isinstance(record, type(wanted)) and repr(record) == repr(wanted)
    assert record == wanted and wanted == record and record != shared[4]
    for twin in (copy.copy(record), copy.deepcopy(record), pickle.loads(pickle.dumps(record, 0))):
        assert type(twin) is type(wanted) and twin == wanted
    assert type(type(record).__new__(type(record))) is type(wanted)
    assert type(type(record)(ids=[], label=0)) is type(wanted)
    assert b"lightning_data" not in pickle.dumps(record)


def test_libraries_take_records_for_dicts_and_lists():
    shared, plain = both(lambda i: {"ids": [i, i], "label": i})
    assert json.dumps(shared[:2]) == json.dumps(plain[:2])
    assert tree_map(str, shared[1]) == {"ids": ["1", "1"], "label": "1"}
    batch = default_collate(shared[:2])
    assert type(batch) is dict and type(batch["ids"]) is list
    torch.testing.assert_close(batch, default_collate(plain[:2]))
    assert shared == plain


@pytest.mark.parametrize("kind", [dict, Plain, Slotted])
def test_records_that_were_only_read_are_not_kept(kind):
    rows = share(lambda: [kind(ids=[Path(str(i))], label=i) for i in range(3000)])
    repr(rows[0])
    gc.disable()
    tracemalloc.start()
    try:
        assert all(map(repr, rows))
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()
        gc.enable()


def test_changed_records_go_with_their_list():
    rows = share(lambda: [Plain([], i) for i in range(1000)])
    rows[0].label = -1
    kept = weakref.ref(rows[0])
    assert kept() is not None
    del rows
    assert kept() is None


class Labels(Recorder):
    def ids(self, batch):
        assert type(batch) is dict
        return batch["ids"][-1]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_get_the_changes(start):
    rows = share(lambda: [{"ids": [i]} for i in range(1000)])
    rows[0]["ids"] = [-1]
    rows[1]["ids"][0] = -2
    trainer(1).fit(Labels(), DataLoader(rows, 500, num_workers=1, multiprocessing_context=start))
    assert seen() == [-1, -2, *range(2, 1000)]
