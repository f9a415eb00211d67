"""A dataset is built once on a node and held in memory once."""

import cmath
import copy
import math
import os
import pickle
import resource
import threading
from dataclasses import dataclass
from datetime import date

import numpy as np
import psutil
import pytest
import torch
from torch.distributed import get_rank
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_data import share
from lightning_data.memory import segment
from lightning_data.ranks.base import RankFailedError
from tests.kit import Ids, Recorder, assert_once, note, notes, seen, trainer


@dataclass
class Record:
    name: str
    values: object


def everything():
    base = torch.arange(12.0)
    vocabulary = {str(i): i for i in range(5000)}
    return {
        "tensors": TensorDataset(base.view(3, 4).t(), base[4:8].bfloat16(), torch.zeros(4, 0)),
        "aliases": (base, base[6:]),
        "arrays": [
            np.arange(6).reshape(2, 3).T,
            np.arange(9)[::2],
            np.array(["a", "bc"]),
            np.array(3),
            np.array([{}] * 2000),
        ],
        "strings": [f"é{i}" for i in range(2000)],
        "records": [Record(str(i), torch.full((2,), i)) for i in range(2000)],
        "tied": [(i, vocabulary) for i in range(2000)],
        "set": set(range(2000)),
        "transform": lambda x: x + 1,
    }


def test_the_result_equals_the_factorys():
    shared, wanted = share(everything), everything()
    for got, tensor in zip(shared["tensors"].tensors, wanted["tensors"].tensors, strict=True):
        torch.testing.assert_close(got, tensor, check_stride=True)
    for got, array in zip(shared["arrays"], wanted["arrays"], strict=True):
        np.testing.assert_array_equal(got, array, strict=True)
    assert shared["aliases"][1].data_ptr() == shared["aliases"][0].data_ptr() + 24
    assert shared["strings"] == wanted["strings"] and shared["strings"][-3::2] == ["é1997", "é1999"]
    assert shared["records"][np.int64(7)].values.tolist() == [7, 7]
    assert (
        shared["tied"][0][1] is shared["tied"][1][1] and shared["set"] == wanted["set"] and shared["transform"](1) == 2
    )


def test_a_shared_list_can_be_changed_copied_and_pickled():
    rows = share(lambda: list(range(2000)))
    assert pickle.loads(pickle.dumps(rows)) == copy.deepcopy(rows) == list(range(2000))
    with pytest.raises(IndexError):
        rows[2000]
    rows.append(-1)
    rows.sort()
    assert rows[:2] == [-1, 0] and len(rows + [1]) == 2002


class Table(Dataset):
    def __init__(self, rows):
        note("built")
        self.features = torch.ones(rows, 256)
        self.rows = [{"id": i, "text": str(i).ljust(900)} for i in range(rows)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        return self.rows[i]["id"] * int(self.features[i, 0])


def test_ranks_and_workers_hold_one_copy():
    class Measures(Recorder):
        def setup(self, stage):
            self.table = share(Table, int(self.tag))

        def train_dataloader(self):
            return DataLoader(self.table, 2000, num_workers=1, persistent_workers=True)

        def on_train_end(self):
            self.trainer.strategy.barrier()
            family = [psutil.Process(), *psutil.Process().children()]
            note("memory", rows=self.tag, private=sum(each.memory_full_info().uss for each in family))
            self.trainer.strategy.barrier()

    for rows in ("3", "60000"):
        trainer(3).fit(Measures(rows))
    assert_once(seen("60000"), range(60_000))
    small, large = (sum(record["private"] for record in notes("memory", rows=rows)) for rows in ("3", "60000"))
    assert len(notes("built")) == 2 and large - small < 1.3 * 60_000 * 2000


def test_a_write_stays_in_its_rank_and_different_calls_get_their_own_data():
    def loader():
        common, own = share(torch.zeros, 4), share(torch.full, (4,), get_rank())
        if get_rank() == 0:
            common += 5
            share(torch.ones, 4)  # nobody waits for a call that only one rank makes
        torch.distributed.barrier()
        return DataLoader(common + own + share(torch.zeros, 4))

    trainer().fit(Recorder(), loader)
    assert (set(seen(rank=0)), set(seen(rank=1))) == ({5}, {1})


def test_a_factory_that_raises_makes_all_ranks_raise():
    def broken():
        note("built")
        raise FileNotFoundError("shard-0007")

    def loader():
        try:
            share(broken)
        except (FileNotFoundError, RankFailedError) as error:
            note("errors", text=str(error))
        return DataLoader(Ids(3))

    trainer(3).fit(Recorder(), loader)
    assert len(notes("built")) == 1 and ["shard-0007" in record["text"] for record in notes("errors")] == [True] * 3


def test_too_little_memory_is_a_clear_error(monkeypatch):
    files = psutil.Process().num_fds()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(MemoryError, match="too little shared memory"):
            share(torch.zeros, 2**21)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    monkeypatch.setattr(segment, "available_memory", lambda: 2**20)
    with pytest.raises(MemoryError, match="8 MiB more are needed and 1 MiB are free"):
        share(torch.zeros, 2**21)
    assert psutil.Process().num_fds() <= files


def test_the_memory_is_nameless_private_and_goes_with_its_last_view():
    def open_files():
        paths = (f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd"))
        return {path for path in paths if os.path.exists(path) and "memfd:lightning_data" in os.readlink(path)}

    before = open_files()
    view = share(torch.ones, 10)[2:]
    assert {(os.stat(path).st_mode & 0o777, os.stat(path).st_nlink) for path in open_files() - before} == {(0o600, 0)}
    del view
    assert open_files() <= before


def test_bad_input_says_what_to_type():
    with pytest.raises(TypeError, match=r"share\(MyDataset, path\)"):
        share(Ids(3))
    with pytest.raises(TypeError, match=r"`lock`.*outside the factory"):
        share(lambda: {"lock": threading.Lock()})


def test_changed_records_and_windows_and_files_stay_what_they_are():
    np.save("table.npy", np.arange(9000))
    window = np.lib.stride_tricks.sliding_window_view
    rows, windows, part = share(
        lambda: (
            [{"id": i} for i in range(2000)],
            window(np.arange(500), 100),
            np.load("table.npy", mmap_mode="r")[5::2],
        )
    )
    for row in rows:
        row["id"] *= 2
    assert [row["id"] for row in rows] == list(range(0, 4000, 2))
    assert windows.strides == (8, 8) and windows[3, 4] == 7
    assert part[1] == 7 and part.filename.endswith("table.npy")


def test_the_factorys_draws_leave_no_trace_and_configurations_tell_calls_apart():
    def loader():
        data = share(lambda config: torch.rand(3) + config.name, Record(get_rank(), None))
        note("draws", value=float(torch.rand(())), first=int(data[0]))
        return DataLoader(Ids(2))

    trainer().fit(Recorder(), loader)
    assert len({record["value"] for record in notes("draws")}) == 1
    assert sorted(record["first"] for record in notes("draws")) == [0, 1]


@dataclass(slots=True)
class Slotted:
    label: int


def test_fields_that_are_set_on_records_are_kept_however_long_they_were_held():
    rows, slotted = share(lambda: ([{"label": i} for i in range(3000)], [Slotted(i) for i in range(3000)]))
    for row in rows[:2000]:
        row["target"] = row.pop("label")
    for record in [record for record in slotted if record.label % 2]:
        record.label = -1
    assert list(rows) == [{"target" if i < 2000 else "label": i} for i in range(3000)]
    assert [record.label for record in slotted] == [-1 if i % 2 else i for i in range(3000)]
    assert not isinstance(slotted, list)


def test_a_factorys_draws_move_every_ranks_generators_as_a_direct_call_would():
    def loader(wrap):
        torch.manual_seed(0)
        return DataLoader(torch.cat([wrap(torch.rand, 2), wrap(torch.rand, 2), torch.rand(2)]))

    trainer(use_distributed_sampler=False).fit(Recorder(), lambda: loader(share))
    assert seen(rank=0) == seen(rank=1) == loader(lambda factory, size: factory(size)).dataset.tolist()


def test_arguments_of_any_type_tell_calls_apart():
    def loader():
        for argument in ({get_rank()}, date(2020, 1, 1 + get_rank()), Slotted(get_rank())):
            note("calls", same=share(repr, argument) == repr(argument))
        return DataLoader(Ids(2))

    trainer().fit(Recorder(), loader)
    assert [record["same"] for record in notes("calls")] == [True] * 6


def test_functions_of_one_name_and_line_are_told_apart():
    def loader():
        for factories in ((lambda: 0, lambda: 1), (lambda: set(), lambda: frozenset()), (math.sqrt, cmath.sqrt)):
            factory, arguments = factories[get_rank()], [4] if math.sqrt in factories else []
            note("calls", same=repr(share(factory, *arguments)) == repr(factory(*arguments)))
        return DataLoader(Ids(2))

    trainer().fit(Recorder(), loader)
    assert [record["same"] for record in notes("calls")] == [True] * 6


def test_a_field_that_is_extended_in_place_is_kept():
    records = share(lambda: [{"ids": [i]} for i in range(2000)])
    for record in records:
        record["ids"] += [-1]
    assert 2 * records == 2 * [{"ids": [i, -1]} for i in range(2000)]
