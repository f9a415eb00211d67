"""The per-step agreement, over sockets on one machine and through gloo across machines."""

import os
import socket
import time
from datetime import timedelta

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_data.ranks.gloo_link import GlooLink
from tests.kit import Recorder, note, notes, raises, seen, trainer, unsupervised


class Agrees(Recorder):
    def on_train_start(self):
        ranks, rank = self.trainer.data_connector._run.ranks, self.global_rank
        results = [ranks.all_reduce_max([2**40 + rank, -(2**40) - rank, rank == 1]), ranks.all_reduce_max([])]
        note("agreed", results=results, gloo=isinstance(ranks._tree.parent, GlooLink))


class Uneven(IterableDataset):
    def __init__(self, at_third=None):
        self.at_third = at_third

    def __iter__(self):
        rank = int(os.environ["LOCAL_RANK"])
        for i in range(4 + rank):
            if i == 3 and self.at_third:
                self.at_third(rank)
            yield 10 * rank + i


@pytest.mark.parametrize("remote", [False, True], ids=["one machine", "a rank on another"])
def test_ranks_agree_and_end_a_stream_together(remote, monkeypatch):
    connect = socket.socket.connect_ex
    if remote:
        monkeypatch.setattr(
            socket.socket, "connect_ex", lambda own, to: connect(own, to + b"x" * (os.environ["LOCAL_RANK"] == "2"))
        )
    trainer(3).fit(Agrees(), DataLoader(Uneven()))
    assert notes("agreed") == notes("agreed", results=[[2**40 + 2, -(2**40), 1], []])
    assert sorted(each["gloo"] for each in notes("agreed")) == [False, False, remote]
    assert sorted(seen()) == [10 * rank + i for rank in range(3) for i in range(4)]


@pytest.mark.parametrize("failing", [0, 2])
def test_a_streams_failure_reaches_the_ranks_that_wait_to_agree(failing):
    def fail(rank):
        if rank == failing:
            raise FileNotFoundError("shard-0007 is missing")

    unsupervised(3, DataLoader(Uneven(fail)))
    kinds = {error["rank"]: error["kind"] for error in notes("errors") if "shard-0007" in error["text"]}
    assert kinds == {rank: "FileNotFoundError" if rank == failing else "RankFailedError" for rank in range(3)}


def test_the_strategys_time_out_ends_the_wait_for_a_stuck_rank():
    strategy = pl.strategies.DDPStrategy(start_method="fork", timeout=timedelta(seconds=3))
    with raises(torch.distributed.DistNetworkError, "one did not come in time"):
        trainer(2, strategy).fit(Recorder(), DataLoader(Uneven(lambda rank: time.sleep(5 * rank))))
