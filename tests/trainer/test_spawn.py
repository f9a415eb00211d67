"""What users pass survives the spawn, twice if there are workers."""

import threading
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from tests.kit import Ids, Recorder, assert_once, notes, python, seen, trainer

SCRIPT = """
import multiprocessing, os, torch
from torch.utils.data import DataLoader
from lightning_data import share
from tests.kit import Ids, Reusable, Validating, note, trainer

class TopLevel(Ids):
    level = 0

    def __getitem__(self, i):
        with self.loads.get_lock():
            self.loads.value += 1
        note("worker", variable=os.environ.get("EPOCH"), level=self.level, server=os.getppid() != self.rank_pid)
        return i

if __name__ == "__main__":
    class Guarded(Validating):
        def on_train_epoch_start(self):
            assert isinstance(self.data, TopLevel) and self.data is self.trainer.train_dataloader.dataset
            os.environ["EPOCH"] = str(self.current_epoch)
            self.data.level, self.data.rank_pid = self.current_epoch, os.getpid()

    offset = share(lambda: {
        "numbers": [str(i) for i in range(2000)],
        "tensor": torch.full((9000,), 60),
        "changed": torch.zeros(9000, dtype=int),
    })
    offset["changed"] += 30
    model = Guarded()
    model.data = TopLevel(8)
    model.data.loads = multiprocessing.get_context("spawn").Value("i")
    collate = lambda ids: torch.tensor(ids) + int(offset["numbers"][10]) + offset["tensor"][0] + offset["changed"][0]
    run = trainer(2, "ddp_spawn", max_epochs=2)
    reusable = Reusable(Ids(5), batch_size=2, num_workers=1)
    run.fit(model, DataLoader(model.data, 2, collate_fn=collate, num_workers=1), reusable)
    assert model.data.loads.value == 16 and model.weight != 1
    assert [row["samples"] for row in run.data_report()] == [16, 10]
"""


def test_closures_local_classes_shared_values_and_live_iterators():
    Path("script.py").write_text(SCRIPT)
    python("script.py")
    assert_once(seen(stage="train", epoch=1), range(100, 108))
    assert_once(seen(stage="val", epoch=1), range(5))
    assert {tuple(record.values()) for record in notes("worker")} == {("0", 0, True), ("1", 1, True)}


def test_what_cannot_be_pickled_is_named_with_the_cure():
    dataset = Ids(4)
    dataset.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"`train_dataloaders`.*_thread.lock.*pass a callable"):
        trainer(2, "ddp_spawn").fit(Recorder(), DataLoader(dataset))
