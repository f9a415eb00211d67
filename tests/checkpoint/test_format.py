"""What we store, who can open it, and saving where not all ranks take part."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from torch.utils.data import ConcatDataset, DataLoader, SubsetRandomSampler

from lightning_data import LengthBatchSampler, MixSampler, mix, shard
from lightning_data.trainer import saving
from tests.conformance import Joins
from tests.kit import (
    Augmented,
    Ids,
    Recorder,
    Shuffled,
    Stream,
    assert_once,
    batches,
    note,
    notes,
    raises,
    save_every,
    seen,
    trainer,
    warned,
)
from tests.sources import Counts
from tests.versions import at_least, weights_only

FIXTURES = Path(__file__).parent.parent / "fixtures"


def fixture_loaders():
    """Those of the run that saved `fixtures/version-1.ckpt`, on 2 ranks after 5 steps."""
    return [
        DataLoader(Augmented(12), 2, shuffle=True),
        DataLoader(Ids(8), 2, sampler=SubsetRandomSampler(range(8), torch.Generator())),
        DataLoader(shard(Shuffled(12)), 2),
        Counts(),
    ]


def test_version_1_resumes_as_it_did_when_it_was_saved():
    trainer(max_epochs=3).fit(Joins(), fixture_loaders(), **weights_only(FIXTURES / "version-1.ckpt"))
    wanted = json.loads((FIXTURES / "version-1.json").read_text())
    assert [seen(rank=rank) for rank in (0, 1)] == [pytest.approx(ids, abs=1e-4) for ids in wanted]


class Jittered(Ids):
    def __init__(self, n):
        super().__init__(n)
        self.rng = np.random.default_rng()

    def __getitem__(self, i):
        return i + self.rng.random()


class Resumable(Stream):
    done = 0

    def __iter__(self):
        while self.done < len(self.ids):
            self.done += 1
            yield self.done
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Accumulates(Joins):
    def __init__(self):
        super().__init__()
        self.ids_seen = torchmetrics.CatMetric()

    def training_step(self, batch, batch_idx):
        self.ids_seen.update(batch[0])
        self.log("sum", batch[0].sum().float(), on_step=False, on_epoch=True, reduce_fx="sum", batch_size=1)
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        totals = [float(self.ids_seen.compute().sum()), float(self.trainer.callback_metrics["sum"])]
        note("run", rank=self.global_rank, ids=totals)
        self.ids_seen.reset()


def version_2_loaders():
    """Those of the run of `Accumulates` that saved `fixtures/version-2.ckpt`, on 2 ranks after 5 steps."""
    shuffled = DataLoader(Jittered(12), 2, shuffle=True, generator=torch.Generator())
    return [*fixture_loaders(), shuffled, DataLoader(shard(Resumable(12)), 2, num_workers=1)]


def test_version_2_resumes_as_it_did_when_it_was_saved():
    run = trainer(max_epochs=3)
    run.fit(Accumulates(), version_2_loaders(), **weights_only(FIXTURES / "version-2.ckpt"))
    wanted = json.loads((FIXTURES / "version-2.json").read_text())
    assert [seen(rank=rank) for rank in (0, 1)] == [pytest.approx(ids, abs=1e-4) for ids in wanted]


def version_3_loaders(weights=(1, 3)):
    """Those of the run that saved `fixtures/version-3.ckpt`, on 2 ranks after 5 steps, in epochs of 3 steps.

    It had itself resumed after 4 steps from a run with the weights (3, 1).
    """
    sources = ConcatDataset([range(10), range(100, 114)])
    grouped = LengthBatchSampler([1 + i % 3 for i in range(24)], max_tokens=6, sampler=MixSampler(sources, [1, 2]))
    return [
        DataLoader(Jittered(12), 2, shuffle=True),
        DataLoader(sources, 2, sampler=MixSampler(sources, weights)),
        DataLoader(sources, batch_sampler=grouped),
        DataLoader(shard(mix([Stream(200, 240), Stream(300, 340)], weights)), 2),
        DataLoader(mix([shard(Resumable(40)), shard(Stream(400, 440))], weights), 2, num_workers=1),
    ]


def test_version_3_resumes_as_it_did_when_it_was_saved():
    run = trainer(max_epochs=3, limit_train_batches=3)
    run.fit(Joins(), version_3_loaders(), **weights_only(FIXTURES / "version-3.ckpt"))
    wanted = json.loads((FIXTURES / "version-3.json").read_text())
    assert [seen(rank=rank) for rank in (0, 1)] == [pytest.approx(ids, abs=1e-4) for ids in wanted]


ONE_MORE = not at_least(pl, "2.5")  # stock Lightning 2.4 does not count the step in which it saved


def loader():
    return DataLoader(Ids(16), 2, shuffle=True)


def test_the_state_is_small_plain_data_under_one_key_and_stock_opens_it():
    trainer(callbacks=[save_every(2)]).fit(Recorder("ours"), loader())
    trainer(callbacks=[save_every(2, "stock")], kind=pl.Trainer).fit(Recorder("stock"), loader())
    ours, stock = (torch.load(f"{folder}/2.ckpt", weights_only=True) for folder in ("ckpt", "stock"))
    state = ours["loops"].pop("lightning_data")
    assert ours.keys() == stock.keys() and ours["loops"] == stock["loops"]
    assert state["version"] == 3 and len(json.dumps(state)) < 30_000
    trainer(kind=pl.Trainer).fit(Recorder(), loader(), ckpt_path="ckpt/2.ckpt")
    assert len(batches(rank=0)) == 2 + ONE_MORE


@pytest.mark.parametrize(("path", "steps", "warnings"), [("ckpt/3.ckpt", 13 + ONE_MORE, 1), ("end.ckpt", 8, 0)])
def test_we_open_stocks_checkpoints(path, steps, warnings):
    stock = trainer(1, callbacks=[save_every(3)], kind=pl.Trainer)
    stock.fit(Recorder("stock"), loader())
    stock.save_checkpoint("end.ckpt")
    trainer(1, max_epochs=2).fit(Recorder(), loader(), ckpt_path=path)
    assert len(batches()) == steps and len(warned("position in the data is unknown")) == warnings
    assert_once(seen(epoch=1), range(16))


def test_a_loaders_own_state_passes_between_stock_and_us():
    trainer(1, callbacks=[save_every(2)], kind=pl.Trainer).fit(Recorder("stock"), Counts(6))
    trainer(1).fit(Recorder(), Counts(6), ckpt_path="ckpt/2.ckpt")
    assert [int(i) for i in seen()] == [4, 5, 6]  # stock saves it one batch ahead


@pytest.mark.parametrize(
    ("damage", "told"),
    [
        (lambda state: {**state, "version": 4}, "version 4.*Upgrade"),
        (lambda state: {**state, "batch": 1}, "damaged"),
        (lambda state: {**state, "ranks": []}, "damaged"),
        (lambda state: {"version": 1}, "damaged"),
        (lambda state: "junk", "damaged"),
    ],
)
def test_damaged_or_newer_state_is_refused_and_left_untouched(damage, told):
    trainer(1, callbacks=[save_every(2)]).fit(Recorder(), loader())
    checkpoint = torch.load("ckpt/2.ckpt")
    checkpoint["loops"]["lightning_data"] = damage(checkpoint["loops"]["lightning_data"])
    torch.save(checkpoint, path := Path("bad.ckpt"))
    before = path.read_bytes()
    with pytest.raises(RuntimeError, match=told):
        trainer(1).fit(Recorder(), loader(), ckpt_path=path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("cause", ["an exception", "a signal"])
def test_a_checkpoint_on_an_interruption_keeps_the_position_and_says_what_it_lost(cause):
    class Interrupted(Recorder):
        def on_train_start(self):
            self.trainer.optimizers[0].register_step_post_hook(self.interrupt)

        def interrupt(self, *_):
            if self.global_step == 3:
                if cause == "an exception":
                    raise KeyError
                previous = signal.signal(signal.SIGUSR1, lambda *_: self.trainer.save_checkpoint("on_exception.ckpt"))
                os.kill(os.getpid(), signal.SIGUSR1)
                signal.signal(signal.SIGUSR1, previous)
                raise KeyError

    callbacks = [pl.callbacks.OnExceptionCheckpoint(".")] * (cause == "an exception")
    with pytest.raises(KeyError):
        trainer(1, callbacks=callbacks).fit(Interrupted("first"), loader())
    trainer(1).fit(Recorder(), loader(), ckpt_path="on_exception.ckpt")
    assert_once(seen("first")[:6] + seen(), range(16))
    how = "on an exception" if cause == "an exception" else "on a signal, or during a weight update"
    assert len(warned(f"saved {how}. It keeps the position in the data, but could not keep")) == 1


def test_one_rank_alone_can_save(monkeypatch):
    monkeypatch.setattr(saving, "_PATIENCE", 0.2)

    class SavesAlone(Recorder):
        def on_train_batch_end(self, *_):
            if self.global_step == 2:  # the barrier pairs with the one in Lightning's `save_checkpoint`
                self.trainer.strategy.barrier() if self.global_rank else self.trainer.save_checkpoint("alone.ckpt")

    trainer().fit(SavesAlone("first"), loader())
    trainer().fit(Recorder(), loader(), ckpt_path="alone.ckpt")
    assert [batches(rank=rank) for rank in (0, 1)] == [batches("first", rank=rank)[2:] for rank in (0, 1)]
    assert warned("Call `trainer.save_checkpoint` on every rank") and warned("states of ranks [1]")


def test_the_launching_process_knows_no_progress_and_says_so():
    class Fails(Recorder):
        def on_train_batch_end(self, *_):
            raise KeyError

    with raises(KeyError, "on_train_batch_end"):
        trainer(callbacks=[pl.callbacks.OnExceptionCheckpoint(".")]).fit(Fails("first"), loader())
    trainer(1).fit(Recorder(), loader(), ckpt_path="on_exception.ckpt")
    assert warned("process that launched the ranks") and len(notes("run")) == 8
