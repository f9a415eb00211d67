"""A memory-mapped file stays one in every rank and worker."""

import os

import numpy as np
import pytest
from torch.utils.data import DataLoader

from lightning_data import share
from tests.kit import Ids, Recorder, note, notes, trainer


def file_behind(array):
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, stop = (int(each, 16) for each in line.split()[0].split("-"))
            if start <= array.ctypes.data < stop:
                return next((word.rpartition("/")[2] for word in line.split() if word.endswith(".npy")), None)


def describe(arrays):
    return {name: [type(each).__name__, file_behind(each), each.tolist()] for name, each in arrays.items()}


def mappings():
    np.save("table.npy", np.arange(12).reshape(3, 4))
    arrays = {mode: np.load("table.npy", mmap_mode=mode) for mode in ("r", "c", "r+")}
    table = arrays["r"]
    arrays.update(slice=table[::-1, 1::2], transposed=table.T, plain=np.asarray(table)[1:])
    arrays["windows"] = np.lib.stride_tricks.sliding_window_view(table[1], 2)
    arrays["w+"] = np.lib.format.open_memmap("new.npy", "w+", np.int64, (2,))
    arrays["w+"][:] = 7
    arrays["written"] = np.load("table.npy", mmap_mode="c")
    arrays["written"][0, 0] = -1
    note("built", arrays=describe(arrays))
    return arrays


class Describes(Ids):
    def __init__(self, arrays):
        self.n, self.arrays = 2, arrays

    def __getitem__(self, i):
        note("read", arrays=describe(self.arrays), pid=os.getpid())
        return i


@pytest.mark.parametrize(
    ("ranks", "start"),
    [
        pytest.param(1, "spawn", marks=pytest.mark.slow),
        (1, "forkserver"),
        pytest.param(2, None, marks=pytest.mark.slow),
    ],
)
def test_new_processes_map_the_file_unless_it_lacks_their_data(ranks, start):
    arrays = share(mappings)
    wanted = notes("built")[0]["arrays"]
    wanted["written"][1] = None
    assert describe(arrays) == wanted and wanted["slice"][:2] == ["memmap", "table.npy"]
    arrays["later"], arrays["row"] = share(np.load, "table.npy", mmap_mode="c"), arrays["r"][2]
    arrays["later"][0, 0] = -1
    wanted.update(later=wanted["written"], row=["memmap", "table.npy", [8, 9, 10, 11]])
    os.remove("new.npy")
    loader = DataLoader(Describes(arrays), num_workers=int(ranks == 1), multiprocessing_context=start)
    trainer(ranks, "ddp_spawn" if ranks > 1 else "auto").fit(Recorder(), loader)
    read = [record["arrays"] for record in notes("read") if record["pid"] != os.getpid()]
    assert len(read) >= 2 and read == [wanted] * len(read)


def test_a_mapping_keeps_its_mode():
    arrays = share(mappings)
    with pytest.raises(ValueError, match="read-only"):
        arrays["r"][0] = 1
    arrays["c"][1, 0], arrays["r+"][2, 0] = -5, -6
    arrays["r+"].flush()
    assert np.load("table.npy")[:, 0].tolist() == [0, 4, -6] and arrays["r+"].mode == "r+"


def test_a_file_that_the_factory_removed_is_copied():
    def temporary():
        table = mappings()["r"]
        os.remove("table.npy")
        return table

    assert share(temporary)[2, 3] == 11
