"""Our kernels on torch's collectives."""

import threading

import pytest
import torch
import torch.distributed as dist

from lightning_data.ranks.collectives import watched_operators, watching_collectives
from tests.kit import start_ranks, wait_for


def on_a_rank(function):
    def rank():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        function()

    assert wait_for(start_ranks(rank, 1)) == [0]


def is_watched():
    return torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")


def test_every_operator_of_torch_that_takes_a_group_is_watched():
    names = [name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    schemas = {name: torch._C._get_schema(f"c10d::{name.partition('.')[0]}", name.partition(".")[2]) for name in names}
    assert {name for name, schema in schemas.items() if "ProcessGroup" in str(schema)} == set(watched_operators())


def test_kernels_are_removed_unless_another_thread_may_be_in_one():
    def check():
        heard = []
        with watching_collectives(heard.append):
            dist.all_reduce(torch.ones(1))
        assert len(heard) == 1 and not is_watched()
        with watching_collectives(heard.append):
            (thread := threading.Thread(target=dist.all_reduce, args=(torch.ones(1),))).start()
            thread.join()
        dist.all_reduce(torch.ones(1))
        assert len(heard) == 1 and is_watched()

    on_a_rank(check)


@pytest.mark.slow
def test_dynamo_compiles_neither_a_kernel_nor_its_listener():
    def check():
        compiled = []

        @torch.compiler.disable(recursive=False)
        def talk(values):
            torch.ops.c10d.barrier(values, dist.group.WORLD.boxed(), [], timeout=-1).wait()

        def step(values):
            talk(values + 1)

        def listen(_):
            torch.ones(1).cos()
            compiled.append(torch.compiler.is_compiling())

        with watching_collectives(listen):
            torch.compile(step, backend="eager")(torch.ones(1))
        assert compiled == [False]

    on_a_rank(check)
