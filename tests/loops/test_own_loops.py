"""What Fabric and plain loops have that the Trainer does in another way."""

import gc
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from lightning_data import CombinedLoader, DataConnector, DataOptions, shard
from lightning_data.ranks.polling import poll
from tests.kit import Augmented, Ids, Stream, assert_once, batches, note, notes, python, raises, seen, warned
from tests.loops.front_ends import OWN_LOOPS, evaluate, in_own_loop, on_ranks, train

own_loops = pytest.mark.parametrize("front_end", OWN_LOOPS)

WITHOUT_LIGHTNING = """
import sys, torch
from lightning_data import DataConnector, DataOptions

loader = DataConnector(DataOptions(threads=2)).prepare_dataloader(torch.utils.data.DataLoader(range(8), 2), "val")
loader.load_state_dict(loader.state_dict())
print(loader.gather_outputs(list(loader)).tolist(), loader.data_report()[0]["samples"])
print(*{"pytorch_lightning", "lightning", "lightning_fabric", "torchmetrics"} & set(sys.modules))
"""


def test_a_plain_loop_imports_no_lightning():
    assert python("-c", WITHOUT_LIGHTNING).strip() == "[0, 1, 2, 3, 4, 5, 6, 7] 8"


def test_each_process_group_splits_the_data_among_its_own_ranks():
    def program():
        groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        connector = DataConnector(process_group=groups[dist.get_rank() % 2])
        training = connector.prepare_dataloader(DataLoader(Ids(8), 2, shuffle=True))
        note("run", rank=dist.get_rank(), ids=torch.cat(list(training)).tolist())
        loader = connector.prepare_dataloader(DataLoader(Ids(5), 2), "val")
        note("gathered", ids=loader.gather_outputs(list(loader)).tolist())

    on_ranks(4, program)
    assert seen(rank=0) == seen(rank=1) and seen(rank=2) == seen(rank=3)
    assert_once(seen(rank=0) + seen(rank=2), range(8))
    assert seen("gathered") == list(range(5)) * 4


def test_a_connector_may_be_made_before_the_world():
    connector = DataConnector()
    assert len(connector.prepare_dataloader(DataLoader(Ids(8)))) == 8
    on_ranks(2, lambda: note("run", ids=[int(batch) for batch in connector.prepare_dataloader(DataLoader(Ids(8)))]))
    assert_once(seen(), range(8))


class Staged(Ids):
    epoch = 7

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, i):
        return self.epoch


def test_evaluation_has_the_same_draws_each_time_and_sets_an_epoch_only_when_told():
    connector = DataConnector()
    noisy, staged = (connector.prepare_dataloader(DataLoader(data), "val") for data in (Augmented(3), Staged(1)))
    assert list(noisy) == list(noisy) and [*staged, *staged] == [7, 7]
    staged.set_epoch(3)
    assert [*staged, *staged] == [3, 3]


def test_a_class_gets_its_method_back_when_the_loaders_are_gone():
    own = vars(Staged)["set_epoch"]
    loader = DataConnector().prepare_dataloader(DataLoader(Staged(1)))
    assert vars(Staged)["set_epoch"] is not own
    del loader
    gc.collect()
    assert vars(Staged)["set_epoch"] is own


@own_loops
def test_an_evaluation_loader_changes_no_training_order(front_end):
    def program(prepare, rank, validates):
        if validates:
            prepare(DataLoader(Ids(4)), "val")
        note("run", ids=next(iter(prepare(DataLoader(Ids(40), 40, shuffle=True)))).tolist())

    for validates in (False, True):
        in_own_loop(front_end, 1, lambda *given, validates=validates: program(*given, validates))
    assert seen()[:40] == seen()[40:]


@own_loops
def test_messages_do_not_speak_of_a_trainer(front_end):
    class Unreadable(Ids):
        def __getitem__(self, i):
            raise OSError("unreadable")

    evaluate(front_end, 2, lambda: DataLoader(Stream(5), 2))
    (warning,) = warned("All ranks got the same first batch")
    assert "Trainer" not in warning and seen("gathered") == list(range(5)) * 2
    with pytest.raises(OSError, match=r"(setup_dataloaders\(..., data=|DataConnector\()DataOptions\(max_bad_samples"):
        train(front_end, 1, lambda: DataLoader(Unreadable(2)))
    with raises(RuntimeError, "use_distributed_sampler=False" if front_end == "fabric" else "without `prepare_data"):
        train(front_end, 2, lambda: DataLoader(Ids(4 + dist.get_rank())))


@own_loops
@pytest.mark.parametrize(
    ("program", "options", "error", "message"),
    [
        (lambda prepare: prepare([1]), {"gather_predictions": True}, ValueError, r"loader\.gather_outputs"),
        (lambda prepare: prepare([1], "validation"), {}, ValueError, "is not one of"),
        (lambda prepare: prepare(prepare([1])), {}, ValueError, "Pass each loader once"),
        (lambda prepare: prepare([DataLoader([1])]), {}, TypeError, "not a `list` of them"),
        (lambda prepare: prepare(CombinedLoader([[1]])), {}, TypeError, "not a `CombinedLoader` of them"),
        (lambda prepare: prepare([1]).load_state_dict({"loader": 1}), {}, ValueError, "takes what a loader's"),
        (lambda prepare: prepare(Ids(2)), {}, TypeError, "Found a Dataset"),
        (lambda prepare: prepare([1]).gather_outputs([]), {}, RuntimeError, "needs an evaluation pass"),
    ],
)
def test_what_cannot_work_is_refused(front_end, program, options, error, message):
    with pytest.raises(error, match=message):
        in_own_loop(front_end, 1, lambda prepare, _: program(prepare), **options)


def test_a_loader_in_the_place_of_the_options_is_refused():
    with pytest.raises(TypeError, match=r"`DataConnector\(...\)` takes a `DataOptions`, not a `DataLoader`"):
        DataConnector(DataLoader(Ids(1)))
    assert DataConnector({"threads": 2}).options == DataOptions(threads=2)


def test_the_state_of_a_stream_that_only_rank_0_asks_for_warns(monkeypatch):
    def program(prepare, rank):
        loader = prepare(DataLoader(shard(Stream(8)), 2))
        if rank == 0:
            loader.state_dict()

    monkeypatch.setattr("lightning_data.connector.loop_epochs._PATIENCE", 0.1)
    in_own_loop("plain", 2, program)
    assert len(warned("on every rank")) == 1


def test_one_rank_may_evaluate_indexable_data_and_read_its_report_alone():
    def program(prepare, rank):
        loader = prepare(DataLoader(Ids(5)), "val")
        if rank == 1:
            note("run", ids=[int(batch) for batch in loader], report=loader.data_report()[0])

    in_own_loop("plain", 2, program)
    ((ids, report),) = ((each["ids"], each["report"]) for each in notes("run"))
    assert ids == [1, 3] and (report["ranks"], report["samples"], report["split"]) == ([1], 2, "samples")


class Counts(IterableDataset):
    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class RunsOn(IterableDataset):
    def __init__(self):
        self.items = iter(range(1000))

    def __iter__(self):
        return self.items


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", [Counts, RunsOn, lambda: Stream(1000)], ids=["state", "iterator", "starts over"])
def test_a_loop_of_some_steps_for_each_epoch_resumes_a_stream_in_a_later_epoch(kind, ranks):
    def program(prepare, rank):
        def epochs(tag, first, state):
            loader, states = prepare(DataLoader(shard(kind()), 2)), []
            if state:
                loader.load_state_dict(state)
            for epoch in range(first, 4):
                loader.set_epoch(epoch)
                note(tag, rank=rank, epoch=epoch, ids=torch.cat(list(islice(loader, 3))).tolist())
                states.append(loader.state_dict())
            return states

        epochs("third", 3, epochs("second", 2, epochs("whole", 0, None)[1])[0])

    in_own_loop("plain", ranks, program)
    for rank in range(ranks):
        whole = batches("whole", rank=rank)
        assert batches("second", rank=rank) == whole[2:] and batches("third", rank=rank) == whole[3:]


@pytest.mark.parametrize(("who", "sets", "warns"), [((0,), False, True), ((0,), True, False), ((0, 1), False, False)])
def test_a_look_at_a_batch_that_puts_the_ranks_in_different_epochs_warns(who, sets, warns):
    def program(prepare, rank):
        loader = prepare(DataLoader(Ids(12), 2, shuffle=True))
        if rank in who:
            next(iter(loader))
        if sets:
            loader.set_epoch(0)
        note("run", ids=torch.cat(list(loader)).tolist())

    in_own_loop("plain", 2, program)
    assert bool(warned("more often than others")) == warns == (sorted(seen()) != list(range(12)))


def shuffled(size=12, state=None):
    loader = DataConnector().prepare_dataloader(DataLoader(Ids(size), 2, shuffle=True))
    if state:
        loader.load_state_dict(state)
    return loader


def ids(batches):
    return [batch.tolist() for batch in batches]


def test_a_state_is_that_of_the_iteration_that_gave_the_latest_batch():
    outer = iter(loader := shuffled())
    next(outer), list(loader), next(outer)
    assert ids(shuffled(state=loader.state_dict())) == ids(outer) != []


def test_a_state_between_a_load_and_an_iteration_has_the_chosen_epoch():
    next(iter(first := shuffled()))
    (second := shuffled(state=first.state_dict())).set_epoch(torch.tensor(5))
    first.set_epoch(5)
    assert ids(shuffled(state=second.state_dict())) == ids(second) == ids(first)


def test_a_refused_resume_stays_refused():
    next(iter(first := shuffled()))
    loader = shuffled(20, first.state_dict())
    for _ in range(2):
        with pytest.raises(RuntimeError, match="dataset length was 12"):
            list(loader)


def test_a_setting_reaches_the_loader():
    (loader := shuffled()).collate_fn = len
    assert list(loader) == [2] * 6


def test_a_validation_over_a_stream_may_be_left_early():
    def program(prepare, rank):
        loader = prepare(DataLoader(shard(Stream(5)), 2), "val")
        note("run", ids=loader.gather_outputs(list(islice(loader, 2))).tolist())

    in_own_loop("plain", 2, program)
    assert batches() == [list(range(5))] * 2


def test_a_loop_may_save_twice_at_one_step():
    def program(prepare, rank):
        loader = prepare(DataLoader(shard(Stream(8)), 2))
        if rank == 0:
            assert poll(Path("saved").exists, 30)
        states = loader.state_dict(), loader.state_dict()
        Path("saved").touch()
        assert rank or all(None not in state["loaders"] for state in states)

    in_own_loop("plain", 2, program)
