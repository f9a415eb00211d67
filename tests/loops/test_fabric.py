import pytest
import torch
from lightning_fabric import Fabric
from torch.utils.data import DataLoader

from lightning_data import setup_dataloaders, shard, share
from tests.kit import Augmented, Ids, Reusable, Shuffled, Stream, assert_once, note, notes, seen


def launch(function, ranks=2):
    Fabric(accelerator="cpu", devices=ranks, strategy="ddp_fork" if ranks > 1 else "auto").launch(function)


def test_loaders_are_split_and_reshuffled_and_data_is_shared():
    def build():
        note("built")
        return torch.arange(16)

    def loop(fabric):
        data = share(build)
        loaders = setup_dataloaders(
            fabric, DataLoader(data, 2, shuffle=True), Reusable(Ids(16), batch_size=2, shuffle=True)
        )
        for epoch in range(2):
            for number, loader in enumerate(loaders):
                assert len(loader) == 4 and loader.batch_size == 2
                for batch in loader:
                    note("run", rank=fabric.global_rank, epoch=epoch, loader=number, ids=batch.tolist())

    launch(loop)
    for number in (0, 1):
        assert_once(seen(loader=number, epoch=1), range(16))
        assert seen(loader=number, rank=0, epoch=0) != seen(loader=number, rank=0, epoch=1)
    assert len(notes("built")) == 1


def test_streams_end_together_in_training_and_are_read_whole_without_gradients():
    def loop(fabric):
        loader = setup_dataloaders(fabric, DataLoader(shard(Stream(5))))
        for gradients in (True, False):
            with torch.set_grad_enabled(gradients):
                note("run", gradients=gradients, ids=[int(batch) for batch in loader])

    launch(loop)
    assert_once(seen(gradients=True), range(4))
    assert_once(seen(gradients=False), range(5))


def test_one_rank_may_iterate_alone():
    def loop(fabric):
        split = setup_dataloaders(fabric, DataLoader(Ids(4)))
        if fabric.global_rank == 0:
            whole = setup_dataloaders(fabric, DataLoader(Ids(4)), use_distributed_sampler=False)
            note("run", ids=[int(batch) for loader in (split, whole) for batch in loader])
        fabric.barrier()

    launch(loop)
    assert seen() == [0, 2, 0, 1, 2, 3]


@pytest.mark.parametrize("loader", [DataLoader(Augmented(12), 2, shuffle=True), DataLoader(shard(Shuffled(12)), 2)])
def test_a_loop_resumes_from_every_step(loader):
    def loop(fabric, tag, path):
        torch.manual_seed(len(tag))
        state = {"loader": setup_dataloaders(fabric, loader), "epoch": 0, "step": 0}
        if path:
            fabric.load(path, state)
        for epoch in range(state["epoch"], 2):
            state["epoch"] = epoch
            for batch in state["loader"]:
                state["step"] += 1
                note(tag, rank=fabric.global_rank, step=state["step"], ids=batch.tolist())
                if not path:
                    fabric.save(f"{state['step']}.ckpt", state)

    def all_loops(fabric):
        loop(fabric, "whole", None)
        for step in range(1, 7):
            loop(fabric, f"from {step}", f"{step}.ckpt")

    launch(all_loops)
    for step in range(1, 7):
        assert notes(f"from {step}", rank=1) == notes("whole", rank=1)[step:]


@pytest.mark.parametrize(("by_hand", "wanted"), [(True, [5, 6]), (False, [0, 1])])
def test_a_dataset_gets_the_epoch_unless_the_loop_sets_it(by_hand, wanted):
    class Epochs(Ids):
        number = 0

        def set_epoch(self, epoch):
            self.number = epoch

        def __getitem__(self, i):
            return self.number

    data, got = Epochs(1), []
    data.set_epoch(0)
    loader = setup_dataloaders(Fabric(accelerator="cpu"), DataLoader(data))
    for epoch in (5, 6):
        if by_hand:
            data.set_epoch(epoch)
        got += map(int, loader)
    assert got == wanted


def test_loaders_that_are_not_split_have_orders_of_their_own():
    loaders = [DataLoader(Ids(40), 40, shuffle=True) for _ in range(2)]
    first, second = setup_dataloaders(Fabric(accelerator="cpu"), *loaders, use_distributed_sampler=False)
    assert not torch.equal(*first, *second)
