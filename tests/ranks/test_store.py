"""What ranks pass through the store: states of any size, posts, and the end of a run."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_data.ranks import alarm
from lightning_data.ranks.connect import connect_group
from tests.kit import Ids, Recorder, save_every, start_ranks, trainer, wait_for
from tests.ranks.test_process_groups import on_ranks


def test_a_value_and_a_name_of_any_size_travel():
    def run(rank):
        ranks, value = connect_group(None), bytes(range(256)) * 70_000
        dist.barrier()
        keys = ranks._store.num_keys()
        dist.barrier()
        assert ranks.collect("state", value[rank:], 20) == [None if rank else value, value[1:]]
        dist.barrier()
        assert ranks._store.num_keys() <= keys + 1  # the count of pieces can outlive them
        dist.barrier()
        assert ranks.tally("bad", str(rank) * 10**5) in (1, 2)

    on_ranks(run, 2)


@pytest.mark.slow
def test_rank_0_waits_for_as_long_as_states_arrive():
    def run(rank):
        ranks = connect_group(None)
        time.sleep(2 * (4 - rank) if rank else 0)
        if rank < 4:
            values = ranks.collect("state", rank, 5)
            assert rank or values == [0, 1, 2, 3, None]

    on_ranks(run, 5)


def test_a_rank_reads_each_distinct_post_once_and_is_told_who_is_absent():
    def run(rank):
        exchange = connect_group(None).exchange
        assert sorted(exchange.gather("parity", [rank % 2])) == [[0], [1]]
        if rank == 1:
            exchange._timeout = 0
            with pytest.raises(RuntimeError, match=r"Ranks \[0, 2\] did not answer"):
                exchange.gather("alone", None)

    on_ranks(run, 3)


@pytest.mark.parametrize("hook", ["setup", "on_test_start"])
def test_a_failure_ends_a_rank_that_waits_in_the_store(hook, monkeypatch, capfd):
    def fail_or_wait(model, stage=None):
        if model.global_rank == 1:
            time.sleep(0.3)
            raise ValueError("no such file")
        dist.distributed_c10d._get_default_store().wait(["never"])

    monkeypatch.setattr(alarm, "_GRACE", 0.1)
    monkeypatch.setattr(alarm, "_STUCK", 0.5)
    monkeypatch.setattr(Recorder, hook, fail_or_wait)
    assert wait_for(start_ranks(lambda: trainer(2, "ddp").test(Recorder(), DataLoader(Ids(4)))), 20) == [1, 1]
    assert "RankFailedError: Rank 1 failed" in capfd.readouterr().err


def test_a_rank_that_outlasts_the_stores_process_prints_nothing(capfd):
    class Lingers(Recorder):
        def teardown(self, stage):
            if self.global_rank == 1:
                assert os.read(gone, 1) == b""
                time.sleep(0.5)

    def rank():
        if os.environ["LOCAL_RANK"] == "1":
            os.close(held)
        trainer(2, "ddp").test(Lingers(), DataLoader(Ids(4)))

    gone, held = os.pipe()
    ranks = start_ranks(rank)
    os.close(held), os.close(gone)
    assert wait_for(ranks) == [0, 0]
    assert "TCPStore" not in capfd.readouterr().err


def test_a_checkpoint_holds_equal_random_states_once():
    class Draws(Recorder):
        def training_step(self, batch, batch_idx):
            torch.rand(700 * self.global_rank)
            return super().training_step(batch, batch_idx)

    trainer(2, callbacks=[save_every(1)]).fit(Draws(), DataLoader(Ids(2)))
    records = torch.load("ckpt/1.ckpt", weights_only=True)["loops"]["lightning_data"]["ranks"]
    first, second = (record["random"] for record in records)
    assert first["numpy"] is second["numpy"] and first["torch"] != second["torch"]
