"""Our gloo group ends with the run."""

import os

import psutil
import torch.distributed as dist

from lightning_data.ranks.distributed import DistributedRanks
from tests.kit import note, notes, start_ranks, wait_for


def test_closing_right_after_a_collective_ends_the_groups_threads():
    def rank():
        address = f"tcp://127.0.0.1:{os.environ['TESTS_MASTER_PORT']}"
        dist.init_process_group("gloo", address, rank=int(os.environ["LOCAL_RANK"]), world_size=2)
        before = psutil.Process().num_threads()
        for run in range(60):
            ranks = DistributedRanks(f"run{run}")
            assert ranks.gather(ranks.rank) == [0, 1]
            ranks.close()
        note("threads", more=psutil.Process().num_threads() - before)

    assert wait_for(start_ranks(rank)) == [0, 0]
    assert max(each["more"] for each in notes("threads")) < 10  # a group has three, which take a moment to go
