"""An epoch's workers cost the rank one fork, end in the background, and start wherever torch's do."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, get_worker_info

from lightning_data.connector.prepare import prepare_dataloader
from lightning_data.loaders.context import Context
from lightning_data.ranks.polling import poll
from tests.kit import Ids, Recorder, Validating, note, notes, python, seen, trainer, warned


class Noted(Ids):
    offset = 0

    def __getitem__(self, i):
        note("loaded", pid=os.getpid(), worker=get_worker_info().id)
        return i + self.offset


def living():
    pids = {record["pid"] for record in notes("loaded")}
    return [each for each in psutil.process_iter(["status"]) if each.pid in pids and each.info["status"] != "zombie"]


@pytest.mark.parametrize(("fast", "forks"), [(True, 1), (False, 5)])
@pytest.mark.usefixtures("forked_workers")
def test_the_rank_forks_once_and_workers_see_what_the_epochs_start_changed(monkeypatch, fast, forks):
    class Changes(Recorder):
        def on_train_epoch_start(self):
            data.offset = 100 * self.current_epoch

    data, calls, fork = Noted(10), [], os.fork
    monkeypatch.setattr(os, "fork", lambda: calls.append(1) or fork())
    trainer(1, max_epochs=2, options={"fast_paths": fast}).fit(Changes(), DataLoader(data, num_workers=5))
    assert seen() == [*range(10), *range(100, 110)] and len(calls) == 2 * forks
    assert len({record["pid"] for record in notes("loaded")}) == 10 and not living()


def test_validation_does_not_wait_for_the_training_workers_to_end_but_the_next_epoch_does():
    def lingers(worker):
        from multiprocessing.util import Finalize

        assert not Path(f"holds-{worker}").exists()
        Path(f"holds-{worker}").touch()
        Finalize(None, lambda: poll(Path("validated").exists, 4) and os.remove(f"holds-{worker}"), exitpriority=0)

    class Tells(Validating):
        def on_train_batch_start(self, *_):
            Path("validated").unlink(missing_ok=True)

        def on_validation_end(self):
            Path("validated").touch()

    trainer(1, max_epochs=2).fit(Tells(), DataLoader(Ids(6), num_workers=3, worker_init_fn=lingers), DataLoader(Ids(1)))
    assert not list(Path().glob("holds-*"))


@pytest.mark.parametrize("victim", ["worker", "launcher", "all launchers"])
@pytest.mark.usefixtures("forked_workers")
def test_a_death_among_many_workers_loses_nothing(victim):
    class Kills(Recorder):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 5:
                worker = psutil.Process(notes("loaded", worker=1)[0]["pid"])
                launchers = worker.parents()[: worker.parents().index(psutil.Process())]
                {"worker": worker, "launcher": launchers[0], "all launchers": launchers[-1]}[victim].kill()
                assert poll(lambda: worker not in living(), 10)  # or it may finish so short an epoch first

    trainer(1).fit(Kills(), DataLoader(Noted(40), num_workers=4))
    assert seen() == list(range(40)) and len(warned("SIGKILL")) == 1 and poll(lambda: not living(), 10)


def test_workers_end_with_a_killed_rank_whose_later_fork_lives_on():
    class Dies(Recorder):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 5:
                if not os.fork():
                    poll(Path("done").exists, 30)
                    os._exit(0)
                os.kill(os.getpid(), signal.SIGKILL)

    loader = DataLoader(Noted(40), num_workers=4)
    rank = multiprocessing.get_context("fork").Process(target=lambda: trainer(1).fit(Dies(), loader))
    rank.start()
    ended = poll(lambda: not rank.is_alive() and not living(), 20)
    Path("done").touch()
    assert ended and rank.exitcode == -signal.SIGKILL


def test_a_sample_that_kills_or_stalls_one_of_many_workers_is_named():
    class Fatal(Ids):
        def __getitem__(self, i):
            if i == 5:
                os.kill(os.getpid(), signal.SIGSEGV) if self.n == 8 else time.sleep(60)
            return i

    with pytest.raises(RuntimeError, match=r"worker \d was killed by SIGSEGV while loading batch 5 .* 3 times"):
        trainer(1).fit(Recorder(), DataLoader(Fatal(8), num_workers=4))
    with pytest.raises(RuntimeError, match=r"timed out .* batch 5 .* 3 times"):
        trainer(1).fit(Recorder(), DataLoader(Fatal(9), num_workers=4, timeout=1.5))


@pytest.mark.parametrize("workers", [0, 3])
def test_another_default_device(workers):
    loader = DataLoader(TensorDataset(torch.arange(6)), 2, num_workers=workers, pin_memory=not workers)
    with torch.device("meta"):
        batches = list(prepare_dataloader(loader, Context("val"), lambda same: same).outer)
    assert [batch[0].tolist() for batch in batches] == [[0, 1], [2, 3], [4, 5]]


DROPS_ROOT = """
import multiprocessing, os, torch
from tests.kit import *

multiprocessing.set_start_method("fork")  # a fork server's folder is its first user's alone

class Large(Ids):
    def __getitem__(self, i):
        return torch.full((2**18,), i)

class Sums(Recorder):
    def configure_callbacks(self):
        return []

    def training_step(self, batch):
        print(int(batch.max()), end=" ")
        return self.weight.sum()

for attempt in ("imports all that it needs", "as nobody"):
    trainer(1, max_epochs=2).fit(Sums(), DataLoader(Large(3), num_workers=3))
    os.setgid(65534), os.setuid(65534)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to drop")
@pytest.mark.slow
def test_a_process_that_has_dropped_root():
    assert python("-c", DROPS_ROOT).split() == ["0", "1", "2"] * 4


PRELOADS = """
import multiprocessing, sys
from tests.kit import *

class Asks(Ids):
    def __getitem__(self, i):
        return int(sys.modules["heavy"].PID != os.getpid())

if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["heavy"])
    trainer(1).fit(Recorder(), DataLoader(Asks(2), num_workers=1))
"""


@pytest.mark.slow
def test_the_users_preload_list_is_kept():
    Path("heavy.py").write_text("import os\nPID = os.getpid()")
    Path("script.py").write_text(PRELOADS)
    python("script.py")
    assert seen() == [1, 1]
