"""Ranks and workers do not share the offset of a file that was opened before they were forked."""

import os
import time

import numpy as np
import pytest
from torch.utils.data import DataLoader

from tests.kit import Ids, Recorder, assert_once, seen, trainer

ROWS = 24


class Plain(Ids):
    def __init__(self):
        super().__init__(ROWS)
        np.arange(ROWS).tofile("rows")
        self.file = open("rows", "rb", buffering=0)  # noqa: SIM115

    def __getitem__(self, i):
        self.file.seek(8 * i)
        time.sleep(0.005)  # for another process to seek
        return int.from_bytes(self.file.read(8), "little")


class Deleted(Plain):
    def __init__(self):
        super().__init__()
        os.remove("rows")


class Arrays(Ids):
    def __init__(self):
        super().__init__(ROWS)
        np.savez("rows.npz", *(np.full(2**16, i) for i in range(ROWS)))
        self.file = np.load("rows.npz")

    def __getitem__(self, i):
        return self.file[f"arr_{i}"][-1]


@pytest.mark.parametrize("make", [Plain, Deleted, Arrays])
@pytest.mark.parametrize(("ranks", "workers"), [(2, 0), (2, 2)])
def test_each_process_reads_its_own_rows(make, ranks, workers):
    data = make()
    trainer(ranks, max_epochs=2).fit(Recorder(), DataLoader(data, 2, shuffle=True, num_workers=workers))
    assert_once(seen(), [*range(ROWS)] * 2)


def test_a_file_that_is_written_keeps_one_offset():
    with open("log", "wb", buffering=0) as log:

        class Writes(Ids):
            def __getitem__(self, i):
                log.write(bytes([i]))
                return i

        trainer().fit(Recorder(), DataLoader(Writes(16), 2, num_workers=2))
    assert_once(np.fromfile("log", np.uint8).tolist(), range(16))
