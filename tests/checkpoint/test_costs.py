"""Large models and datasets are looked at sparingly, and still resume exactly."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from lightning_data.checkpoint import buffers
from tests.kit import Ids, Recorder, assert_once, note, notes, raises, save_every, seen, trainer, warned


class ManyBuffers(Recorder):
    def __init__(self, every=1):
        super().__init__()
        self.every, self.norm = every, torch.nn.BatchNorm1d(1)
        for number in range(300):
            self.register_buffer(f"constant{number}", torch.ones(2))
        self.register_buffer("total", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.norm(batch.float()[:, None])
        self.total.data += batch.sum() * (batch_idx % self.every == self.every - 1)
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trainer.save_checkpoint(f"{self.current_epoch}-{batch_idx}.ckpt")


def test_of_many_buffers_only_those_that_change_are_copied_and_they_count_each_batch_once(monkeypatch):
    sizes, keep = [], buffers.KeptBuffers.__init__
    monkeypatch.setattr(
        buffers.KeptBuffers, "__init__", lambda self, places: sizes.append(len(places)) or keep(self, places)
    )
    settings = {"max_epochs": 2, "accumulate_grad_batches": 2}
    trainer(1, **settings).fit(whole := ManyBuffers(), DataLoader(Ids(12), 2))
    assert sizes == [304, 4, 4] * 2 and not warned("buffers")
    for path in ("1-4.ckpt", "1-0.ckpt", "0-2.ckpt", "0-0.ckpt"):
        trainer(1, **settings).fit(resumed := ManyBuffers(), DataLoader(Ids(12), 2), ckpt_path=path)
        torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_buffer_that_changes_in_later_steps_only_is_told_of_once_and_then_kept():
    trainer(1, accumulate_grad_batches=2).fit(whole := ManyBuffers(every=3), DataLoader(Ids(24), 2))
    assert len(warned("The buffers ['total'] change in some steps only")) == 1
    trainer(1, accumulate_grad_batches=2).fit(resumed := ManyBuffers(3), DataLoader(Ids(24), 2), ckpt_path="0-8.ckpt")
    assert resumed.total == whole.total


def test_a_large_subset_with_other_indices_is_still_refused():
    def loader(seed):
        return DataLoader(Subset(Ids(10**6), np.random.default_rng(seed).permutation(10**5).tolist()), 2)

    trainer(1, max_steps=2, callbacks=[save_every(1)]).fit(Recorder(), loader(0))
    trainer(1, max_steps=2).fit(Recorder(), loader(0), ckpt_path="ckpt/1.ckpt")
    with raises(RuntimeError, "subset indices"):
        trainer(1, max_steps=2).fit(Recorder(), loader(1), ckpt_path="ckpt/1.ckpt")


@pytest.mark.parametrize("parts", [40, 5000])
def test_one_odd_part_among_many_gets_its_epoch_and_seeds(parts):
    class Odd(Ids):
        def __init__(self):
            super().__init__(2)
            self.transforms = [np.random.default_rng(0)]

        def set_epoch(self, epoch):
            note("told", epoch=epoch)

        def __getitem__(self, i):
            return self.transforms[0].random()

    members = [Subset(Ids(9), []) for _ in range(parts)]
    members[17] = Subset(Odd(), [0, 1])
    trainer(1, max_epochs=2).fit(Recorder(), DataLoader(ConcatDataset(members), num_workers=2))
    assert notes("told") == [{"epoch": 0}, {"epoch": 1}] and len(set(seen())) == 4


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("kind", [np.arange, torch.arange])
def test_a_large_sampler_is_compared_without_a_copy_and_left_as_it_was(kind, in_place):
    class Large:
        def __init__(self):
            self.indices = kind(2**22)

        def __iter__(self):
            if in_place:
                self.indices[:8] += 8
            return map(int, self.indices[:8])

    class Weighs(Recorder):
        def setup(self, stage):
            tracemalloc.start()

        def on_train_start(self):
            note("peak", bytes=tracemalloc.get_traced_memory()[1])

    trainer().fit(Weighs(), DataLoader(Ids(2**22), 2, sampler=Large()))
    assert_once(seen(), range(8 * in_place, 8 * in_place + 8))
    assert in_place or all(record["bytes"] < 2**24 for record in notes("peak"))
