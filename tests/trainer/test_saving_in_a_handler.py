"""A user's own signal handler may save at any moment. The resume is exact, or says what it lacks."""

import signal

import pytest
from torch.utils.data import DataLoader

from lightning_data.trainer import saving
from tests.kit import Ids, Recorder, batches, trainer, warned


def loader():
    return DataLoader(Ids(16), 2, shuffle=True)


class Signalled(Recorder):
    """Gets a signal in its third step, at the given moment."""

    def __init__(self, moment, manual=False):
        super().__init__("first")
        self.moment, self.automatic_optimization = moment, not manual

    def reach(self, moment):
        if moment != self.moment or self.trainer.fit_loop.batch_idx != 2:
            return
        if self.global_rank:  # this pairs with the barrier in Lightning's `save_checkpoint`
            return self.trainer.strategy.barrier()
        previous = signal.signal(signal.SIGUSR1, lambda *_: self.trainer.save_checkpoint("signal.ckpt"))
        signal.raise_signal(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, previous)

    def on_train_start(self):
        self.trainer.optimizers[0].register_step_post_hook(lambda *_: self.reach("update"))

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.reach("forward")
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("moment", ["forward", "update"])
def test_a_resume_warns_only_if_the_weights_were_being_updated(moment, manual):
    first, resumed = Signalled(moment, manual), Signalled(None, manual)
    resumed.tag = "run"
    trainer(1).fit(first, loader())
    trainer(1).fit(resumed, loader(), ckpt_path="signal.ckpt")
    assert batches() == batches("first")[2:]
    assert bool(warned("saved on a signal")) == (moment == "update")
    assert (resumed.weight.item() == first.weight.item()) == (moment == "forward")


def test_a_handler_on_one_rank_does_not_wait_for_ever_and_the_resume_names_the_other(monkeypatch):
    monkeypatch.setattr(saving, "_PATIENCE", 0.2)
    trainer().fit(Signalled("forward"), loader())
    trainer().fit(Recorder(), loader(), ckpt_path="signal.ckpt")
    assert [batches(rank=rank) for rank in (0, 1)] == [batches("first", rank=rank)[2:] for rank in (0, 1)]
    assert warned("states of ranks [1]")
