"""Databases that were opened before ranks and workers were forked."""

import h5py
import lmdb
import numpy as np
import pytest
from torch.utils.data import DataLoader

from tests import kit
from tests.ecosystem import promises
from tests.ecosystem.promises import BATCH, N


class Hdf5(kit.Ids):
    def __init__(self):
        super().__init__(N)
        with h5py.File("rows.h5", "w") as file:
            file.create_dataset("rows", data=np.arange(N).repeat(512).reshape(N, -1), chunks=(1, 512), compression=1)
        self.file = h5py.File("rows.h5", "r", rdcc_nbytes=0)

    def __getitem__(self, i):
        return {"id": self.file["rows"][i, -1]}


class Lmdb(kit.Ids):
    def __init__(self):
        super().__init__(N)
        with lmdb.open("rows") as file, file.begin(write=True) as rows:
            for i in range(N):
                rows.put(bytes([i]), bytes([i]) * 512)
        self.file = lmdb.open("rows", readonly=True, lock=False)

    def __getitem__(self, i):
        with self.file.begin() as rows:
            return {"id": rows.get(bytes([i]))[-1]}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Hdf5, Lmdb])
def test_each_process_reads_its_own_rows(kind, workers):
    data = kind()
    promises.assert_trains(DataLoader(data, BATCH, shuffle=True, num_workers=workers), padding=1)
    assert data[7] == {"id": 7}
    data.file.close()
