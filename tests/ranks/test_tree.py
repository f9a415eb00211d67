"""The tree over which ranks agree, on ranks that are laid out as several nodes."""

import multiprocessing
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_data import DataConnector
from lightning_data.ranks import topology
from lightning_data.ranks.connect import connect_group
from lightning_data.ranks.distributed import DistributedRanks
from lightning_data.ranks.gloo_link import GlooLink
from tests.kit import Ids, Recorder, note, notes, python, start_ranks, trainer, wait_for


def on_nodes(function, nodes):
    """`nodes` has each rank's node."""

    def rank():
        rank, address = int(os.environ["LOCAL_RANK"]), f"tcp://127.0.0.1:{os.environ['TESTS_MASTER_PORT']}"
        os.environ["NODE_RANK"] = str(nodes[rank])
        dist.init_process_group("gloo", address, rank=rank, world_size=len(nodes))
        function(rank)

    return wait_for(start_ranks(rank, len(nodes)))


@pytest.fixture
def two_branches(monkeypatch):
    monkeypatch.setattr(topology, "_BRANCHES", 2)


@pytest.fixture
def built(monkeypatch):
    link = topology._link
    monkeypatch.setattr(topology, "_link", lambda tree, *rest: (note("built", rank=tree.rank), link(tree, *rest)))
    return lambda: len(notes("built", rank=0))


def test_collectives_cross_a_deep_tree_whose_nodes_hold_any_ranks(two_branches):
    def run(rank):
        ranks = connect_group(None)
        assert ranks.all_reduce_max([rank, -rank]) == [5, 0]
        for size in (0, 200, 300, 10**6):
            assert ranks.gather(b"x" * size * (rank % 3)) == [b"x" * size * (each % 3) for each in range(6)]
        assert [ranks.broadcast(rank, source) for source in range(6)] == list(range(6))
        first, second, *_ = ranks.gather([])
        assert first is not second
        assert ranks.gather_on_first(rank) == [each if rank in (0, each) else None for each in range(6)]
        note("links", gloo=sum(isinstance(link, GlooLink) for link in ranks._tree._links()))
        ranks.wait()

    assert on_nodes(run, [3, 0, 1, 2, 0, 3]) == [0] * 6
    assert sorted(each["gloo"] for each in notes("links")) == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("fault", ["dies", "is elsewhere"])
def test_a_rank_far_down_the_tree_ends_the_collective_of_all(two_branches, fault):
    def run(rank):
        ranks = connect_group(None)
        dist.barrier()
        if rank == 3 and fault == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistNetworkError, match="has ended, or is at another point"):
            ranks.gather(0) if rank == 3 else ranks.all_reduce_max([0])
        through.wait(20)

    through = multiprocessing.get_context("fork").Barrier(4 if fault == "dies" else 5)
    assert on_nodes(run, [0, 1, 2, 3, 3]) == [0, 0, 0, -signal.SIGKILL if fault == "dies" else 0, 0]


def test_a_rank_that_is_killed_while_it_builds_its_loader_ends_the_others():
    class Killed(Recorder):
        def train_dataloader(self):
            if self.global_rank == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            return DataLoader(Ids(6))

    assert wait_for(start_ranks(lambda: trainer(3, "ddp").fit(Killed()), 3), 20) == [1, 1, -signal.SIGKILL]


@pytest.mark.parametrize("late", [0, 2])
def test_waiting_for_a_ranks_set_up_outlasts_the_time_out(late):
    def run(rank):
        ranks = DistributedRanks("name", timedelta(seconds=30))
        ranks._tree.timeout = 0.2
        time.sleep(rank == late)
        ranks.wait()
        dist.barrier()

    assert on_nodes(run, [0, 1, 1, 0]) == [0] * 4


def test_a_trainers_calls_share_one_tree_until_one_fails(built):
    class FailsLate(Recorder):
        def teardown(self, stage):
            if self.global_rank == 1:
                raise ValueError

    def rank():
        own = trainer(2, "ddp")
        own.fit(Recorder(), DataLoader(Ids(4)))
        own.test(Recorder(), DataLoader(Ids(4)))
        assert built() == 1
        try:
            own.test(FailsLate(), DataLoader(Ids(4)))
        except ValueError:
            assert own.global_rank == 1
        own.test(Recorder("again"), DataLoader(Ids(4)))

    assert wait_for(start_ranks(rank)) == [0, 0]
    assert built() == 2 and len(notes("again")) == 4


def test_a_loop_that_makes_a_connector_for_each_epoch_builds_no_tree_for_each(built):
    def run(rank):
        for _ in range(6):
            loader = DataConnector().prepare_dataloader(DataLoader(range(4)))
            assert len(list(loader)) == 2
        dist.barrier()

    assert on_nodes(run, [0, 1]) == [0, 0]
    assert built() == 2  # the last epoch's loader is alive while the next is prepared


def test_a_kept_tree_leaves_the_port_to_a_new_world():
    def run(rank):
        for _ in range(2):
            (ranks := connect_group(None)).wait()
            ranks.close()
            dist.barrier()
            del ranks
            dist.destroy_process_group()
            destroyed.wait(20)
            address = f"tcp://127.0.0.1:{os.environ['TESTS_MASTER_PORT']}"
            dist.init_process_group("gloo", address, rank=rank, world_size=2)

    destroyed = multiprocessing.get_context("fork").Barrier(2)
    assert on_nodes(run, [0, 1]) == [0, 0]


@pytest.mark.slow
def test_the_benchmark_counts_what_the_manual_computes_with():
    script = (
        "from benchmarks.ranks import *; layout = Layout(6, 2); counts = count(layout);"
        "assert counts['step']['hops'] == 2 * layout.depth == 6 and not counts['step']['store operations'], counts;"
        "assert counts['set-up']['new sockets'] <= 12 and not counts['next set-up']['new sockets'], counts;"
        "assert counts['checkpoint']['file bytes'] < 8000 * layout.ranks, counts"
    )
    python("-c", script, cwd=Path(__file__).parents[2])
