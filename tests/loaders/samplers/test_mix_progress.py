"""A `MixSampler`'s sources go on from what was trained on."""

from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader

from lightning_data import CycleIterator, DataConnector, LengthBatchSampler, MixSampler
from lightning_data.checkpoint import envelope
from tests.conformance import assert_resumes_anywhere
from tests.kit import (
    Recorder,
    Validating,
    batches,
    note,
    notes,
    raises,
    save_every,
    seen,
    start_ranks,
    trainer,
    wait_for,
    warned,
)
from tests.loaders.samplers.test_mix_sampler import SOURCES, WEIGHTS, assert_walked_in_laps
from tests.loops.front_ends import FRONT_ENDS, in_own_loop, train

LENGTHS = np.arange(len(SOURCES)) % 3 + 2


def mixed(size=4, weights=WEIGHTS, length=40, group_size=1, **settings):
    sampler = MixSampler(SOURCES, weights, num_samples=length, group_size=group_size)
    return DataLoader(SOURCES, size, sampler=sampler, **settings)


def by_length(weights=WEIGHTS, length=40, padded=False):
    sampler = MixSampler(SOURCES, weights, num_samples=length)
    return DataLoader(SOURCES, batch_sampler=LengthBatchSampler(LENGTHS, max_tokens=13, sampler=sampler, padded=padded))


class Batches(ConcatDataset):
    def __getitem__(self, indices):
        return torch.tensor([SOURCES[index] for index in indices])


def ready_made(length=40):
    dataset = Batches(SOURCES.datasets)
    return DataLoader(dataset, None, sampler=BatchSampler(MixSampler(dataset, WEIGHTS, num_samples=length), 4, False))


def in_order(*tags):
    records = [each for tag in tags for each in sorted(notes(tag), key=lambda each: (each["step"], each["rank"]))]
    return [i for each in records for i in each["ids"]]


def assert_as_one_long_epoch(ids, make=mixed):
    torch.manual_seed(0)
    trainer(1, max_steps=len(ids) // 3).fit(Recorder("long"), make(length=10_000))
    assert len(ids) > 30 and ids == seen("long")[: len(ids)]


def assert_mix(ids, weights):
    counts = Counter(i // 1000 for i in ids)
    assert ids and all(abs(counts[at] - len(ids) * each / sum(weights)) < 1 for at, each in enumerate(weights))


@pytest.mark.parametrize("make", [mixed, by_length, ready_made])
def test_an_epoch_that_is_limited_loses_no_sample(make):
    torch.manual_seed(0)
    trainer(1, max_epochs=6, limit_train_batches=3).fit(Recorder(), make())
    assert_as_one_long_epoch(seen(), make)


def test_nor_does_one_that_drops_its_last_batch_or_is_left_by_a_hook():
    class Leaves(Recorder):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == self.current_epoch else None

    torch.manual_seed(0)
    trainer(1, max_epochs=6).fit(Leaves(), mixed(length=14, drop_last=True))
    assert len(batches()) == 12
    assert_as_one_long_epoch(seen())


def test_a_cycle_goes_on_on_ranks_with_workers():
    torch.manual_seed(0)
    trainer(2, max_epochs=3).fit(Recorder(), CycleIterator(mixed(2, length=12, num_workers=1), 4))
    assert_as_one_long_epoch(in_order("run"))


@pytest.mark.parametrize("padded", [True, False])
def test_a_cycle_of_batches_by_length_goes_on(padded):
    trainer(1).fit(Recorder(), CycleIterator(by_length(length=20, padded=padded), 16))
    first = [i for i in seen() if i < 1000]
    assert len(first) == len(set(first)) > 28


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_second_fit_goes_on(ranks):
    def fits():
        torch.manual_seed(0)
        run = trainer(ranks, "ddp" if ranks > 1 else "auto", max_steps=3, max_epochs=-1)
        for tag in "abc":
            run.fit(Recorder(tag), mixed(4 // ranks))
            run.fit_loop.epoch_loop.max_steps += 3

    assert wait_for(start_ranks(fits, ranks)) == [0] * ranks
    assert_as_one_long_epoch(in_order(*"abc"))


def test_a_second_fit_resumes_with_the_shuffles_of_the_first():
    run = trainer(1, max_steps=3, max_epochs=-1, callbacks=[save_every(5)])
    run.fit(Recorder("first"), mixed())
    run.fit_loop.epoch_loop.max_steps = 9
    run.fit(Recorder("second"), mixed())
    trainer(1, max_steps=9, max_epochs=-1).fit(Recorder("rest"), mixed(), ckpt_path="ckpt/5.ckpt")
    assert batches("rest") == batches("second")[2:] != []


def test_the_tuners_trials_move_nothing():
    class Finds(Recorder):
        lr = 0.01

    finder = pl.callbacks.LearningRateFinder(1e-6, 1e-5, num_training_steps=12, update_attr=False)
    for tag, callbacks in (("tuned", [finder]), ("plain", [])):
        torch.manual_seed(0)
        trainer(1, max_epochs=2, limit_train_batches=3, callbacks=callbacks).fit(Finds(tag), mixed())
    assert len(batches("tuned")) > 9 and batches("tuned")[-6:] == batches("plain")


def test_a_skipped_rest_is_not_lost():
    torch.manual_seed(0)
    trainer(1, max_steps=3, callbacks=[save_every(3)]).fit(Recorder(), mixed())
    trainer(1, max_epochs=2, options={"resume_from_next_epoch": True}).fit(Recorder(), mixed(), ckpt_path="ckpt/3.ckpt")
    assert_as_one_long_epoch(seen())


def test_evaluation_and_overfitting_stay_where_they_are():
    trainer(1, max_epochs=2, limit_train_batches=2, limit_val_batches=2).fit(Validating(), mixed(), mixed())
    assert seen(stage="val", epoch=0) == seen(stage="val", epoch=1) != []
    trainer(1, max_epochs=2, overfit_batches=2).fit(Recorder("overfit"), mixed())
    assert seen("overfit", epoch=0) == seen("overfit", epoch=1) != []


@pytest.mark.parametrize("make", [lambda: mixed(length=10, group_size=3), lambda: by_length(length=8)])
def test_limited_cycles_resume_anywhere(make):
    hooks = "on_train_epoch_start", "on_train_batch_start", "on_train_epoch_end"
    settings = {"limit_train_batches": 4, "accumulate_grad_batches": 2}
    assert_resumes_anywhere(lambda: CycleIterator(make(), 9), hooks=hooks, **settings)


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_new_weights_hold_from_any_step_over_several_resumes_on_other_shapes(front_end):
    train(front_end, 2, lambda: mixed(3, length=600), "a", save_at=5)
    train(front_end, 1, lambda: mixed(4, [1, 2, 4], 900, num_workers=1), "b", save_at=12, resume=True)
    train(front_end, 1, lambda: mixed(5, [3, 0, 1], 118), "c", resume=True)
    for tag, weights in (("a", WEIGHTS), ("b", [1, 2, 4]), ("c", [3, 0, 1])):
        assert_mix(seen(tag), weights)
    assert [len(seen("c", epoch=epoch)) for epoch in (0, 1)] == [118 - 58, 118]
    assert_walked_in_laps(in_order(*"abc"))
    assert not warned("loader 0") and not warned("train_dataloader ")


@pytest.mark.parametrize("front_end", ["trainer", "plain"])
@pytest.mark.parametrize(("length", "rest"), [(8, 0), (20, 0), (22, 2), (60, 40)])
def test_a_new_length_alone_keeps_the_order(front_end, length, rest):
    train(front_end, 1, mixed, "a", save_at=5)
    train(front_end, 1, lambda: mixed(length=length), "b", resume=True)
    train(front_end, 1, lambda: mixed(length=200), "long", epochs=1)
    assert len(seen("b", epoch=0)) == rest and in_order("a", "b") == seen("long")[: 20 + rest + length]


def test_a_run_whose_weights_have_changed_resumes_exactly():
    trainer(1, max_steps=3, callbacks=[save_every(3)]).fit(Recorder(), mixed(group_size=3))
    for tag, step in (("whole", 3), ("rest", 5)):
        run = trainer(1, max_epochs=2, callbacks=[save_every(5, tag)])
        path = "ckpt/3.ckpt" if tag == "whole" else "whole/5.ckpt"
        run.fit(Recorder(tag), mixed(weights=[1, 1, 1], group_size=5), ckpt_path=path)
        assert notes(tag)[0]["step"] == step
    assert batches("rest") == batches("whole")[2:]
    assert_walked_in_laps(seen() + seen("whole"))


@pytest.mark.parametrize("change", [{"weights": [1, 1, 1]}, {"length": 50}])
def test_under_batches_by_length_the_mix_changes_only_between_epochs(change):
    train("trainer", 1, by_length, "a", save_at=3)
    with raises(RuntimeError, "(mix weights|num samples) was.*resume_from_next_epoch"):
        train("trainer", 1, lambda: by_length(**change), resume=True)
    train("trainer", 1, lambda: by_length(**change), "b", resume=True, resume_from_next_epoch=True)
    first = [i for i in seen("a") + seen("b") if i < 1000]
    assert len(first) == len(set(first)) > 15


def test_a_loop_that_breaks_goes_on_and_the_same_epoch_comes_again():
    torch.manual_seed(0)
    loader = DataConnector().prepare_dataloader(mixed())
    whole = torch.cat(list(loader)).tolist()
    loader.set_epoch(0)
    held = iter(loader)
    parts = [next(held), *islice(loader, 2)]
    loader.set_epoch(2)
    assert torch.cat([*parts, *islice(loader, 7)]).tolist() == whole


def test_one_rank_may_look_at_a_batch_before_the_loop_sets_its_epochs():
    def loop(prepare, rank):
        loader = prepare(mixed(2))
        if rank == 0:
            next(iter(loader))
        for epoch in (1, 2, 3):
            loader.set_epoch(epoch)
            note("run", ids=torch.cat(list(islice(loader, 2))).tolist())

    in_own_loop("plain", 2, loop)
    large = [i for i in seen() if i // 1000 != 1]
    assert len(large) == len(set(large)) and len(seen()) == 24


@pytest.mark.parametrize("way", ["together", "breaks sooner", "looks back"])
@pytest.mark.parametrize("chooses", [True, False])
def test_ranks_that_leave_an_epoch_at_different_steps_are_told(way, chooses):
    def loop(prepare, rank):
        loader = prepare(mixed(2))
        for epoch in range(3):
            if chooses:
                loader.set_epoch(epoch)
            list(islice(loader, 3 + (rank if way == "breaks sooner" else 0)))
            if chooses and rank == 0:
                if way == "looks back":
                    loader.set_epoch(epoch)
                next(iter(loader))

    in_own_loop("plain", 2, loop)
    assert bool(warned("at different steps")) == (way == "breaks sooner" or (chooses and way == "looks back"))


def grouped(weights=WEIGHTS, **settings):
    return DataLoader(SOURCES, batch_sampler=by_length(weights, padded=True).batch_sampler, **settings)


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (2, 1)])
def test_batches_by_length_that_an_epoch_has_left_come_first_in_the_next(ranks, workers):
    torch.manual_seed(0)
    trainer(1, max_epochs=4).fit(Recorder("whole"), grouped())
    torch.manual_seed(0)
    run = trainer(ranks, max_epochs=7, limit_train_batches=4 // ranks, options={"static_datasets": True})
    run.fit(Recorder(), grouped(num_workers=workers))
    assert len(batches()) == 28 and in_order("run") == seen("whole")[: len(seen())]


def test_so_do_those_of_a_skipped_rest_unless_the_mix_changes():
    train("trainer", 1, grouped, "whole", epochs=3)
    train("trainer", 1, grouped, "a", save_at=3)
    train("trainer", 1, grouped, "b", resume=True, resume_from_next_epoch=True)
    assert len(seen("b")) > 30 and in_order(*"ab") == seen("whole")[: len(in_order(*"ab"))]
    train("trainer", 1, lambda: grouped([1, 0, 1]), "c", resume=True, resume_from_next_epoch=True)
    assert_mix(seen("c"), [1, 0, 1])
    assert not set(seen("a")) & set(seen("c"))


def test_limited_batches_by_length_resume_anywhere():
    hooks = "on_train_epoch_start", "on_train_batch_start", "on_train_epoch_end"
    assert_resumes_anywhere(lambda: by_length(length=12, padded=True), hooks=hooks, max_epochs=3, limit_train_batches=3)


def test_workers_guess_the_next_epoch_of_a_limited_mix():
    class Notes(ConcatDataset):
        def __getitem__(self, index):
            note("loaded", index=index)
            return super().__getitem__(index)

    dataset = Notes([range(500), range(500, 1000)])
    loader = DataLoader(dataset, 2, sampler=MixSampler(dataset, [1, 1]), num_workers=1)
    trainer(1, max_epochs=4, limit_train_batches=3, options={"static_datasets": True}).fit(Recorder(), loader)
    assert [each["index"] for each in notes("loaded")][:24] == seen()


def in_format_2(state, length=40):
    (record,) = state["ranks"][0]["loaders"] if "ranks" in state else state["loaders"]
    record["mix"] = {
        "sizes": [70, 7, 50],
        "shares": [7, 2, 1],
        "length": length,
        "group_size": 1,
        "since": 0,
        "given": [],
    }
    return envelope.seal({name: value for name, value in state.items() if name != "checksum"})


def test_a_state_of_format_2_counts_epochs_in_full_and_keeps_grouping_by_length():
    def epoch_1(make, taken, old):
        torch.manual_seed(0)
        loader = DataConnector().prepare_dataloader(make())
        if old:
            loader.load_state_dict(in_format_2(loader.state_dict()))
        list(islice(loader, taken))
        again = DataConnector().prepare_dataloader(make())
        again.load_state_dict(loader.state_dict())
        again.set_epoch(1)
        return [batch.tolist() for batch in again]

    assert epoch_1(mixed, 2, old=True) == epoch_1(mixed, None, old=False) != epoch_1(mixed, 2, old=False)
    grouped, in_runs = epoch_1(by_length, 2, old=True), epoch_1(by_length, None, old=False)
    assert grouped != in_runs and sorted(chain(*grouped)) == sorted(chain(*in_runs))


def test_a_run_of_format_2_plans_and_validates_with_its_old_batches():
    class Plans(Validating):
        def configure_optimizers(self):
            self.planned = self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    torch.manual_seed(0)
    trainer(1, max_steps=1, callbacks=[save_every(1)]).fit(Recorder("first"), by_length(length=200))
    checkpoint = torch.load("ckpt/1.ckpt", weights_only=True)
    checkpoint["loops"][envelope.KEY] = in_format_2(checkpoint["loops"][envelope.KEY], 200)
    torch.save(checkpoint, "old.ckpt")
    for tag, path in (("old", "old.ckpt"), ("new", "ckpt/1.ckpt")):
        torch.manual_seed(0)
        trainer(1).fit(module := Plans(tag), by_length(length=200), by_length(), ckpt_path=path)
        assert module.planned == 1 + len(batches(tag, stage="train"))
    assert len(batches("old", stage="train")) < len(batches("new", stage="train"))
    assert batches("old", stage="val") != batches("new", stage="val")


class Passes(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class HalvesItsFourthBatch(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            self.count = getattr(self, "count", 0) + 1
            yield from batch.split(2) if self.count == 4 else [batch]


def test_a_subclass_takes_new_weights_after_its_first_batch():
    for kind in (DataLoader, Passes):
        for weights, saved in (([1, 0, 0], None), ([1, 1, 1], f"{kind.__name__}/1.ckpt")):
            torch.manual_seed(0)
            loader = kind(SOURCES, 4, sampler=MixSampler(SOURCES, weights, num_samples=40))
            run = trainer(1, max_steps=-1 if saved else 1, callbacks=[save_every(1, kind.__name__)])
            run.fit(Recorder(kind.__name__), loader, ckpt_path=saved)
    assert len(seen("Passes")) == 40 and seen("Passes") == seen("DataLoader")


def test_a_subclass_is_not_read_again_past_a_change_of_weights():
    def fit(weights, steps, saved=None):
        loader = HalvesItsFourthBatch(SOURCES, 4, sampler=MixSampler(SOURCES, weights, num_samples=40))
        trainer(1, max_steps=steps, callbacks=[save_every(1)]).fit(Recorder(), loader, ckpt_path=saved)

    fit([1, 0, 0], 2)
    fit([1, 1, 1], 6, "ckpt/2.ckpt")
    with pytest.raises(RuntimeError, match="its mix has changed since then"):
        fit([1, 1, 1], 8, "ckpt/6.ckpt")
