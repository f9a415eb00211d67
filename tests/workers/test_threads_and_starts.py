"""Threads and the fork server share nothing that torch's workers would not."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from tests.kit import Ids, Recorder, note, notes, python, seen, trainer


def test_a_dataset_that_collates_on_threads_gets_memory_of_its_own():
    class Clips(Ids):
        def __getitem__(self, i):
            clip = default_collate([torch.full((2**15,), float(i))] * 2)
            note("clips", own=clip.untyped_storage().resizable())  # a slab's is not
            return clip

    class Corners(Recorder):
        def ids(self, batch):
            return batch[:, 1, -1]

    trainer(1, options={"threads": 4}).fit(Corners(), DataLoader(Clips(16), 4, num_workers=1))
    assert seen() == list(range(16)) and all(record["own"] for record in notes("clips"))


def test_threads_end_with_their_epoch():
    trainer(1, max_epochs=3, options={"threads": 4}).fit(Recorder(), DataLoader(Ids(8), 4))
    for thread in threading.enumerate():
        if thread.name.startswith("lightning_data fetch"):
            thread.join(20)
            assert not thread.is_alive()


def test_a_dead_worker_is_noticed_before_the_loaders_timeout():
    class DiesOnce(Ids):
        def __getitem__(self, i):
            if i == 2 and not os.path.exists("died"):
                time.sleep(0.2)
                Path("died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return i

    trainer(1).fit(Recorder(), DataLoader(DiesOnce(4), num_workers=1, timeout=1000))  # beyond the test's own
    assert seen() == [0, 1, 2, 3]


SCRIPT = """
import augment, torch
from tests.kit import *

class Jitter(Ids):
    def __getitem__(self, i):
        return int(augment.generator.integers(2**40))

if __name__ == "__main__":
    torch.multiprocessing.set_start_method("spawn")
    trainer(1, max_epochs=2).fit(Recorder(), DataLoader(Jitter(2), num_workers=2))
"""


@pytest.mark.slow
def test_a_generator_that_a_library_makes_on_import_differs_in_each_worker():
    Path("site-packages").mkdir()
    Path("site-packages/augment.py").write_text("import numpy\ngenerator = numpy.random.default_rng()")
    Path("script.py").write_text(SCRIPT)
    os.environ["PYTHONPATH"] += os.pathsep + os.path.abspath("site-packages")
    python("script.py")
    assert len(set(seen())) == 4
