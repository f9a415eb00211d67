"""A plain DataLoader over `FileStream`, on real ranks and workers: what it gives, and how it resumes."""

import os
import random
import signal
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader

from lightning_data import CycleIterator, DataConnector, cache, mix, pack, shard
from tests.kit import (
    Ids,
    Recorder,
    Validating,
    assert_once,
    batches,
    note,
    notes,
    save_every,
    seen,
    trainer,
)
from tests.loops.front_ends import FRONT_ENDS, evaluate, in_own_loop, train
from tests.pretraining.corpus import (
    all_tokens,
    before,
    cases,
    document,
    fit,
    items,
    jitter,
    loader,
    our_warnings,
    read,
    steps,
    stream,
    tokens_of,
)

slow = pytest.mark.slow


@pytest.mark.parametrize("files", [range(7), [2]])
def test_training_repeats_nothing_and_counts_the_rest_as_dropped(files):
    def noting(item):
        note("transformed", ids=[item])
        return item

    train("trainer", 2, lambda: loader(2, files=files, transform=noting), epochs=1)
    assert max(Counter(seen()).values()) == max(Counter(seen("transformed")).values()) == 1
    assert len(batches(rank=0)) == len(batches(rank=1))
    rows = notes("run-report")
    assert len(seen()) + sum(row["dropped"] for row in rows) == len(items(files))
    assert {row["split"] for row in rows} == {"files"} and not our_warnings()


@cases("front_end", *FRONT_ENDS)
@pytest.mark.parametrize("files, workers", [(range(7), 2), ([2, 3], 0), pytest.param([1], 2, marks=slow)])
def test_evaluation_reads_all_on_uneven_ranks(front_end, files, workers):
    evaluate(front_end, 2, lambda: loader(workers, files=files))
    assert set(seen()) == set(items(files))  # a rank without an item may replay another's step
    first, second = batches("gathered")
    assert first == second and sorted(first) == items(files)
    assert all("a rank would have none" in text and 3 in files for text in our_warnings())


@cases("communicates", False, True)
def test_several_evaluation_loaders_with_shared_files(communicates):
    class Steps(Validating):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            if communicates:
                self.trainer.strategy.barrier()
            super().validation_step(batch, batch_idx, dataloader_idx)

    lists = [[1, 2], [0], [3], [4]]
    run = trainer(num_sanity_val_steps=1, max_epochs=2, limit_train_batches=2)
    run.fit(Steps(), loader(repeat=True), [loader(files=files) for files in lists])
    for at, files in enumerate(lists):
        found = seen(stage="val", epoch=1, loader=at)
        assert sorted(set(found) if communicates else found) == items(files)


def test_prediction_gathers_each_item_once():
    predicted = trainer(options={"gather_predictions": True}).predict(Recorder(), loader())
    assert_once(torch.cat(predicted).tolist(), items())


@slow
def test_the_order_follows_the_seed_and_the_epoch():
    for tag, seed in [("one", 1), ("again", 1), ("other", 2)]:
        pl.seed_everything(seed, verbose=False)
        fit(tag, loader(), max_epochs=2)
    assert seen("one") == seen("again") != seen("other") and seen("one", epoch=0) != seen("one", epoch=1)
    assert_once(seen("one", epoch=1), items())
    fit("plain", loader(shuffle=False))
    assert seen("plain") == items()


@cases("front_end", *FRONT_ENDS)
@cases("workers", 0, 2)
def test_the_same_shape_resumes_exactly_with_what_the_transform_draws(front_end, workers):
    def make():
        return loader(workers, transform=jitter)

    train(front_end, 2, make, "whole")
    train(front_end, 2, make, save_at=3)
    train(front_end, 2, make, resume=True)
    assert steps("run") == steps("whole") and not our_warnings()


@cases("front_end", *FRONT_ENDS)
def test_another_shape_misses_and_repeats_nothing(front_end):
    train(front_end, 2, lambda: loader(2), epochs=1, save_at=3)
    train(front_end, 1, lambda: loader(0, 3), epochs=1, resume=True)
    assert_once(seen(), items())
    assert not our_warnings()


class Holds:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, value):
        return torch.tensor(value, dtype=torch.float64) + self.rng.random() / 4 + random.random() / 4


@cases("workers", 0, 2)
def test_held_generators_differ_by_reader_and_epoch_and_resume(workers):
    def make():
        return DataLoader(stream(transform=Holds()), 4, num_workers=workers, collate_fn=Holds())

    fit("whole", make(), 2, max_epochs=2, callbacks=[save_every(2)])
    fit("rest", make(), 2, 2, max_epochs=2)
    assert steps("rest") == steps("whole", 2)
    assert len({each % 1 for each in seen("whole")}) == len(seen("whole"))


def test_reading_leaves_the_global_generators_alone():
    prepared = DataConnector().prepare_dataloader(loader(transform=jitter))
    states = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    assert len(list(prepared)) == 24
    assert states == (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist())


def test_drop_last_cuts_each_workers_last_batch_and_counts_it():
    train("trainer", 1, lambda: DataLoader(stream(), 5, num_workers=2, drop_last=True), epochs=1)
    assert set(map(len, batches())) == {5} and len(seen()) + notes("run-report")[0]["dropped"] == len(items())


def test_a_loader_without_batches():
    assert_once(DataConnector().prepare_dataloader(loader(2, None)), items())


@cases("settings", {"persistent_workers": True}, {})
def test_an_endless_stream_goes_on_across_epochs_and_resumes_between_them(settings):
    def make(workers=2):
        return DataLoader(stream(repeat=True), 2, num_workers=workers, **settings)

    flags = {"limit_train_batches": 3, "max_epochs": 3}
    at_ends = pl.callbacks.ModelCheckpoint("ckpt", "end{epoch}", save_top_k=-1, auto_insert_metric_name=False)
    fit("whole", make(), callbacks=[save_every(3), at_ends], **flags)
    assert len(set(seen("whole"))) == 18
    for name in (3, "end0"):
        fit(f"same{name}", make(), 1, name, **flags)
        assert steps(f"same{name}") == steps("whole", 3)
        fit(f"other{name}", make(1), 1, name, **{**flags, "limit_train_batches": 21, "max_epochs": 2})
        assert_once((before("whole", 3) + seen(f"other{name}"))[:47], items())


@cases("front_end", "plain", "fabric")
@pytest.mark.parametrize("saves_inside", [False, True])
def test_a_loop_that_breaks_goes_on_in_an_endless_stream(front_end, saves_inside):
    def program(prepare, rank):
        first, second = (prepare(loader(repeat=True)) for _ in range(2))
        found = []
        for number, batch in enumerate(first):
            found += batch.tolist()
            if number == 2:
                state = first.state_dict()
                break
        second.load_state_dict(state if saves_inside else first.state_dict())
        one, other = ([each for batch in islice(own, 4) for each in batch.tolist()] for own in (first, second))
        assert one == other
        note("run", ids=found + one)

    in_own_loop(front_end, 2, program)
    assert len(set(seen())) == 28


class Reloads(pl.LightningDataModule):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def train_dataloader(self):
        return self.make(self.trainer.current_epoch)


RELOADS = {"reload_dataloaders_every_n_epochs": 1, "limit_train_batches": 4, "max_epochs": 3}


@cases("grows", True, False)
def test_a_reloaded_endless_stream_goes_on(grows):
    def make(epoch):
        return loader(epoch * grows, repeat=True)

    fit("whole", Reloads(make), callbacks=[save_every(2)], **RELOADS)
    assert len(set(seen("whole"))) == 24
    for step in (4, 6):
        fit(f"from{step}", Reloads(make), 1, step, **RELOADS)
        assert steps(f"from{step}") == steps("whole", step)


def test_a_reload_may_bring_other_files():
    def make(epoch):
        return loader(files=range(7 * epoch, 7 * epoch + 5 - epoch), repeat=True, shuffle=False)

    at_ends = pl.callbacks.ModelCheckpoint("ckpt", "end{epoch}", save_top_k=-1, auto_insert_metric_name=False)
    fit("whole", Reloads(make), callbacks=[save_every(2), at_ends], **RELOADS)
    assert seen("whole") == [7 * 100 * epoch + item for epoch in range(3) for item in range(8)]
    for name, step in [(4, 4), ("end0", 4), (6, 6)]:
        fit(f"from{name}", Reloads(make), 1, name, **RELOADS)
        assert steps(f"from{name}") == steps("whole", step)


@slow
def test_a_reload_may_bring_other_weights_sources_and_workers():
    def make(epoch):
        return mixed([{"web": 1}, {"new": 1, "web": 1}, {"web": 3, "new": 1}][epoch], batch_size=1, workers=epoch)

    fit("whole", Reloads(make), 2, callbacks=[save_every(4)], **RELOADS)
    assert max(Counter(seen("whole")).values()) == 1
    fit("rest", Reloads(make), 2, 4, **RELOADS)
    assert steps("rest") == steps("whole", 4)


def test_a_run_with_reloads_resumes_without_its_validation():
    trainer(1, callbacks=[save_every(6)], **RELOADS).fit(Validating("first"), loader(), loader())
    trainer(1, **RELOADS).fit(Validating(), loader(), ckpt_path="ckpt/6.ckpt")
    assert seen() == seen("first", stage="train")[12:]


class Combines(Recorder):
    def ids(self, batch):
        return torch.cat([each for each in batch if each is not None])


@cases("mode", "max_size_cycle", "min_size", "max_size")
def test_combined_loaders_resume(mode):
    def make():
        first = loader(files=[0], repeat=mode == "min_size")
        return CombinedLoader([first, loader(files=[8, 9, 11]), DataLoader(Ids(24), 2)], mode)

    trainer(max_epochs=2, callbacks=[save_every(1)]).fit(Combines("whole"), make())
    for step in (4, len(batches("whole", rank=0, epoch=0))):
        trainer(max_epochs=2).fit(Combines(f"from{step}"), make(), ckpt_path=f"ckpt/{step}.ckpt")
        assert steps(f"from{step}") == steps("whole", step)


@slow
def test_a_cycled_stream_resumes():
    def make():
        return CycleIterator(loader(files=[0, 1]))

    flags = {"max_steps": 12}
    fit("whole", make(), 2, callbacks=[save_every(5)], **flags)
    fit("rest", make(), 2, 5, **flags)
    assert steps("rest") == steps("whole", 5) and len(steps("rest")) == 14


@slow
def test_accumulation_resumes_on_another_shape():
    fit("first", loader(), 2, callbacks=[save_every(2)], max_steps=2, accumulate_grad_batches=3)
    fit("rest", loader(1, 5), 1, 2, accumulate_grad_batches=2)
    assert_once(seen("first") + seen("rest"), items())


def test_a_killed_worker_costs_nothing():
    def dies(item):
        if item == 205 and not os.path.exists("died"):
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return jitter(item)

    for tag in ("killed", "whole"):
        torch.manual_seed(0)
        fit(tag, loader(2, transform=dies))
    assert os.path.exists("died") and steps("killed") == steps("whole")


def test_iterating_the_trainers_loader_by_hand_changes_nothing():
    class Peeks(Recorder):
        def on_train_batch_end(self, *_):
            note("peeked", ids=[each for batch in islice(self.trainer.train_dataloader, 3) for each in batch.tolist()])

    for model in (Peeks("peeks"), Recorder("plain")):
        torch.manual_seed(0)
        trainer(1, max_epochs=2, limit_train_batches=3).fit(model, loader(1, repeat=True))
    assert steps("peeks") == steps("plain") and {len(set(ids)) for ids in batches("peeked")} == {6}


@pytest.mark.parametrize("cached", ["read", "transform"])
@slow
def test_a_cache_loads_once_for_all_readers_and_epochs(cached):
    def loads(key):
        note("loads", ids=[key])
        return list(read(key)) if cached == "read" else key

    fit("run", loader(2, **{cached: cache(loads)}), max_epochs=2)
    assert_once(seen("loads"), range(7) if cached == "read" else items())
    assert_once(seen(epoch=1), items())


@slow
def test_spawned_ranks_and_workers_take_lambdas():
    files = stream(read=lambda file: read(file), transform=lambda item: document(item))
    data = DataLoader(shard(pack(files, 4)), 2, num_workers=1, multiprocessing_context="spawn", collate_fn=tokens_of)
    fit("first", data, 2, strategy="ddp_spawn", max_steps=3, callbacks=[save_every(3)])
    fit("rest", data, 1, 3)
    assert_once(seen("first") + seen("rest"), all_tokens(items()))


def mixed(weights, length=4, batch_size=2, workers=0):
    files = {"web": range(7), "code": range(7, 9), "new": range(14, 21)}
    sources = {name: pack(stream(files[name], transform=document, repeat=True), length) for name in weights}
    return DataLoader(mix(sources, weights), batch_size, num_workers=workers, collate_fn=tokens_of)


def test_a_mix_resumes_with_other_weights_rows_and_a_new_source():
    fit("first", mixed({"web": 3, "code": 1}), 2, max_steps=4, callbacks=[save_every(4)])
    fit("rest", mixed({"new": 1, "code": 0, "web": 1}, length=3, workers=2), 1, 4, max_steps=12)
    assert max(Counter(seen("first") + seen("rest")).values()) == 1
    assert Counter(token // 7000 for token in seen("rest")) == {0: 24, 2: 24} and not our_warnings()
