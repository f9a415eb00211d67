import mmap
import os
import signal
import time

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, SubsetRandomSampler, default_collate

from lightning_data import CombinedLoader, DataConnector, DataOptions, LengthBatchSampler
from lightning_data.connector.prepare import prepare_dataloader
from lightning_data.loaders.context import Context
from lightning_data.options import FABRIC
from tests.conformance import Joins, assert_resumes_anywhere
from tests.kit import (
    Augmented,
    Ids,
    Recorder,
    assert_once,
    batches,
    note,
    notes,
    raises,
    seen,
    trainer,
    unsupervised,
    warned,
)

BAD = [0, 9, 12, 13, 14, 15, 23]
GOOD = [i for i in range(24) if i not in BAD]


class Corrupt(Ids):
    def __init__(self, n=24, bad=BAD, error=OSError):
        self.n, self.bad, self.error = n, bad, error

    def __getitem__(self, i):
        if i in self.bad:
            raise self.error("image file is truncated")
        return i


class InOneCall(Corrupt):
    def __getitems__(self, indices):
        return [self[i] for i in indices]


class TakesLists(Corrupt):
    def __getitem__(self, indices):
        return torch.tensor([Corrupt.__getitem__(self, i) for i in indices])


class TakesArrays(Corrupt):
    def __getitem__(self, indices):
        return torch.tensor([Corrupt.__getitem__(self, i) for i in indices.tolist()])


class CorruptAugmented(Augmented):
    def __getitem__(self, i):
        return super().__getitem__(i) + 0 * Corrupt(bad=[1, 2, 5])[i]


class Subclass(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield batch + 0


LOADERS = {
    "plain": lambda: DataLoader(Corrupt(), 2),
    "workers": lambda: DataLoader(Corrupt(), 2, num_workers=2),
    "__getitems__": lambda: DataLoader(InOneCall(), 2),
    "batch sampler": lambda: DataLoader(Corrupt(), batch_sampler=np.arange(24).reshape(-1, 2).tolist()),
    "lists": lambda: DataLoader(TakesLists(), None, sampler=BatchSampler(SequentialSampler(range(24)), 2, False)),
    "arrays": lambda: DataLoader(TakesArrays(), None, sampler=list(np.arange(24).reshape(-1, 2))),
    "tensors": lambda: DataLoader(TakesArrays(), None, sampler=torch.arange(24).split(2)),
    "subclass": lambda: Subclass(Corrupt(), 2),
}


def tolerant(ranks=2, limit=7, options=(), **settings):
    return trainer(ranks, options={"max_bad_samples": limit, **dict(options)}, **settings)


def assert_told_once(run, bad=BAD):
    assert run.data_report()[0]["bad_samples"] == bad
    assert sorted(int(text.split()[1]) for text in warned("cannot be loaded")) == bad


@pytest.mark.parametrize("kind", LOADERS)
def test_in_training_good_samples_take_their_place_and_count_as_repeated(kind):
    (run := tolerant(max_epochs=2)).fit(Recorder(), LOADERS[kind]())
    assert set(seen(epoch=1)) == set(GOOD) and [len(batch) for batch in batches()] == [2] * 24
    assert_told_once(run)
    assert len(warned("(OSError: image file is truncated). Another sample takes its place")) == 7
    assert [run.data_report()[0][name] for name in ("samples", "repeated", "dropped")] == [48, 14, 0]
    assert "train_dataloader, bad samples: 0, 9, 12" in str(run.data_report())


def test_the_stand_ins_are_the_same_with_any_workers_threads_or_ranks_and_never_from_outside_the_sampler():
    ways = {
        "plain": (1, 0, {}),
        "workers": (1, 2, {"static_datasets": True}),
        "threads": (1, 1, {"threads": 3}),
        "ranks": (2, 0, {}),
    }
    for tag, (ranks, workers, options) in ways.items():
        torch.manual_seed(0)
        loader = DataLoader(Corrupt(), 4 // ranks, sampler=SubsetRandomSampler(range(8, 20)), num_workers=workers)
        tolerant(ranks, options=options, max_epochs=2).fit(Recorder(tag), loader)
    assert set(seen("plain")) == {8, 10, 11, 16, 17, 18, 19} and seen("plain") == seen("workers") == seen("threads")
    for step in range(6):
        assert_once(seen("ranks", step=step), seen("plain", step=step))


def test_they_are_the_same_after_a_resume():
    assert_resumes_anywhere(lambda: DataLoader(CorruptAugmented(8), 2, shuffle=True), options={"max_bad_samples": 3})


@pytest.mark.parametrize("padded", [True, False])
def test_a_budget_of_tokens_holds(padded):
    lengths, bad = np.arange(100) % 20 + 1, list(range(0, 100, 3))
    sampler = LengthBatchSampler(lengths, max_tokens=40, padded=padded)
    tolerant(1, 34).fit(Recorder(), DataLoader(Corrupt(100, bad), batch_sampler=sampler))
    assert max(lengths[batch].max() * len(batch) if padded else lengths[batch].sum() for batch in batches()) <= 40
    assert set(seen()) == set(range(100)) - set(bad) and len(batches()) == len(sampler)


class Means(Recorder):
    def __init__(self, talks):
        super().__init__()
        self.talks, self.mean = talks, torchmetrics.MeanMetric()

    def test_step(self, batch, batch_idx):
        self.mean.update(batch.float())
        self.log("logged", batch.float().mean(), sync_dist=True, batch_size=len(batch))
        self.log("metric", self.mean)
        if self.talks:
            self.all_gather(batch)


@pytest.mark.parametrize(
    ("kind", "ranks", "talks"), [*((kind, 2, False) for kind in LOADERS), ("plain", 1, False), ("plain", 3, True)]
)
def test_evaluation_is_exact_over_the_rest_even_if_whole_batches_go(kind, ranks, talks):
    (result,) = (run := tolerant(ranks)).test(Means(talks), LOADERS[kind](), verbose=False)
    assert result == pytest.approx({"logged": np.mean(GOOD), "metric": np.mean(GOOD)})
    assert_told_once(run)
    row = run.data_report()[0]
    assert (row["samples"] - row["repeated"], row["dropped"]) == (17, 7)


class Writer(pl.callbacks.BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
        note("written", indices=batch_indices, rows=prediction.tolist())


@pytest.mark.parametrize(("kind", "ranks"), [("workers", 2), ("subclass", 1), ("plain", 1)])
def test_predictions_keep_their_order_and_a_writers_indices_match_the_rows(kind, ranks):
    run = tolerant(ranks, 8, options={"gather_predictions": True}, callbacks=[Writer()])
    loader = LOADERS[kind]()
    loader.dataset.bad = [*BAD, 22]  # the last batch goes too
    assert torch.cat(run.predict(Recorder(), loader)).tolist() == GOOD[:-1]
    assert all(each["indices"] == each["rows"] for each in notes("written"))
    assert_once([i for each in notes("written") for i in each["indices"]], GOOD[:-1])


def test_ranks_that_are_padded_stay_level():
    tolerant(options={"exact_evaluation": False}).test(Recorder(), LOADERS["plain"](), verbose=False)
    assert [len(batch) for batch in batches()] == [2] * 12


class Kills(Augmented):
    def __init__(self, n, bad, once=()):
        self.n, self.bad, self.once = n, bad, once

    def __getitem__(self, i):
        if i in self.bad or (i in self.once and not notes("died")):
            note("died")
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(i)


class KillsInOneCall(Kills):
    __getitems__ = InOneCall.__getitems__


@pytest.mark.parametrize(("kind", "threads"), [(Kills, 0), (Kills, 2), (KillsInOneCall, 0)])
def test_a_sample_that_kills_its_worker_each_time_is_bad_and_is_not_tried_again(kind, threads):
    run = tolerant(1, 2, options={"threads": threads}, max_epochs=3)
    run.fit(Recorder(), DataLoader(kind(12, [5, 6]), 4, num_workers=2))
    assert {int(i) for i in seen(epoch=2)} == set(range(12)) - {5, 6} and len(seen()) == 36
    assert_told_once(run, [5, 6])
    assert len(warned("was killed by SIGKILL each time")) == 2 and len(notes("died")) <= 8
    assert threads or not warned("New workers")


@pytest.mark.parametrize("kind", [Kills, KillsInOneCall])
def test_one_death_makes_no_sample_bad_and_changes_no_batch(kind):
    for tag, once in (("killed", [5]), ("plain", [])):
        torch.manual_seed(0)
        (run := tolerant(1)).fit(Recorder(tag), DataLoader(kind(12, [], once), 4, num_workers=1))
        assert run.data_report()[0]["bad_samples"] == []
    assert seen("killed") == seen("plain") and len(warned("New workers are fetching")) == 1


class Slow(Ids):
    def __getitem__(self, i):
        time.sleep({4: 0.4, 5: 0.4, 6: 0.4, 7: 0.4, 9: 60}.get(i, 0))
        return i


def test_of_a_batch_that_times_out_only_a_sample_that_stalls_is_bad():
    (run := tolerant(1)).test(Recorder(), DataLoader(Slow(12), 4, num_workers=1, timeout=1.2), verbose=False)
    assert_told_once(run, [9])
    assert seen() == [i for i in range(12) if i != 9]


class FailsNowAndThen(InOneCall):
    calls = 0

    def __getitem__(self, i):
        self.calls += 1
        if self.calls in (2, 8):  # in the batch, and again once its samples have been loaded one by one
            raise OSError("try again")
        return i


def test_a_batch_whose_samples_all_load_by_themselves_is_good():
    (run := tolerant(1)).fit(Recorder(), DataLoader(FailsNowAndThen(8), 4))
    assert seen() == list(range(8)) and run.data_report()[0]["bad_samples"] == []


@pytest.mark.parametrize(("other", "warnings"), [(24, 1), (30, 0)])
def test_loaders_that_may_go_row_by_row_are_told_that_they_no_longer_do(other, warnings):
    tolerant(1).fit(Joins(), CombinedLoader([LOADERS["plain"](), DataLoader(Ids(other), 2)]))
    assert len(warned("StackDataset")) == warnings


def test_one_too_many_over_all_ranks_ends_the_run_on_all():
    unsupervised(2, DataLoader(Corrupt(400, [2, 4, 7, 9]), 2), options={"max_bad_samples": 3})
    assert sorted(each["rank"] for each in notes("errors")) == [0, 1]
    for each in notes("errors"):
        assert "has 4 bad samples, which is more than `DataOptions(max_bad_samples=3)`" in each["text"]
        assert "(OSError: image file is truncated)" in each["text"]


def test_a_dataset_without_a_good_sample_fails_at_once_whatever_the_limit():
    with raises(RuntimeError, "has no good sample"):
        tolerant(1, 10**9).fit(Recorder(), DataLoader(Corrupt(10**6, range(10**6)), 2))


@pytest.mark.parametrize("limit", [1024, 1025, 5000])
def test_a_limit_that_cannot_help_is_not_advised(limit):
    with pytest.raises(RuntimeError, match="samples in a row have failed") as caught:
        tolerant(1, limit).fit(Recorder(), DataLoader(Corrupt(10**4, range(10**4)), 8, shuffle=True))
    assert "limit" not in str(caught.value) and "max_bad_samples" not in str(caught.value)


@pytest.mark.parametrize(
    ("ranks", "size", "kind", "call"),
    [(1, 4, DataLoader, "test"), (1, 4, Subclass, "predict"), (2, 4, DataLoader, "test"), (2, 1, DataLoader, "test")],
)
def test_an_evaluation_without_a_good_sample_is_an_error(ranks, size, kind, call):
    with raises(RuntimeError, f"Every sample of {call}_dataloader has failed"):
        getattr(tolerant(ranks), call)(Recorder(), kind(Corrupt(size, range(size)), 2))


def test_an_evaluation_goes_on_if_only_one_rank_has_no_good_sample():
    (result,) = tolerant().test(Means(False), DataLoader(Corrupt(4, [0, 2]), 2), verbose=False)
    assert result["logged"] == 2


@pytest.mark.filterwarnings("ignore:Sample")
def test_each_evaluation_of_a_plain_loop_needs_a_good_sample_unless_it_has_no_sample():
    connector, data = DataConnector(DataOptions(max_bad_samples=9)), Corrupt(4, [0, 1, 2])
    loader, empty = (connector.prepare_dataloader(DataLoader(each, 2), "val") for each in (data, Ids(0)))
    assert torch.cat(list(loader)).tolist() == [3] and list(empty) == []
    data.bad = range(4)
    with pytest.raises(RuntimeError, match=r"Every sample.*sample 3 \(OSError: image file is truncated"):
        list(loader)


@pytest.mark.parametrize("error", [NameError, ModuleNotFoundError, MemoryError, SystemExit])
def test_bugs_a_lack_of_memory_and_interrupts_are_never_skipped(error):
    with pytest.raises(error) as caught:
        tolerant(1).fit(Recorder(), DataLoader(InOneCall(error=error), 2))
    assert "max_bad_samples" not in str(getattr(caught.value, "__notes__", ""))


@pytest.mark.parametrize("allocate", [lambda _: torch.empty(2**50), lambda _: mmap.mmap(-1, 2**60)])
def test_nor_is_a_lack_of_memory_under_another_name(allocate):
    with pytest.raises((RuntimeError, OSError), match="allocate memory") as caught:
        tolerant(1).fit(Recorder(), DataLoader(Corrupt(error=allocate), 2))
    assert "max_bad_samples" not in str(caught.value)


def test_without_the_option_the_error_names_it():
    with pytest.raises(OSError, match="truncated") as caught:
        trainer(1).fit(Recorder(), LOADERS["workers"]())
    assert "max_bad_samples" in caught.value.__notes__[-1]
    with pytest.raises(RuntimeError, match=r"3 times in a row.*max_bad_samples"):
        trainer(1).fit(Recorder(), DataLoader(Kills(4, [1]), 2, num_workers=1))


def none_with(*ids):
    def collate(samples):
        if set(samples) & set(ids):
            time.sleep(0.7 * (samples[0] % 2))  # longer than the other rank takes to notice
            return None
        return default_collate(samples)

    return DataLoader(Ids(16), 2, collate_fn=collate)


@pytest.mark.parametrize("ids", [(4,), (4, 9)], ids=str)
def test_a_none_batch_on_one_rank_is_an_error_on_all(ids):
    unsupervised(2, none_with(*ids), accumulate_grad_batches=len(ids) ** 2)
    assert len(notes("errors")) == 2
    assert all("train_dataloader is None on rank" in each["text"] for each in notes("errors"))


def test_a_none_batch_on_all_ranks_is_skipped_as_on_stock():
    trainer().fit(Recorder(), none_with(4, 5, 12, 13))
    assert_once(seen(), [0, 1, 2, 3, 8, 9, 10, 11])


@pytest.mark.parametrize("workers", [0, 1])
def test_the_advice_names_the_users_own_call(workers):
    loader = prepare_dataloader(DataLoader(Corrupt(), num_workers=workers), Context("val", caller=FABRIC), lambda x: x)
    with pytest.raises(OSError, match="truncated") as caught:
        list(loader.outer)
    assert "`setup_dataloaders(..., data=DataOptions(max_bad_samples=...))`" in caught.value.__notes__[-1]


def test_an_error_that_only_mentions_torchs_allocator_is_skipped():
    data = Corrupt(4, [1], lambda _: RuntimeError("cannot decode DefaultCPUAllocator.png"))
    (run := tolerant(1)).fit(Recorder(), DataLoader(data, 2))
    assert_told_once(run, [1])
