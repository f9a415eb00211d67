"""Many short epochs with reloads, validation and random worker kills."""

import os
import random
from contextlib import suppress
from statistics import median

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from tests.kit import Ids, Validating, assert_once, note, notes, seen, trainer

EPOCHS = 200


class Heavy(Ids):
    def __getitem__(self, i):
        return i, torch.zeros(20_000)


class Killer(Validating):
    def setup(self, stage):
        self.chance = random.Random(self.global_rank)

    def ids(self, batch):
        return batch[0]

    def train_dataloader(self):
        return DataLoader(Heavy(48), 4, shuffle=True, num_workers=2, persistent_workers=self.current_epoch % 2 == 0)

    def val_dataloader(self):
        return DataLoader(Heavy(9), 2, num_workers=1)

    def on_train_batch_end(self, *_):
        if self.chance.random() < 0.08 and (workers := psutil.Process().children()):
            with suppress(psutil.NoSuchProcess):  # it may have ended with its epoch just now
                self.chance.choice(workers).kill()

    def on_train_epoch_end(self):
        process = psutil.Process()
        note(
            "use",
            rank=self.global_rank,
            processes=len(process.children()),
            threads=process.num_threads(),
            files=process.num_fds(),
            megabytes=process.memory_info().rss / 2**20,
            segments=len(os.listdir("/dev/shm")),
        )


@pytest.mark.timeout(900)
def test_resources_stay_flat_and_every_epoch_is_whole():
    run = trainer(max_epochs=EPOCHS, reload_dataloaders_every_n_epochs=3)
    run.fit(Killer())
    print(f"\n{run.data_report()}")
    assert run.data_report()[0]["workers_replaced"] > 20
    for epoch in range(EPOCHS):
        assert_once(seen(stage="train", epoch=epoch), range(48))
        assert_once(seen(stage="val", epoch=epoch), range(9))
    for rank in (0, 1):
        use = notes("use", rank=rank)
        for name, slack in {"processes": 1, "threads": 2, "files": 8, "megabytes": 20, "segments": 8}.items():
            early, late = (median(record[name] for record in part) for part in (use[18:54], use[-38:-2]))
            print(f"rank {rank} {name}: {early:.0f} early, {late:.0f} late")
            assert late <= early + slack
