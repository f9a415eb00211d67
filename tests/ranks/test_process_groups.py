"""The ranks of a plain torch loop, which are those of a process group."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from lightning_data.ranks.base import Ranks
from lightning_data.ranks.connect import connect_group
from tests.kit import free_port, start_ranks, wait_for


def on_ranks(function, size):
    def rank():
        address = f"tcp://127.0.0.1:{os.environ['TESTS_MASTER_PORT']}"
        dist.init_process_group("gloo", address, rank=int(os.environ["LOCAL_RANK"]), world_size=size)
        function(dist.get_rank())
        dist.barrier()

    assert wait_for(start_ranks(rank, size)) == [0] * size


def test_without_a_world_a_rank_is_alone():
    assert type(connect_group(None)) is Ranks


def test_disjoint_groups_connect_at_once_and_leave_later_groups_undisturbed():
    def run(rank):
        groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        members, held = [rank % 2, rank % 2 + 2], []
        for _ in range(1 + 2 * (rank % 2)):
            held.append(ranks := connect_group(groups[rank % 2]))
            assert (ranks.rank, ranks.size) == (rank // 2, 2)
            with torch.inference_mode():
                assert ranks.gather("x" * 1000 * rank) == ["x" * 1000 * each for each in members]
                assert ranks.broadcast(rank, source=1) == members[1]
                assert ranks.all_reduce_max([rank, -rank]) == [members[1], -members[0]]
            ranks.wait()
        with pytest.raises(ValueError, match=f"Rank {rank} is not a member"):
            connect_group(groups[1 - rank % 2])
        for local in (False, True):
            dist.all_reduce(total := torch.ones(1), group=dist.new_group([0, 1, 2, 3], use_local_synchronization=local))
            assert total == 4
        assert connect_group(None).gather(rank) == [0, 1, 2, 3]
        assert type(connect_group(dist.new_subgroups(1)[0])) is Ranks

    on_ranks(run, 4)


def test_closing_does_nothing_in_a_forked_child_and_may_be_repeated():
    def run(rank):
        ranks = connect_group(None)
        if (child := os.fork()) == 0:
            ranks.close()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert ranks.all_reduce_max([rank]) == [1] and ranks.gather(rank) == [0, 1]
        ranks.close()
        ranks.close()
        with pytest.raises(RuntimeError, match="closed"):
            ranks.gather(rank)

    on_ranks(run, 2)


SCRIPT = """
import sys, weakref
import torch.distributed as dist
from lightning_data.ranks.connect import connect_group

dist.init_process_group("gloo", sys.argv[1], rank=int(sys.argv[2]), world_size=2)
closed_late, finalized, left_open = (connect_group(None) for _ in range(3))
weakref.finalize(finalized, finalized.close)
dist.destroy_process_group()
closed_late.close()
assert left_open.gather(left_open.rank) == [0, 1]
"""


def test_a_script_ends_quietly_after_it_has_destroyed_its_world():
    command = [sys.executable, "-c", SCRIPT, f"tcp://127.0.0.1:{free_port()}"]
    ranks = [subprocess.Popen([*command, rank], stderr=subprocess.PIPE, text=True) for rank in "01"]
    try:
        errors = [each.communicate(timeout=100)[1] for each in ranks]
    finally:
        for each in ranks:
            each.kill()
    assert [each.returncode for each in ranks] == [0, 0], errors
    assert [line for text in errors for line in text.splitlines() if "hostname of the client" not in line] == []
